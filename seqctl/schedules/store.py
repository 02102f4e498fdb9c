"""Schedules in the database."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

from seqctl.db.database import Database
from seqctl.db.parameters import to_json
from seqctl.policy.units import format_time
from seqctl.work.row import WorkRow

QUEUE = "schedules"  # the name under which a worker counts its slots for ticks


class ScheduleRecord(NamedTuple):
    name: str
    timing: str
    action: str
    next_run_at: int
    lease_until: int | None
    last_run_at: int | None
    last_outcome: str | None  # "ok" or "failed"
    last_detail: str | None
    now: int

    @property
    def running(self) -> bool:
        return (self.lease_until or 0) > self.now

    @property
    def overdue_ms(self) -> int:
        return 0 if self.running else max(0, (self.now - self.next_run_at) // 1000)

    def as_json(self) -> dict[str, Any]:
        shown = {key: value for key, value in self._asdict().items() if key not in ("lease_until", "now")}
        times = {
            "next_run_at": format_time(self.next_run_at),
            "last_run_at": self.last_run_at and format_time(self.last_run_at),
        }
        return shown | times | {"running": self.running, "overdue_ms": self.overdue_ms}


class TickRow(WorkRow, frozen=True):
    """A claimed tick. `id` is the schedule's name, and `raw` the position that its last tick left."""

    due_at: int  # tells ticks apart; for a run by hand, the time it was asked for
    planned_at: int


class ScheduleStore:
    """The methods that take a tick return whether its token still held."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self._queries = db.queries("schedules")

    def all(self) -> list[ScheduleRecord]:
        return sorted(starmap(ScheduleRecord, self.db.rows(self._queries("schedules"))))

    def declare(self, name: str, owner: str, timing: str, action: str, first_run_at: int) -> None:
        values = {"timing": timing, "action": action, "first_run_at": first_run_at}
        self.db.run(self._queries("declare_schedule", name=name, owner=owner, **values))

    def forget_all_but(self, owner: str, keep: Sequence[str]) -> None:
        self.db.run(self._queries("forget_schedules", owner=owner, keep=keep))

    def claim(self, name: str, lease_ms: float, *, early: bool) -> TickRow | None:
        """None if the tick is not due, or another worker has it. `early` claims it even if it is not due."""
        claim = self._queries("claim_tick", name=name, early=early, lease=int(lease_ms * 1000))
        for token, planned_at, position, now in self.db.rows(claim):
            return TickRow(
                name, QUEUE, token, (position or "null").encode(), 1, min(planned_at, now), planned_at
            )
        return None

    def renew(self, tick: WorkRow, lease_ms: float) -> bool:
        return self._write("renew_tick", tick, lease=int(lease_ms * 1000))

    def release(self, tick: WorkRow) -> bool:
        return self._write("release_tick", tick)

    def settle(self, tick: WorkRow, next_run_at: int, *, ok: bool, detail: str | None, position: Any) -> bool:
        values = {
            "outcome": "ok" if ok else "failed",
            "detail": detail,
            "position": to_json(position).decode(),
        }
        return self._write("settle_tick", tick, next_run_at=next_run_at, **values)

    def record_timeout(self, tick: TickRow, error: str | None) -> bool:
        return self._write("record_timeout", tick, detail=error)

    def _write(self, name: str, tick: WorkRow, **values: Any) -> bool:
        return bool(self.db.rows(self._queries(name, name=tick.id, token=tick.token, **values)))

    def open_sequence_runs(self) -> dict[str, int | None]:
        """When each job of open-sequence's own scheduler last ran. Only where its table exists."""
        return dict(self.db.rows(self._queries("job_locks")))
