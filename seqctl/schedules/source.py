"""Schedules in the database, and their ticks as a source of work."""

import select
import time
from collections.abc import Collection, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple, cast

from seqctl.db.database import Database, to_json
from seqctl.db.queries import Statement
from seqctl.policy import payloads
from seqctl.policy.units import format_time
from seqctl.schedules.timing import Timing
from seqctl.work import Exchange, Handler, Work

QUEUE = "schedules"
_LOOK_EVERY_S = 5
_HELD_RETRY_US = 250_000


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


def list_schedules(db: Database) -> list[ScheduleRecord]:
    return sorted(starmap(ScheduleRecord, db.rows(db.queries("schedules")("schedules"))))


def forget_dropped(db: Database, owner: str, keep: Sequence[str]) -> None:
    db.run(db.queries("schedules")("forget_schedules", owner=owner, keep=keep))


class Tick(Work):
    due_at: int = 0  # tells ticks apart; for a run by hand, the time it was asked for
    planned_at: int = 0
    position: Any = None  # kept from one tick to the next
    detail: str | None = None
    payload: Any = None

    @property
    def exclusive(self) -> bool:
        return True


class ScheduleSource:
    """Each handler's options hold its `timing` and a description of its `action`."""

    def __init__(
        self, db: Database, handlers: Sequence[Handler], owner: str, *, run_now: Collection[str] = ()
    ) -> None:
        self.label = db.label
        self.handlers = handlers
        self.slots: Mapping[str, int] = {QUEUE: len(handlers)}
        self._db = db
        self._queries = db.queries("schedules")
        self._by_name = {handler.name: handler for handler in handlers}
        self._owner = owner
        self._early = set(run_now)
        self._look_at = 0.0
        self._wait_until: float | None = None
        self._declared = False

    def _timing(self, name: str) -> Timing:
        return cast(Timing, self._by_name[name].options["timing"])

    def _declare(self) -> None:
        now = self._db.now()
        for name, handler in sorted(self._by_name.items()):
            timing = self._timing(name)
            values = {
                "timing": str(timing),
                "action": handler.options["action"],
                "first_run_at": timing.first(now),
            }
            self._db.run(self._queries("declare_schedule", name=name, owner=self._owner, **values))
        self._declared = True

    def exchange(self, finished: Sequence[Work], wanted: Mapping[str, int]) -> Exchange:
        if not self._declared:
            self._declare()
        refused = [tick for tick in finished if not self._db.rows(self._settling(cast(Tick, tick)))]
        claimed: list[Tick] = []
        if wanted and (finished or time.monotonic() >= self._look_at):
            mine = [record for record in list_schedules(self._db) if record.name in self._by_name]
            self._declared = len(mine) == len(self._by_name)
            for record in mine:
                if len(claimed) < wanted[QUEUE] and (
                    record.name in self._early or record.next_run_at <= record.now
                ):
                    claimed += [] if record.running else self._claim(record.name)
            self._early.clear()
            waits = [max(r.next_run_at - r.now, _HELD_RETRY_US * r.running) / 1e6 for r in mine]
            self._wait_until = time.monotonic() + min(waits, default=0)
            self._look_at = min(self._wait_until, time.monotonic() + _LOOK_EVERY_S)
        wait_s = max(0.0, self._wait_until - time.monotonic()) if wanted and self._wait_until else None
        return Exchange(claimed, refused, (), wait_s)

    def _claim(self, name: str) -> list[Tick]:
        handler = self._by_name[name]
        claim = self._queries(
            "claim_tick", name=name, early=name in self._early, lease=int(handler.lease_ms * 1000)
        )
        return [
            Tick(
                name,
                QUEUE,
                token,
                b"null",
                1,
                min(at, now),
                at,
                payloads.decode(position or "null"),
                handler=handler,
            )
            for token, at, position, now in self._db.rows(claim)
        ]

    def _settling(self, tick: Tick) -> Statement:
        if tick.outcome.kind == "released":
            return self._queries("release_tick", name=tick.id, token=tick.token)
        return self._queries(
            "settle_tick",
            name=tick.id,
            token=tick.token,
            next_run_at=self._timing(tick.id).after(tick.planned_at, self._db.now()),
            outcome="ok" if tick.outcome.kind == "completed" else "failed",
            detail=tick.outcome.error or tick.detail,
            position=to_json(tick.position).decode(),
        )

    def renew(self, held: Sequence[Work]) -> Sequence[Work]:
        def renewing(tick: Work) -> Statement:
            return self._queries(
                "renew_tick", name=tick.id, token=tick.token, lease=int(tick.handler.lease_ms * 1000)
            )

        return [tick for tick in held if not self._db.rows(renewing(tick))]

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        events = select.poll()
        events.register(wake_fd, select.POLLIN)
        events.poll(timeout_s * 1000)

    def refresh(self) -> None:
        self._look_at = 0.0

    def has_work(self) -> bool:
        return False  # there is always a next tick, so --drain does not wait for one

    def next_due_at(self) -> int | None:
        return None

    def close(self) -> None:
        """Its connections are the worker's."""
