"""The ticks of schedules as a source of work."""

import select
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

from seqctl.policy import payloads
from seqctl.policy.crashes import LOSS_LIMIT, POISON_CANDIDATE_FROM, WorkerLostError, stays_candidate
from seqctl.schedules.record import ScheduleRecord
from seqctl.schedules.registrar import Registrar, declaration_of, timing_of
from seqctl.schedules.roster import record_of
from seqctl.schedules.store import QUEUE, ScheduleStore, TickRow
from seqctl.settings import UNNAMED, AppName
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.work.source import MaintenanceTask, Poll

_READ_EVERY_S = 5.0
_OVERRULED_RETRY_S = 1
_RUNNING_RETRY_S = 0.25  # how soon to look again at a schedule whose tick another worker is running


class Tick(Attempt, kw_only=True):
    """Its handler is seqctl's own, and receives the attempt itself."""

    row: TickRow
    position: Any = None  # stored, and given to the next tick: where a sweep goes on, or the job just added
    detail: str | None = None  # what it did, for `schedules list`
    skipped: bool = False  # it found that there was nothing to add

    @property
    def title(self) -> str:
        return self.handler.name

    @property
    def exclusive(self) -> bool:
        return True


class ScheduleSource:
    """Each handler's options hold its `timing`, a description of its `action`, and a `digest` of the rest.

    Without a `registrar`, as for `schedules run`, it declares nothing and runs only the schedules in `run_now`.
    """

    def __init__(
        self,
        store: ScheduleStore,
        handlers: Sequence[Handler],
        app: AppName,
        registrar: Registrar | None,
        warn: Callable[[str, str], object],
        *,
        run_now: Collection[str] = (),
    ) -> None:
        self.label = store.db.label
        self.handlers = handlers
        self.slots: Mapping[str, int] = {QUEUE: len(handlers)}
        self.maintenance: Sequence[MaintenanceTask] = [registrar.task] if registrar else []
        self._store = store
        self._by_name = {handler.name: handler for handler in handlers}
        self._own = {handler.name: declaration_of(handler, app) for handler in handlers}
        self._registrar = registrar
        self._warn = warn
        self._early = set(run_now)
        self._overruled: set[str] = set()  # the schedules for which another declaration is in force
        self._read_at = 0.0  # when to read the schedules again

    def settle_and_claim(self, finished: Sequence[Attempt], wanted: Mapping[str, int]) -> Poll:
        refused = [tick for tick in finished if not self._settle(cast(Tick, tick))]
        if finished:
            self.refresh()
        claimed = self._claim(wanted[QUEUE]) if wanted and time.monotonic() >= self._read_at else []
        candidates = [tick for tick in claimed if tick.row.interruptions >= POISON_CANDIDATE_FROM]
        return Poll(
            claimed, refused, candidates, max(0.0, self._read_at - time.monotonic()) if wanted else None
        )

    def _read(self) -> dict[str, ScheduleRecord]:
        named = self._store.named(self._own)
        return {name: record for name, own in self._own.items() if (record := record_of(own, named[name]))}

    def _holds(self, record: ScheduleRecord | None) -> bool:
        return record is not None and record.in_force == self._own[record.name].json and not record.retired

    def _records(self) -> dict[str, ScheduleRecord]:
        """Our schedules as they are stored, after any takeover that falls to this worker."""
        records = self._read()
        if self._registrar and not all(self._holds(records.get(name)) for name in self._own):
            self._registrar.sync()
            return self._read()
        if missing := self._own.keys() - records.keys():
            self._store.add({name: (self._own[name], timing_of(self._by_name[name])) for name in missing})
            return self._read()
        return records

    def _claim(self, count: int) -> list[Tick]:
        ticks: list[Tick] = []
        waits_s = [_READ_EVERY_S]
        for name, record in self._records().items():
            early, ours = name in self._early, self._registrar is not None and self._holds(record)
            if self._registrar and UNNAMED in (record.app, self._own[name].app):  # else it is another version
                self._note_overruled(record, overruled=not ours)
            if record.running or not (ours or early):
                waits_s.append(_RUNNING_RETRY_S if ours else _OVERRULED_RETRY_S)
                continue
            next_run_at = self._plan(record) if ours else record.next_run_at
            waits_s.append(max(0, next_run_at - record.now) / 1e6)
            is_due = early or next_run_at <= record.now
            if is_due and len(ticks) < count and (tick := self._start(record, early=early)):
                ticks.append(tick)
        self._early.clear()
        self._read_at = time.monotonic() + min(waits_s)
        return ticks

    def _note_overruled(self, record: ScheduleRecord, *, overruled: bool) -> None:
        if not overruled:
            self._overruled.discard(record.name)
        elif record.name not in self._overruled:
            self._overruled.add(record.name)
            self._warn(
                "warning",
                f"Another worker declares the schedule {record.label} differently, and runs its ticks. "
                "That is usual during a deploy. If these are two apps, give each a name in seqctl.toml.",
            )

    def _plan(self, record: ScheduleRecord) -> int:
        """When our declaration's next tick is due. The first after a change of timing counts from the last run."""
        own, next_run_at = self._own[record.name], record.next_run_at
        if record.timing != own.timing:
            next_run_at = timing_of(self._by_name[record.name]).following(record.last_run_at, record.now)
        if (record.timing, record.action) != (own.timing, own.action):
            self._store.replan(record, own, next_run_at)
        return next_run_at

    def _start(self, record: ScheduleRecord, *, early: bool) -> Tick | None:
        handler = self._by_name[record.name]
        if not (row := self._store.claim(record, self._own[record.name], handler.lease_ms, early=early)):
            return None
        tick = Tick(row=row, handler=handler, position=payloads.decode(row.raw))
        if row.interruptions < LOSS_LIMIT:
            return tick
        tick.outcome = tick.judge(
            WorkerLostError(f"worker lost: it died {LOSS_LIMIT} times in a row in this tick")
        )
        self._warn("warning", f"The schedule {record.label} failed: {tick.outcome.error}.")
        self._settle(tick)
        return None

    def _settle(self, tick: Tick) -> bool:
        if tick.outcome.kind == "released":
            return self._store.release(tick.row, tick.outcome.delay_ms)
        completed = tick.outcome.kind == "completed"
        # The next tick of a deadly schedule starts as a poison candidate, so that it kills no more workers.
        is_candidate = tick.row.interruptions >= POISON_CANDIDATE_FROM and (
            stays_candidate(tick.outcome) or isinstance(tick.outcome.exception, WorkerLostError)
        )
        # A delay means that its code runs until this process has gone.
        free_at = self._store.db.now() + int(tick.outcome.delay_ms * 1000)
        return self._store.settle(
            tick.row,
            self._own[tick.row.id],
            timing_of(tick.handler).after(tick.row.planned_at, free_at),
            outcome="failed" if not completed else "skipped" if tick.skipped else "ok",
            detail=tick.outcome.error or tick.detail,
            position=tick.position,
            interruptions=POISON_CANDIDATE_FROM if is_candidate else 0,
        )

    def renew(self, held: Sequence[Attempt]) -> Sequence[Attempt]:
        return [tick for tick in held if not self._store.renew(cast(Tick, tick).row, tick.handler.lease_ms)]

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
