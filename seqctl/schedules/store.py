"""Schedules in the database."""

from collections.abc import Collection, Mapping, Sequence
from itertools import starmap
from typing import Any

from seqctl.db.database import Database
from seqctl.db.declarations import live_declarations
from seqctl.db.parameters import to_json
from seqctl.db.queries import Statement
from seqctl.schedules.record import Declaration
from seqctl.schedules.record import ScheduleRecord as ScheduleRecord
from seqctl.schedules.roster import KIND, Roster
from seqctl.schedules.timing import Timing
from seqctl.work.row import WorkRow

QUEUE = "schedules"  # the name under which a worker counts its slots for ticks


class TickRow(WorkRow, frozen=True):
    """A claimed tick. `id` is the schedule's name, and `raw` the position that its last tick left."""

    schedule_id: int
    due_at: int  # tells ticks apart; for a run by hand, the time it was asked for
    planned_at: int
    interruptions: int  # times in a row that it was lost with its worker
    early: bool  # it was asked for, whether due or not


class ScheduleStore:
    """The methods that take a tick return whether its token still held."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self._queries = db.queries("schedules")

    def all(self) -> list[ScheduleRecord]:
        """For a report: with the live workers that declare each."""
        if not (records := self.declared()):
            return []
        roster = Roster(records, live_declarations(self.db, KIND))
        return sorted(map(roster.report, records), key=lambda record: (record.name, record.app))

    def declared(self) -> list[ScheduleRecord]:
        return list(starmap(ScheduleRecord, self.db.rows(self._queries("declared_schedules"))))

    def named(self, names: Collection[str]) -> dict[str, list[ScheduleRecord]]:
        """Every app's schedules of these names."""
        found: dict[str, list[ScheduleRecord]] = {name: [] for name in names}
        for record in starmap(ScheduleRecord, self.db.rows(self._queries("schedules_named", names=[*names]))):
            found[record.name].append(record)
        return found

    def add(self, schedules: Mapping[str, tuple[Declaration, Timing]]) -> None:
        """Store those that their app lacks, with no declaration in force yet."""
        now = self.db.now()
        self.db.run(
            *(
                self._queries("add_schedule", name=name, next_run_at=timing.first(now), **_values(own))
                for name, (own, timing) in sorted(schedules.items())
            )
        )

    def declaring(self, record: ScheduleRecord, versions: Sequence[Declaration], in_force: str) -> Statement:
        former = {"former_versions": record.versions_json, "former_in_force": record.in_force}
        owner = {"app": record.app, "heir": record.heir}
        return self._queries(
            "declare_schedule", id=record.id, versions=versions, in_force=in_force, **owner, **former
        )

    def retiring(self, record: ScheduleRecord) -> Statement:
        return self._queries("retire_schedule", id=record.id)

    def bequeathing(self, record: ScheduleRecord, heir: str) -> Statement:
        return self._queries("name_heir", id=record.id, heir=heir)

    def replan(self, record: ScheduleRecord, own: Declaration, next_run_at: int) -> None:
        values = {"token": record.token, "next_run_at": next_run_at, **_values(own)}
        self.db.run(self._queries("replan_schedule", id=record.id, **values))

    def remove(self, record: ScheduleRecord) -> None:
        self.db.run(self._queries("remove_schedule", id=record.id))

    def claim(
        self, record: ScheduleRecord, own: Declaration, lease_ms: float, *, early: bool
    ) -> TickRow | None:
        """None if another worker has the tick. Unless `early`, it must also be due, and `own` in force."""
        claim = self._queries(
            "claim_tick", id=record.id, early=early, lease=int(lease_ms * 1000), **_values(own)
        )
        for token, planned_at, position, interruptions, now in self.db.rows(claim):
            raw, due_at = (position or "null").encode(), min(planned_at, now)
            return TickRow(
                record.name, QUEUE, token, raw, 1, record.id, due_at, planned_at, interruptions, early
            )
        return None

    def renew(self, tick: TickRow, lease_ms: float) -> bool:
        return self._write("renew_tick", tick, lease=int(lease_ms * 1000))

    def release(self, tick: TickRow, delay_ms: float) -> bool:
        return self._write("release_tick", tick, delay=int(delay_ms * 1000))

    def settle(
        self,
        tick: TickRow,
        own: Declaration,
        next_run_at: int,
        *,
        outcome: str,
        detail: str | None,
        position: Any,
        interruptions: int,
    ) -> bool:
        result = {"outcome": outcome, "detail": detail, "position": to_json(position).decode()}
        return self._write(
            "settle_tick",
            tick,
            next_run_at=next_run_at,
            interruptions=interruptions,
            **result,
            **_values(own),
        )

    def record_timeout(self, tick: TickRow, error: str | None) -> bool:
        return self._write("record_timeout", tick, detail=error)

    def _write(self, name: str, tick: TickRow, **values: Any) -> bool:
        return bool(self.db.rows(self._queries(name, id=tick.schedule_id, token=tick.token, **values)))

    def job_is_waiting(self, id: str, queue: str | None) -> bool:
        """Whether this job has yet to start, in the queue where the schedule's jobs now go."""
        return bool(self.db.rows(self._queries("job_not_started", id=int(id), queue=queue)))


def _values(own: Declaration) -> dict[str, str]:
    return {"app": own.app, "timing": own.timing, "action": own.action, "declaration": own.json}
