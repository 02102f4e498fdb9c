"""One worker: its threads, its timeouts, and how it stops.

The calling thread only keeps time and takes signals, so a handler that blocks can stop neither.
"""

import asyncio
import os
import queue
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from heapq import nsmallest
from time import monotonic
from typing import Any, Literal

from seqctl import __version__
from seqctl.errors import StoreError, UnreachableError, WorkerStuckError
from seqctl.fleet.registry import HEARTBEAT_S, Registry, Report, Running, Slots
from seqctl.jobs.events import Events
from seqctl.policy.text import plural
from seqctl.policy.units import format_duration
from seqctl.work import POLL_S, Source, Work
from seqctl.worker import leases
from seqctl.worker.log import Log
from seqctl.worker.pump import Crew, Pump
from seqctl.worker.runner import Runner

STUCK_AFTER_S = 30  # for a handler that goes on after it was told to stop
_MAX_ABANDONED = 1000
_SILENT_AFTER_S = 15
_WIND_DOWN_S = 1  # after the grace: for handlers to notice their signal
_HAND_BACK_S = 2  # then for the store to take the work back
_EXIT_DELAY_MS = 5000  # work whose code is still running comes back only after this process has gone


class Worker:
    def __init__(
        self,
        id: str,
        events: Events,
        registry: Registry | None,
        log: Log,
        *,
        until: Literal["drain", "burst"] | None,
        grace_ms: float,
    ) -> None:
        self.id = id
        self.log = log
        self.is_online: Callable[[], bool] = lambda: True
        self.on_tick: Callable[[], None] = lambda: None
        self.on_start: list[Callable[[], Callable[[], Any] | None]] = []  # each may return its undoing
        self.cleanups: list[Callable[[], Any]] = []
        self.async_cleanups: list[Callable[[], Awaitable[Any]]] = []
        self._events = events
        self._registry = registry
        self._grace_s = grace_ms / 1000
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler, unlike Event
        self._crew = Crew(until, log, self._wake)
        self._pump_of: dict[object, Pump] = {}
        self._runner: Runner | None = None
        self._next_look = 0.0
        self._ended = threading.Event()
        self._beat_now = threading.Event()
        self._error: BaseException | None = None
        self._signals = 0

    @property
    def pumps(self) -> Sequence[Pump]:
        return self._crew.pumps

    @property
    def left_code_running(self) -> bool:
        return bool(self._runner and (self._runner.abandoned or self._runner.running))

    def add(self, source: Source) -> None:
        pump = Pump(source, self._crew)
        self._crew.pumps.append(pump)
        self._pump_of |= dict.fromkeys(source.handlers, pump)
        self.log.count(source.handlers)

    def wake_pumps(self) -> None:
        self._crew.ring_all()

    def stop(self) -> None:
        """Finish what is running, within the grace, and return from `run`. Safe from any thread."""
        self._crew.stopping = True
        self._wake()

    def _wake(self) -> None:
        self._wakes.put(None)

    def run(self) -> None:
        import uvloop

        loop = uvloop.new_event_loop()
        thread = self._thread("loop", loop.run_forever)
        try:
            with self._taking_signals():
                self._run_on(loop)
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join(0.2)
            if not thread.is_alive():
                loop.close()

    async def arun(self) -> None:
        ended = asyncio.ensure_future(asyncio.to_thread(self._run_on, asyncio.get_running_loop()))
        try:
            await asyncio.shield(ended)
        except asyncio.CancelledError:
            self.stop()
            await asyncio.wait([ended])
            raise

    @contextmanager
    def _taking_signals(self) -> Iterator[None]:
        def on_signal(number: int, frame: object) -> None:
            self._signals += 1
            if self._signals > 1:
                raise KeyboardInterrupt
            self.stop()

        numbers = (
            (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        )
        before = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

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
        pump_of = self._pump_of
        runner = self._runner = Runner(loop, self._events, lambda work: pump_of[work.handler].finish(work))
        self._crew.start = partial(self._start, runner)
        self._events.loop = loop
        threads = []
        try:
            self.cleanups += filter(None, [start() for start in self.on_start])
            self._announce()
            threads.append(self._thread("heartbeat", self._beat))
            for pump in self.pumps:
                threads.append(self._thread("pump", pump.run))
                self._thread("leases", partial(leases.keep_leases, pump, runner.abort, self._ended))
            self._watch(runner, lambda: self._crew.stopping or (bool(self._crew.until) and self._crew.idle))
            self._shut_down(runner)
        finally:
            self._close(runner, loop, threads)
        if self._error:
            raise self._error

    def _announce(self) -> None:
        slots = [f"{name} ({size})" for pump in self.pumps for name, size in pump.source.slots.items()]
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
            for work in leases.overdue(tuple(runner.running)):
                self.log.about(work, "lost", "could not be renewed for a whole lease, so it is told to stop")
                runner.abort(work)
            if runner.abandoned and not self._error and (stuck := self._stuck(runner)):
                self._fail(WorkerStuckError(stuck))
            self.log.tick()
            self.on_tick()
            with suppress(queue.Empty):
                self._wakes.get(timeout=max(0.0, next_look - monotonic()))

    def _stuck(self, runner: Runner) -> str | None:
        """Why this process should give way to a new one."""
        abandoned = dict(runner.abandoned)
        old = [work for work, entry in abandoned.items() if monotonic() - entry.since > STUCK_AFTER_S]
        for work in abandoned if len(abandoned) > self._most_abandoned() else old:
            slots = self._pump_of[work.handler].source.slots[work.queue]
            crowded = work not in old or sum(other.queue == work.queue for other in old) >= slots
            if crowded or abandoned[work].verdict or work.handler.is_async:
                return (
                    f"The handler of {work.handler.name} ignores its timeout, and only a new process frees it. "
                    "Make it heed job.signal, and use --processes to have workers restarted."
                )
        return None

    def _most_abandoned(self) -> int:
        return _MAX_ABANDONED + sum(size for pump in self.pumps for size in pump.source.slots.values())

    def _shut_down(self, runner: Runner) -> None:
        self._crew.stopping = True
        self._beat_now.set()  # says "draining", so that a SIGKILL now is not held against the jobs
        self.wake_pumps()

        def all_settled() -> bool:
            return not any(pump.held or pump.claiming for pump in self.pumps) and not self._events.busy

        if runner.running:
            waiting = f"waits up to {format_duration(self._grace_s * 1000)} for {plural(len(runner.running), 'item')}"
            self.log.note("stopping", f"{waiting}; signal again to exit at once")
        self._watch(runner, lambda: not (runner.running or runner.exhausting), self._grace_s)
        for work in tuple(runner.running):
            runner.abort(work)
        self._watch(runner, lambda: not runner.abandoned, _WIND_DOWN_S)
        runner.let_go(_EXIT_DELAY_MS)
        self._watch(runner, all_settled, _HAND_BACK_S)
        if held := sum(len(pump.held) for pump in self.pumps):
            self._error = self._error or UnreachableError(
                f"The store did not take back {plural(held, 'item')}. Each runs again when its lease ends."
            )
        self.log.tick(final=True)
        self.log.note("stopped", self.log.describe(self.log.totals()), outcomes=self.log.totals())

    def _close(
        self, runner: Runner, loop: asyncio.AbstractEventLoop, threads: list[threading.Thread]
    ) -> None:
        self._ended.set()
        self._beat_now.set()
        for pump in self.pumps:
            pump.closed = True
        self.wake_pumps()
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
        for pump in self.pumps:
            if pump.trouble or monotonic() - pump.turned_at > _SILENT_AFTER_S:
                return (
                    pump.trouble
                    or f"{pump.source.label}, or an event listener, has not answered for a while."
                )
        return str(self._error) if self._error else None

    def report(self) -> Report:
        now = monotonic()
        running = nsmallest(
            20, tuple(self._runner.running) if self._runner else (), lambda w: w.started_at or now
        )
        return Report(
            socket.gethostname(),
            os.getpid(),
            __version__,
            self.is_online(),
            self.trouble(),
            [
                Slots(pump.source.handlers[0].kind, name, size, size - pump.free[name])
                for pump in self.pumps
                for name, size in pump.source.slots.items()
            ],
            [
                Running(w.handler.kind, w.handler.name, w.id, int((now - (w.started_at or now)) * 1000))
                for w in running
            ],
            list(self.log.tallies.values()),
        )

    def _beat(self) -> None:
        if self._registry is None:
            return
        while True:
            self._beat_now.clear()
            last = self._ended.is_set()
            with suppress(StoreError):  # the pumps report it
                if last and not any(pump.held for pump in self.pumps):
                    self._registry.leave(self.id)
                else:
                    self._registry.heartbeat(self.id, self.report(), draining=self._crew.stopping)
            if last:
                return
            self._beat_now.wait(HEARTBEAT_S)
