"""One worker: starting its threads, keeping time, and stopping.

The calling thread only keeps time and takes signals, so a handler that blocks can stop neither.
"""

import asyncio
import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from seqctl.errors import UnreachableError
from seqctl.handlers.registry import HandlerRegistry
from seqctl.jobs.events import Events
from seqctl.jobs.network import Network
from seqctl.policy.text import plural
from seqctl.policy.units import format_duration
from seqctl.work.source import POLL_S
from seqctl.worker import process
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.heartbeat import Heartbeat, Reporter
from seqctl.worker.idle import Activity
from seqctl.worker.leases import keep_leases
from seqctl.worker.log import Log
from seqctl.worker.maintenance import MaintenanceLoop
from seqctl.worker.poller import Poller
from seqctl.worker.registry import Report
from seqctl.worker.resources import Resources
from seqctl.worker.runner import Runner
from seqctl.worker.state import WorkerState
from seqctl.worker.supervised import ALIVE, DRAINED, ORPHAN_GRACE_S, SupervisorLink
from seqctl.worker.watchdog import Watchdog

_WIND_DOWN_S = 1  # after the grace: for handlers to notice their signal
_HAND_BACK_S = 2  # then for the store to take the work back
_EXIT_DELAY_MS = 5000  # work whose code is still running comes back only after this process has gone


class Parts(NamedTuple):
    """What `assemble.py` builds, and a worker starts and stops."""

    state: WorkerState
    pollers: Sequence[Poller]
    maintenance: Sequence[MaintenanceLoop]
    runner: Runner
    loop: HandlerLoop
    fork_guard: process.ForkGuard
    watchdog: Watchdog
    reporter: Reporter
    heartbeat: Heartbeat
    activity: Activity
    events: Events
    handlers: HandlerRegistry
    network: Network
    resources: Resources


class Worker:
    def __init__(self, id: str, parts: Parts, log: Log, supervisor: SupervisorLink | None) -> None:
        self.id = id
        self.log = log
        self.drained = False  # it ended because no work was left
        self._parts = parts
        self._supervisor = supervisor
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._signals = 0

    @property
    def pollers(self) -> Sequence[Poller]:
        return self._parts.pollers

    @property
    def left_code_running(self) -> bool:
        """Whether an ordinary exit could wait for ever. A cancelled `asyncio.to_thread` leaves its thread."""
        runner = self._parts.runner
        foreign_threads = sum(not thread.name.startswith("seqctl-") for thread in threading.enumerate()) > 1
        return bool(runner.abandoned or runner.running or (runner.has_aborted and foreign_threads))

    def unready(self) -> str | None:
        """Why this worker is not taking work. None when it is."""
        return "It is stopping." if self._parts.state.stopping else self._parts.reporter.last_error()

    def report(self) -> Report:
        return self._parts.reporter.report()

    def stop(self, within_s: float = math.inf) -> None:
        """Finish what is running, within the grace, and return from `run`. Safe from any thread."""
        self._parts.state.stop(within_s)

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
        # Under a supervisor one SIGTERM can arrive twice, from systemd and passed on, so there none is a second.
        self._signals += self._supervisor is None
        if self._signals > 1:
            raise KeyboardInterrupt
        self.stop()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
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

    def _run_on(self, loop: asyncio.AbstractEventLoop) -> None:
        parts, threads = self._parts, list[threading.Thread]()
        parts.loop.attach(loop)
        with parts.events.on_loop(loop), parts.fork_guard.watching(), parts.handlers.in_use():
            try:
                parts.resources.add(parts.network.subscribe(parts.state.wake_pollers))
                self._tell_supervisor(ALIVE)
                self._announce()
                threads.append(self._thread("heartbeat", partial(parts.heartbeat.run, self._ended)))
                for maintenance in parts.maintenance:
                    threads.append(self._thread("maintenance", maintenance.run))
                for poller in parts.pollers:
                    threads.append(self._thread("poller", poller.run))
                    self._thread("leases", partial(keep_leases, poller, parts.runner, self._ended))
                self._keep_time(until=lambda: parts.state.stopping or parts.activity.all_idle)
                self.drained = not parts.state.stopping
                self._shut_down()
            finally:
                self._close(threads)
        if self._error:
            raise self._error

    def _announce(self) -> None:
        slots = [f"{name} ({size})" for poller in self.pollers for name, size in poller.held.slots.items()]
        shown = ", ".join(slots[:8]) + (f" and {len(slots) - 8} more" if len(slots) > 8 else "")
        self.log.note("started", f"pid {os.getpid()} works on {shown}", worker=self.id, pid=os.getpid())

    def _tell_supervisor(self, word: bytes) -> None:
        if (
            self._supervisor
            and not self._supervisor.send(word)
            and self._parts.state.grace_s > ORPHAN_GRACE_S
        ):
            self.stop(ORPHAN_GRACE_S)

    def _keep_time(self, until: Callable[[], bool], at_most_s: float = math.inf) -> None:
        """Time out attempts, run the watchdog and flush the log, until the condition holds."""
        state, give_up_at = self._parts.state, monotonic() + at_most_s
        while not until() and (now := monotonic()) < give_up_at:
            wake_at = min(now + POLL_S, give_up_at)
            state.main_will_wake_by(wake_at)
            wake_at = min(wake_at, self._parts.runner.time_out())
            if (reason := self._parts.watchdog.check(now)) and not self._error:
                self._fail(reason)
            self.log.tick()
            self._tell_supervisor(ALIVE)
            state.sleep_main(wake_at)

    def _shut_down(self) -> None:
        state, runner, events = self._parts.state, self._parts.runner, self._parts.events

        def held() -> int:
            return sum(len(poller.held.attempts) for poller in self.pollers)

        def all_settled() -> bool:
            claiming = any(poller.held.claiming for poller in self.pollers)
            maintaining = any(loop.busy for loop in self._parts.maintenance)
            return not (
                claiming or held() or any(p.has_unlogged for p in self.pollers) or maintaining or events.busy
            )

        with state.starting:
            self.stop()
        self._parts.heartbeat.beat_now()  # records that it is stopping, so a SIGKILL now is not held against its jobs
        state.wake_pollers()
        if busy := runner.worth_waiting_for():
            waiting = f"waits up to {format_duration(state.grace_s * 1000)} for {plural(busy, 'item')}"
            self.log.note("stopping", f"{waiting}; signal again to exit at once")
        self._keep_time(lambda: not runner.worth_waiting_for() or state.grace_is_over(), state.grace_s)
        for attempt in runner.running.copy():
            runner.interrupt(attempt)
        self._keep_time(lambda: not runner.abandoned, _WIND_DOWN_S)
        runner.let_all_go(_EXIT_DELAY_MS)
        # A store that is restarting gets the rest of the grace, or finished work would run again.
        self._keep_time(lambda: bool(self._error) or not held() or state.grace_is_over())
        self._keep_time(all_settled, _HAND_BACK_S)
        if left := held():
            self._error = self._error or UnreachableError(
                f"The store did not take back {plural(left, 'item')}. Each runs again when its lease ends."
            )
        self.log.tick(final=True)
        self.log.note("stopped", self.log.describe(self.log.totals()), outcomes=self.log.totals())

    def _close(self, threads: Sequence[threading.Thread]) -> None:
        parts = self._parts
        self._ended.set()
        parts.heartbeat.beat_now()
        for poller in self.pollers:
            poller.close()
        for maintenance in parts.maintenance:
            maintenance.close()
        give_up_at = monotonic() + (0.1 if self._signals > 1 else 1)
        parts.resources.close_async(parts.loop)
        for thread in threads:
            thread.join(max(0.0, give_up_at - monotonic()))
        parts.runner.close()
        self._tell_supervisor(DRAINED if self.drained else ALIVE)
        # Closing can wait for a connection that is stuck.
        self._thread("cleanup", parts.resources.close).join(0.5)
