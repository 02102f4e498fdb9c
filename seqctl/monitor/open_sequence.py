"""What open-sequence's own tables say: its scheduler, its kill switches, and the work that it has given up.

It deletes the message of work that fails for good, so its failures are rows there and never dead letters. A table may
be absent, or closed to this role, and then what it would say is None.
"""

from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

from seqctl.db.database import Database
from seqctl.db.queries import Rows
from seqctl.errors import StoreError, UnreachableError
from seqctl.policy.units import LAST_TIME_US

MOST_ROWS = 20_000  # read from a table that may be huge

_TIME = "timestamptz"
# For each table, the columns that it must have, and the types of those that only add detail.
_TABLES: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {
    "job_locks": (("job", "last_run_at"), {}),
    "flags": (("key", "value"), {"updated_at": _TIME}),
    "runs": (("id", "status"), {"error": "text", "created_at": _TIME, "finished_at": _TIME}),
    "webhook_deliveries": (
        ("id", "status"),
        {"attempts": "integer", "last_error": "text", "created_at": _TIME, "next_attempt_at": _TIME},
    ),
    "webhook_endpoints": (("status",), {"disabled_at": _TIME, "disabled_reason": "text"}),
}


class Switch(NamedTuple):
    key: str  # "global" or "channel:NAME"
    projects_off: int
    off_since: int | None


class Failures(NamedTuple):
    sampled: bool  # the table has older rows, which were not read
    failed: int
    retrying: int
    recently_bad: int
    recently_done: int
    since: int | None
    error: str | None  # the most common


class DisabledEndpoints(NamedTuple):
    total: int
    since: int | None
    reason: str | None


def _micros(seconds: Any) -> int | None:
    """A timestamp may be infinite."""
    return None if seconds is None else round(min(max(float(seconds) * 1e6, 0), LAST_TIME_US))


class OpenSequence:
    """Each table is read when it is first asked about."""

    def __init__(self, db: Database) -> None:
        # Of the tables asked about, those that are there and could not be read.
        self.unreadable: list[str] = []
        self._db = db
        self._queries = db.queries("monitor")
        self._columns: dict[str, dict[str, bool]] = defaultdict(dict)  # whether this role may read each
        for table, column, allowed in db.rows(self._queries("open_sequence_columns", tables=[*_TABLES])):
            self._columns[table][column] = bool(allowed)

    def _read(self, table: str, **params: Any) -> Rows | None:
        columns, (needed, details) = self._columns.get(table), _TABLES[table]
        if not columns:
            return None
        if all(map(columns.get, needed)):
            chosen = [
                name if columns.get(name) else f"cast(null as {details[name]}) as {name}" for name in details
            ]
            rows = f"(select {', '.join([*needed, *chosen])} from seq.{table})"
            try:
                return self._db.rows((self._queries.build(f"open_sequence_{table}", {"rows": rows}), params))
            except UnreachableError:
                raise
            except StoreError:  # such as a lock that one of its migrations holds
                pass
        self.unreadable.append(f"seq.{table}")
        return None

    @cached_property
    def last_runs(self) -> dict[str, int | None]:
        """When each job of its scheduler last ended, well or not."""
        return {job: _micros(at) for job, at in self._read("job_locks") or ()}

    @cached_property
    def switches(self) -> list[Switch] | None:
        """Its projects' kill switches. SEQ_PAUSED is in its workers' environment, and cannot be seen from here."""
        rows = self._read("flags")
        return None if rows is None else [Switch(key, off, _micros(at)) for key, off, at in rows]

    @property
    def flags(self) -> dict[str, bool] | None:
        """False for a switch that is off in any project."""
        return None if self.switches is None else {each.key: not each.projects_off for each in self.switches}

    @property
    def paused(self) -> bool | None:
        return None if self.flags is None else not self.flags.get("global", True)

    @property
    def disabled_channels(self) -> list[str] | None:
        if self.flags is None:
            return None
        off = (key for key, on in self.flags.items() if not on)
        return [key.removeprefix("channel:") for key in off if key.startswith("channel:")]

    def failures(self, table: str, now: int, *, window_s: int, recent_s: int) -> Failures | None:
        """Of `runs` or `webhook_deliveries`."""
        for read, failed, retrying, bad, done, age_s, error in (
            self._read(table, most=MOST_ROWS, window_s=window_s, recent_s=recent_s) or ()
        ):
            since = None if age_s is None else _micros(now / 1e6 - max(0, float(age_s)))
            return Failures(read == MOST_ROWS, failed, retrying, bad, done, since, error)
        return None

    def disabled_endpoints(self) -> DisabledEndpoints | None:
        for total, at, reason in self._read("webhook_endpoints") or ():
            return DisabledEndpoints(total, _micros(at), reason)
        return None
