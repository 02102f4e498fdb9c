"""What a worker tells the worker registry about itself."""

import math
import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from traceback import StackSummary

from seqctl.errors import StoreError
from seqctl.policy.backoff import MAX_DELAY_MS
from seqctl.version import __version__
from seqctl.work.attempt import Attempt
from seqctl.worker.executors.process import ProcessExecutor
from seqctl.worker.history.recorder import Recorder
from seqctl.worker.history.releases import own_release
from seqctl.worker.log import Log
from seqctl.worker.maintenance import MaintenanceLoop
from seqctl.worker.poller import Poller
from seqctl.worker.registry import (
    HEARTBEAT_S,
    MAX_RUNNING,
    Report,
    Running,
    Slots,
    Stack,
    WorkerRegistry,
    is_same_id,
)
from seqctl.worker.runner import Abandoned, Runner
from seqctl.worker.stacks import read_stacks
from seqctl.worker.state import WorkerState

_SILENT_AFTER_S = 15


class Reporter:
    def __init__(
        self,
        pollers: Sequence[Poller],
        maintenance: Sequence[MaintenanceLoop],
        runner: Runner,
        log: Log,
        is_online: Callable[[], bool],
        why_no_child: Callable[[], str | None],
        app: str,
    ) -> None:
        self._app = app
        self._release = own_release()
        self._pollers = pollers
        self._maintenance = maintenance
        self._runner = runner
        self._log = log
        self._is_online = is_online
        self._why_no_child = why_no_child

    def last_error(self) -> str | None:
        """Why the worker cannot claim or settle just now. None when it can."""
        for poller in self._pollers:
            if poller.outage.last_error:
                return poller.outage.last_error
            if monotonic() - poller.tried_at > _SILENT_AFTER_S:
                return f"{poller.source.label}, or an event listener, has not answered for a while."
        return None

    def report(self) -> Report:
        attempts, now = self._attempts(), monotonic()
        return Report(
            host=socket.gethostname(),
            pid=os.getpid(),
            version=__version__,
            app=self._app,
            release=self._release,
            online=self._is_online(),
            last_error=self.last_error(),
            maintenance_errors=[error for loop in self._maintenance for error in loop.errors],
            slots=[
                Slots(poller.source.handlers[0].kind.name, queue, size, size - poller.held.free[queue])
                for poller in self._pollers
                for queue, size in poller.held.slots.items()
            ],
            running=[
                _running(attempt, self._runner.abandoned.get(attempt), now)
                for attempt in attempts[:MAX_RUNNING]
            ],
            running_left_out=max(0, len(attempts) - MAX_RUNNING),
            blocked_loop=self._runner.stalls.report(),
            no_child=self._why_no_child(),
            tallies=list(self._log.tallies.values()),
        )

    def stacks(self, id: str | None) -> list[Stack]:
        """Those of the work that has this id, or else of the longest running."""
        attempts = [attempt for attempt in self._attempts() if id is None or is_same_id(attempt.row.id, id)]
        found = read_stacks(attempts, self._stack_in_child)
        return [
            Stack(_running(attempt, self._runner.abandoned.get(attempt), monotonic()), text)
            for attempt, text in found
        ]

    def _stack_in_child(self, attempt: Attempt) -> StackSummary | None:
        executor = self._runner.executor(attempt)
        return executor.stack(attempt) if isinstance(executor, ProcessExecutor) else None

    def _attempts(self) -> list[Attempt]:
        """Those whose code is running, or about to. The longest come first."""
        attempts = self._runner.running.copy() | self._runner.abandoned.copy().keys()
        return sorted(attempts, key=lambda attempt: attempt.started_at or math.inf)

    def holds_work(self) -> bool:
        return any(poller.held.attempts for poller in self._pollers)

    def burst_queues(self) -> set[tuple[str, str]]:
        """The name and kind of each queue, if this worker ends when they are idle."""
        bursting = (poller for poller in self._pollers if poller.ends_when_idle)
        return {(h.queue, h.kind.name) for poller in bursting for h in poller.source.handlers}


def _running(attempt: Attempt, abandoned: Abandoned | None, now: float) -> Running:
    handler, row, timeout_ms = attempt.handler, attempt.row, attempt.timeout_ms
    return Running(
        kind=handler.kind.name,
        name=handler.name,
        id=row.id,
        age_ms=max(0, int((now - (attempt.started_at or now)) * 1000)),
        queue=row.queue,
        timeout_ms=timeout_ms if timeout_ms < MAX_DELAY_MS else None,
        attempt=row.attempt,
        abandoned=attempt.aborted,
        holds_retry=bool(abandoned and abandoned.withheld),
        hung=bool(abandoned and abandoned.is_hung),
    )


class Heartbeat:
    """With Redis alone there is neither a `registry` nor a `recorder`, and it does nothing."""

    def __init__(
        self,
        id: str,
        registry: WorkerRegistry | None,
        reporter: Reporter,
        state: WorkerState,
        recorder: Recorder | None,
    ) -> None:
        self._id = id
        self._registry = registry
        self._reporter = reporter
        self._state = state
        self._recorder = recorder
        self._now = threading.Event()
        self._answering: threading.Thread | None = None

    def beat_now(self) -> None:
        self._now.set()

    def run(self, ended: threading.Event) -> None:
        # History has a thread of its own, so that a slow write of it cannot make this worker look lost.
        history = self._recorder and _start("history", partial(self._recorder.run, ended))
        while self._registry:
            self._now.clear()
            is_last = ended.is_set()
            with suppress(StoreError):  # the pollers report it
                # A worker that leaves work behind stays on record, so that recovery sees that it was stopping.
                if is_last and not self._reporter.holds_work():
                    self._registry.note_burst(self._reporter.burst_queues())
                    self._registry.leave(self._id)
                else:
                    self._beat(self._registry)
            if is_last:
                break
            self._now.wait(HEARTBEAT_S)
        if history:
            history.join()

    def _beat(self, registry: WorkerRegistry) -> None:
        report = self._reporter.report()
        if self._recorder:
            report.maintenance_errors += self._recorder.errors
        requests = registry.heartbeat(self._id, report, draining=self._state.stopping)
        if requests and not (self._answering and self._answering.is_alive()):  # a child can be slow to answer
            self._answering = _start("stacks", partial(self._answer, registry, requests))

    def _answer(self, registry: WorkerRegistry, requests: Mapping[str, str | None]) -> None:
        with suppress(StoreError):  # the next heartbeat finds the request again
            for request, id in requests.items():
                registry.answer_stacks(request, self._id, self._reporter.stacks(id))


def _start(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"seqctl-{name}", daemon=True)
    thread.start()
    return thread
