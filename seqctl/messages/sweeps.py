"""Sweeps: a query finds the rows that need work, and each one without a message gets one."""

from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

from seqctl.db.database import Database
from seqctl.errors import InvalidInputError
from seqctl.messages.driver import Driver
from seqctl.messages.rows import row_key
from seqctl.policy import options, payloads
from seqctl.policy.outcomes import PlainError
from seqctl.policy.text import plural
from seqctl.records import Scope

ROWS_PER_PASS = 50_000


class BadRowsError(PlainError):
    """The pass is done but for some rows, and the next must go on from `position` all the same."""

    def __init__(self, message: str, position: Any) -> None:
        super().__init__(message)
        self.position = position


@dataclass(frozen=True)
class Sweep:
    sql: str  # each row becomes a payload, by column name
    queue: str | None  # None: each row names its queue in a column "queue"
    key: str | None = None  # the column that tells rows apart; by default the first that is not "v"
    limit: int = 1000  # messages sent in one pass


def _sequence(sql: str, queue: str | None, every_ms: int) -> tuple[Sweep, int]:
    return Sweep(" ".join(sql.split()), queue), every_ms


# For open-sequence's own tables. Its reaper trusts enqueued_at, and so never sees a message that was lost.
SEQUENCE_SWEEPS = {
    "reap": _sequence(
        """select 1 as v, id as run_id, 'seq_' || channel as queue from seq.runs
           where status = 'running' and channel is not null and created_at <= now() - interval '2 minutes'""",
        None,
        60_000,
    ),
    "webhooks": _sequence(
        """select 1 as v, id as delivery_id from seq.webhook_deliveries
           where status = 'pending' and next_attempt_at <= now()""",
        "seq_webhooks",
        30_000,
    ),
    "signals": _sequence(
        "select 1 as v, id as signal_id from seq.signals where processed_at is null", "seq_signals", 30_000
    ),
}


def _candidates(sweep: Sweep, db: Database, after: Any) -> tuple[str, list[dict[str, Any]]]:
    source = f"select * from (\n{sweep.sql.strip().removesuffix(';')}\n) as swept"
    with db.read_only() as conn:
        names = [column[0] for column in conn.execute(f"{source} limit 0").description]
        key = sweep.key or next((name for name in names if name not in ("v", "queue")), "")
        if key not in names or (sweep.queue is None and "queue" not in names):
            raise PlainError(f"The sweep's query has no column {key if key not in names else 'queue'!r}.")
        column = '"' + key.replace('"', '""') + '"'
        mark = "?" if db.dialect == "sqlite" else "$1"
        condition = "is not null" if after is None else f"> {mark}"
        page = f"{source} where {column} {condition} order by {column} limit {ROWS_PER_PASS}"
        rows = conn.execute(page, [] if after is None else [after]).fetchall()
    return key, [dict(zip(names, row, strict=True)) for row in rows]


def _next_rows(sweep: Sweep, db: Database, after: Any) -> tuple[str, list[dict[str, Any]]]:
    if after is not None:
        try:
            if (found := _candidates(sweep, db, after))[1]:
                return found
        except Exception as error:  # the query may have changed, so that its key no longer fits `after`
            if db.translate_error(error) is None:
                raise
    return _candidates(sweep, db, None)


def _queue_for(sweep: Sweep, row: dict[str, Any], key: str) -> str:
    """Also checks that the row can be a payload, and takes the column "queue" out of it."""
    if type(row[key]) not in (str, int, UUID, Decimal):  # others read differently in a payload
        raise InvalidInputError("A sweep's key must be text, a UUID or a whole number.")
    queue: str = sweep.queue or options.check("queue", row.pop("queue"))
    payloads.encode(row, allow_nul=False)
    return queue


def run_sweep(sweep: Sweep, db: Database, driver: Driver, after: Any) -> tuple[int, int, Any]:
    """One pass, from the key that follows `after`. Returns (sent, skipped, where the next pass starts)."""
    key, rows = _next_rows(sweep, db, after)
    lost: dict[str, dict[str, dict[str, Any]]] = {}
    faults = []
    for row in rows:
        try:
            queue = _queue_for(sweep, row, key)
            if lost.get(queue, {}).get(str(row[key]), row) != row:
                raise InvalidInputError(
                    "Different rows have this key. Set key to a column that tells them apart."
                )
        except InvalidInputError as error:  # it must not keep the other rows waiting
            faults.append(f"{key} {str(row[key])[:80]}: {error}")
        else:
            lost.setdefault(queue, {})[str(row[key])] = row
    for queue, missing in lost.items():
        # Live before dead: a message that dies meanwhile is then seen in one place or the other.
        pages: Any = chain(driver.scan(queue), driver.dead.scan(Scope(queue=queue)))
        for message in chain.from_iterable(pages):
            missing.pop(row_key(message.raw, key) or "", None)
            if not missing:
                break
    wanted = {id(row): queue for queue, missing in lost.items() for row in missing.values()}
    sending = [row for row in rows if id(row) in wanted][: sweep.limit]
    for queue in lost:
        driver.send_many(queue, [row for row in sending if wanted[id(row)] == queue])
    last = sending[-1] if len(wanted) > sweep.limit else rows[-1] if len(rows) == ROWS_PER_PASS else None
    position = last and (last[key] if isinstance(last[key], int) else str(last[key]))
    if faults:
        raise BadRowsError(
            f"Sent {len(sending):,}, but left out {plural(len(faults), 'row')}. {faults[0]}", position
        )
    return len(sending), len(rows) - len(wanted), position
