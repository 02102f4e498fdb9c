"""A schedule as it is stored, and what a worker's code says about one."""

from typing import Any, NamedTuple

import msgspec

from seqctl.policy.units import format_time
from seqctl.settings import UNNAMED, AppName


class Declaration(msgspec.Struct, frozen=True):
    app: str
    timing: str
    action: str
    digest: str = ""  # of what the words above leave out, such as a job's payload or a sweep's query
    former_app: str = UNNAMED

    @property
    def earlier_apps(self) -> list[str]:
        return AppName(self.app, self.former_app).earlier

    @property
    def json(self) -> str:
        return msgspec.json.encode(self).decode()


class Declarer(NamedTuple):
    """A live worker, and what it says about one schedule."""

    worker: str
    declaration: Declaration
    since: int


class ScheduleRecord(NamedTuple):
    id: int
    app: str
    name: str
    timing: str
    action: str
    next_run_at: int
    lease_until: int | None
    last_run_at: int | None
    last_outcome: str | None  # "ok", "failed" or "skipped"
    last_detail: str | None
    failures: int  # ticks in a row
    failing_since: int | None
    token: int
    versions_json: str
    in_force: str  # a declaration's JSON; empty until a worker has declared it
    retired_at: int | None
    heir: str | None
    now: int
    declarers: tuple[Declarer, ...] = ()  # filled in for reports

    @property
    def versions(self) -> list[Declaration]:
        """In the order in which they were first seen. A row that has none yet stands for itself."""
        stored = msgspec.json.decode(self.versions_json, type=list[Declaration])
        return stored or [Declaration(self.app, self.timing, self.action)]

    @property
    def label(self) -> str:
        return self.name if self.app == UNNAMED else f"{self.name} of {self.app}"

    @property
    def retired(self) -> bool:
        return self.retired_at is not None

    @property
    def running(self) -> bool:
        return (self.lease_until or 0) > self.now

    @property
    def overdue_ms(self) -> int:
        """For how long a tick has waited for a worker. One that was interrupted waits from the end of its lease."""
        waits_from = max(self.next_run_at, self.lease_until or 0)
        return 0 if self.retired else max(0, (self.now - waits_from) // 1000)

    def by_declaration(self) -> dict[Declaration, list[Declarer]]:
        """The live workers that hold each declaration. The one in force comes first."""
        groups: dict[Declaration, list[Declarer]] = {}
        for declarer in sorted(self.declarers, key=lambda each: each.declaration.json != self.in_force):
            groups.setdefault(declarer.declaration, []).append(declarer)
        return groups

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "app": self.app,
            "timing": self.timing,
            "action": self.action,
            "next_run_at": None if self.retired else format_time(self.next_run_at),
            "last_run_at": self.last_run_at and format_time(self.last_run_at),
            "last_outcome": self.last_outcome,
            "last_detail": self.last_detail,
            "running": self.running,
            "overdue_ms": self.overdue_ms,
            "retired": self.retired,
            "declarations": [
                {
                    "app": declaration.app,
                    "timing": declaration.timing,
                    "action": declaration.action,
                    "in_force": declaration.json == self.in_force,
                    "workers": [declarer.worker for declarer in declarers],
                }
                for declaration, declarers in self.by_declaration().items()
            ],
        }
