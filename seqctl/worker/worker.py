"""One worker: its threads, its timeouts, and how it stops.

The calling thread only keeps time and takes signals, so a handler that blocks can stop neither.
"""

import asyncio
import os
import queue
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Literal

from seqctl.errors import UnreachableError, WorkerStuckError
from seqctl.jobs.events import Events
from seqctl.policy.text import plural
from seqctl.policy.units import format_duration
from seqctl.work import POLL_S, Source, Work
from seqctl.worker import heartbeat, leases, process
from seqctl.worker.log import Log
from seqctl.worker.poller import Crew, Poller
from seqctl.worker.registry import Report, WorkerRegistry
from seqctl.worker.runner import Runner

STUCK_AFTER_S = 30  # for a handler that goes on after it was told to stop
_MAX_ABANDONED = 1000
WEDGED_AFTER_S = 900  # for one turn of a poller; a store's calls all give up sooner
_CATCH_UP_S = 1  # for renewals, after the whole process stood still
_WIND_DOWN_S = 1  # after the grace: for handlers to notice their signal
_HAND_BACK_S = 2  # then for the store to take the work back
_EXIT_DELAY_MS = 5000  # work whose code is still running comes back only after this process has gone


class Worker:
    def __init__(
        self,
        id: str,
        events: Events,
        registry: WorkerRegistry | None,
        log: Log,
        *,
        until: Literal["drain", "burst"] | None,
        grace_ms: float,
    ) -> None:
        self.id = id
        self.log = log
        self.is_online: Callable[[], bool] = lambda: True
        self.on_tick: Callable[[], None] = lambda: None
        self.second_signal_exits = True
        self.drained = False  # it ended because no work was left
        self.on_start: list[Callable[[], Callable[[], Any] | None]] = []  # each may return its undoing
        self.cleanups: list[Callable[[], Any]] = []
        self.async_cleanups: list[Callable[[], Awaitable[Any]]] = []
        self._events = events
        self._grace_s = grace_ms / 1000
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler, unlike Event
        self._crew = Crew(until, log, self._wake)
        self._poller_of: dict[object, Poller] = {}
        self._runner: Runner | None = None
        self._next_look = 0.0
        self._ended = threading.Event()
        self._heartbeat = heartbeat.Heartbeat(id, registry, self._crew, self.report)
        self._awake_since = self._looked_at = self._stopped_at = 0.0
        self._error: BaseException | None = None
        self._signals = 0

    @property
    def pollers(self) -> Sequence[Poller]:
        return self._crew.pollers

    @property
    def left_code_running(self) -> bool:
        """Whether an ordinary exit could wait for ever. A cancelled `asyncio.to_thread` leaves its thread."""
        if not (runner := self._runner):
            return False
        foreign = sum(not thread.name.startswith("seqctl-") for thread in threading.enumerate()) > 1
        return bool(runner.abandoned or runner.running or (runner.has_aborted and foreign))

    def add(self, source: Source) -> None:
        poller = Poller(source, self._crew)
        self._crew.pollers.append(poller)
        self._poller_of |= dict.fromkeys(source.handlers, poller)
        self.log.count(source.handlers)

    def wake_pollers(self) -> None:
        self._crew.ring_all()

    def stop(self, within_s: float = float("inf")) -> None:
        """Finish what is running, within the grace, and return from `run`. Safe from any thread."""
        self._stopped_at = self._stopped_at or monotonic()
        self._grace_s = min(self._grace_s, monotonic() - self._stopped_at + within_s)
        self._crew.stopping = True
        if self._runner:
            self._runner.stopping = True
        self._wake()

    def _wake(self) -> None:
        self._wakes.put(None)

    def run(self) -> None:
        with process.own_loop() as loop, process.taking_signals(self._on_signal):
            self._run_on(loop)

    async def arun(self) -> None:
        loop = asyncio.get_running_loop()
        ended = loop.run_in_executor(None, self._run_on, loop)  # not a task, so only we can cancel it
        try:
            await asyncio.shield(ended)
        except asyncio.CancelledError:
            self.stop()
            await asyncio.wait([ended])
            raise

    def _on_signal(self) -> None:
        self._signals += self.second_signal_exits
        if self._signals > 1:
            raise KeyboardInterrupt
        self.stop()

    def _thread(self, name: str, target: Callable[[], object]) -> threading.Thread:
        def guarded() -> None:
            try:
                target()
            except BaseException as error:  # a worker that has lost a thread must not look healthy
                self._fail(error)

        thread = threading.Thread(target=guarded, name=f"seqctl-{name}", daemon=True)
        thread.start()
        return thread

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self.stop()

    def _run_on(self, loop: asyncio.AbstractEventLoop) -> None:
        poller_of = self._poller_of
        runner = self._runner = Runner(loop, self._events, lambda work: poller_of[work.handler].finish(work))
        self._crew.start, self._crew.abort = partial(self._start, runner), runner.abort
        self._events.loop = loop
        threads = []
        try:
            with process.after_fork(runner.note_forked):
                self.cleanups += filter(None, [start() for start in self.on_start])
                self._announce()
                threads.append(self._thread("heartbeat", partial(self._heartbeat.run, self._ended)))
                for poller in self.pollers:
                    threads.append(self._thread("poller", poller.run))
                    self._thread("leases", partial(leases.keep_leases, poller, runner, self._ended))
                crew = self._crew
                self._watch(runner, lambda: crew.stopping or (bool(crew.until) and crew.idle))
                self.drained = not crew.stopping
                self._shut_down(runner)
        finally:
            self._close(runner, loop, threads)
        if self._error:
            raise self._error

    def _announce(self) -> None:
        slots = [f"{name} ({size})" for poller in self.pollers for name, size in poller.source.slots.items()]
        shown = ", ".join(slots[:8]) + (f" and {len(slots) - 8} more" if len(slots) > 8 else "")
        self.log.note("started", f"pid {os.getpid()} works on {shown}", worker=self.id, pid=os.getpid())

    def _start(self, runner: Runner, works: Sequence[Work]) -> None:
        if runner.start(works) < self._next_look:
            self._wake()

    def _watch(self, runner: Runner, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        until = monotonic() + seconds
        while not done() and (now := monotonic()) < until:
            self._next_look = min(now + POLL_S, until)
            next_look = min(self._next_look, runner.time_out())
            self._check_progress(runner, now)
            self.log.tick()
            self.on_tick()
            with suppress(queue.Empty):
                self._wakes.get(timeout=max(0.0, next_look - monotonic()))

    def _check_progress(self, runner: Runner, now: float) -> None:
        # A C call that holds the GIL, or SIGSTOP, stalls renewal too. Only the store knows what that cost.
        if now - self._looked_at > 1.5 * POLL_S:
            self._awake_since = now
        self._looked_at = now
        for work in leases.overdue(runner.running.copy()) if now - self._awake_since > _CATCH_UP_S else ():
            self.log.about(work, "lost", "could not be renewed for a whole lease, so it is told to stop")
            runner.abort(work)
        if runner.abandoned and not self._error and (stuck := self._stuck(runner, now)):
            self._fail(
                WorkerStuckError(
                    f"The handler of {stuck.handler.name} ignores its timeout, and only a new process frees it. "
                    "Make it heed job.signal, and use --processes to have workers restarted."
                )
            )
        turned_at = max(self._awake_since, min(poller.turned_at for poller in self.pollers))
        if now - turned_at > WEDGED_AFTER_S and not self._error:
            self._fail(WorkerStuckError("An event listener has not returned. Keep listeners quick."))

    def _stuck(self, runner: Runner, now: float) -> Work | None:
        """The work for whose sake this process should give way to a new one."""
        abandoned = runner.abandoned.copy()
        if len(abandoned) > self._most_abandoned():
            return next(iter(abandoned))
        counts: Counter[tuple[str, str]] = Counter()
        for work, (since, verdict) in abandoned.items():
            if now - since > STUCK_AFTER_S:
                counts[place := (work.handler.kind, work.queue)] += 1
                crowded = counts[place] >= self._poller_of[work.handler].source.slots[work.queue]
                if crowded or verdict or work.handler.is_async:
                    return work
        return None

    def _most_abandoned(self) -> int:
        return _MAX_ABANDONED + sum(size for poller in self.pollers for size in poller.source.slots.values())

    def _shut_down(self, runner: Runner) -> None:
        crew = self._crew
        with crew.starting:
            self.stop()
        self._heartbeat.beat_now()  # says "draining", so that a SIGKILL now is not held against the jobs
        self.wake_pollers()

        def grace_is_over() -> bool:
            return monotonic() >= self._stopped_at + self._grace_s

        def all_settled() -> bool:
            return not (any(poller.claiming for poller in self.pollers) or crew.held or self._events.busy)

        if runner.running:
            waiting = f"waits up to {format_duration(self._grace_s * 1000)} for {plural(len(runner.running), 'item')}"
            self.log.note("stopping", f"{waiting}; signal again to exit at once")
        self._watch(
            runner, lambda: not (runner.running or runner.exhausting) or grace_is_over(), self._grace_s
        )
        for work in runner.running.copy():
            runner.abort(work)
        self._watch(runner, lambda: not runner.abandoned, _WIND_DOWN_S)
        runner.let_go(_EXIT_DELAY_MS)
        if (
            not self._error
        ):  # a store that is restarting gets the rest of the grace, or finished work runs again
            self._watch(runner, lambda: not crew.held or grace_is_over())
        self._watch(runner, all_settled, _HAND_BACK_S)
        if held := crew.held:
            self._error = self._error or UnreachableError(
                f"The store did not take back {plural(held, 'item')}. Each runs again when its lease ends."
            )
        self.log.tick(final=True)
        self.log.note("stopped", self.log.describe(self.log.totals()), outcomes=self.log.totals())

    def _close(
        self, runner: Runner, loop: asyncio.AbstractEventLoop, threads: list[threading.Thread]
    ) -> None:
        self._ended.set()
        self._heartbeat.beat_now()
        for poller in self.pollers:
            poller.closed = True
        self.wake_pollers()
        give_up_at = monotonic() + (0.1 if self._signals > 1 else 1)
        for cleanup in self.async_cleanups:
            with suppress(Exception):
                asyncio.run_coroutine_threadsafe(cleanup(), loop).result(0.5)  # type: ignore[arg-type]
        for thread in threads:
            thread.join(max(0.0, give_up_at - monotonic()))
        runner.close()
        self._events.loop = None
        # On a thread, since closing can wait for a connection that is stuck.
        self._thread("cleanup", lambda: [cleanup() for cleanup in self.cleanups]).join(0.5)

    def trouble(self) -> str | None:
        """Why this worker is not doing its work; None when it is."""
        return heartbeat.trouble_of(self.pollers) or (str(self._error) if self._error else None)

    def unready(self) -> str | None:
        return "It is stopping." if self._crew.stopping else self.trouble()

    def report(self) -> Report:
        running = self._runner.running.copy() if self._runner else ()
        return heartbeat.report_of(self._crew, running, self.is_online(), self.trouble())
