"""The ticks of schedules as a source of work."""

import select
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

from seqctl.policy import payloads
from seqctl.schedules.store import QUEUE, ScheduleStore, TickRow
from seqctl.schedules.timing import Timing
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.work.source import MaintenanceTask, Poll

_READ_EVERY_S = 5
_RUNNING_RETRY_US = 250_000  # how soon to look again at a schedule whose tick another worker is running


class Tick(Attempt, kw_only=True):
    """Its handler is seqctl's own, and receives the attempt itself."""

    row: TickRow
    position: Any = None  # stored, and given to the next tick: where a sweep goes on
    detail: str | None = None  # what it did, for `schedules list`

    @property
    def title(self) -> str:
        return self.handler.name

    @property
    def exclusive(self) -> bool:
        return True


class ScheduleSource:
    """Each handler's options hold its `timing` and a description of its `action`."""

    maintenance: Sequence[MaintenanceTask] = ()

    def __init__(
        self, store: ScheduleStore, handlers: Sequence[Handler], owner: str, *, run_now: Collection[str] = ()
    ) -> None:
        self.label = store.db.label
        self.handlers = handlers
        self.slots: Mapping[str, int] = {QUEUE: len(handlers)}
        self._store = store
        self._by_name = {handler.name: handler for handler in handlers}
        self._owner = owner
        self._early = set(run_now)
        self._declared = False
        self._read_at = 0.0  # when to read the schedules again
        self._due_at: float | None = None  # when the next tick is due, on our clock

    def settle_and_claim(self, finished: Sequence[Attempt], wanted: Mapping[str, int]) -> Poll:
        if not self._declared:
            self._declare()
        refused = [tick for tick in finished if not self._settle(cast(Tick, tick))]
        claimed = (
            self._claim(wanted[QUEUE]) if wanted and (finished or time.monotonic() >= self._read_at) else []
        )
        wait_s = max(0.0, self._due_at - time.monotonic()) if wanted and self._due_at else None
        return Poll(claimed, refused, (), wait_s)

    def _declare(self) -> None:
        now = self._store.db.now()
        for name, handler in sorted(self._by_name.items()):
            timing = _timing(handler)
            self._store.declare(name, self._owner, str(timing), handler.options["action"], timing.first(now))
        self._declared = True

    def _claim(self, count: int) -> list[Tick]:
        ours = [record for record in self._store.all() if record.name in self._by_name]
        self._declared = len(ours) == len(self._by_name)  # another worker may have dropped one
        ticks: list[Tick] = []
        for record in ours:
            handler, early = self._by_name[record.name], record.name in self._early
            is_due = (early or record.next_run_at <= record.now) and not record.running
            if (
                is_due
                and len(ticks) < count
                and (row := self._store.claim(record.name, handler.lease_ms, early=early))
            ):
                ticks.append(Tick(row=row, handler=handler, position=payloads.decode(row.raw)))
        self._early.clear()
        waits = [
            max(record.next_run_at - record.now, _RUNNING_RETRY_US * record.running) / 1e6 for record in ours
        ]
        self._due_at = time.monotonic() + min(waits, default=0)
        self._read_at = min(self._due_at, time.monotonic() + _READ_EVERY_S)
        return ticks

    def _settle(self, tick: Tick) -> bool:
        if tick.outcome.kind == "released":
            return self._store.release(tick.row)
        return self._store.settle(
            tick.row,
            _timing(tick.handler).after(tick.row.planned_at, self._store.db.now()),
            ok=tick.outcome.kind == "completed",
            detail=tick.outcome.error or tick.detail,
            position=tick.position,
        )

    def renew(self, held: Sequence[Attempt]) -> Sequence[Attempt]:
        return [tick for tick in held if not self._store.renew(tick.row, tick.handler.lease_ms)]

    def record_timeouts(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        return [t for t in attempts if not self._store.record_timeout(cast(Tick, t).row, t.outcome.error)]

    def end_overruns(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        return self.settle_and_claim(attempts, {}).refused

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        events = select.poll()
        events.register(wake_fd, select.POLLIN)
        events.poll(timeout_s * 1000)

    def refresh(self) -> None:
        self._read_at = 0.0

    def has_work(self) -> bool:
        return False  # there is always a next tick, so --drain does not wait for one

    def next_due_at(self) -> int | None:
        return None

    def close(self) -> None:
        """Its connections are the worker's."""


def _timing(handler: Handler) -> Timing:
    return cast(Timing, handler.options["timing"])
