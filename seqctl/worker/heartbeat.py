"""What a worker tells the worker registry about itself."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from heapq import nsmallest
from time import monotonic

from seqctl.errors import StoreError
from seqctl.version import __version__
from seqctl.worker.log import Log
from seqctl.worker.maintenance import MaintenanceLoop
from seqctl.worker.poller import Poller
from seqctl.worker.registry import HEARTBEAT_S, Report, Running, Slots, WorkerRegistry
from seqctl.worker.runner import Runner
from seqctl.worker.state import WorkerState

_SILENT_AFTER_S = 15
_LONGEST_RUNNING = 20


class Reporter:
    def __init__(
        self,
        pollers: Sequence[Poller],
        maintenance: Sequence[MaintenanceLoop],
        runner: Runner,
        log: Log,
        is_online: Callable[[], bool],
    ) -> None:
        self._pollers = pollers
        self._maintenance = maintenance
        self._runner = runner
        self._log = log
        self._is_online = is_online

    def last_error(self) -> str | None:
        """Why the worker cannot claim or settle just now. None when it can."""
        for poller in self._pollers:
            if poller.outage.last_error:
                return poller.outage.last_error
            if monotonic() - poller.tried_at > _SILENT_AFTER_S:
                return f"{poller.source.label}, or an event listener, has not answered for a while."
        return None

    def report(self) -> Report:
        now = monotonic()
        longest = nsmallest(_LONGEST_RUNNING, self._runner.running.copy(), lambda a: a.started_at or now)
        return Report(
            host=socket.gethostname(),
            pid=os.getpid(),
            version=__version__,
            online=self._is_online(),
            last_error=self.last_error(),
            maintenance_errors=[error for loop in self._maintenance for error in loop.errors],
            slots=[
                Slots(poller.source.handlers[0].kind.name, queue, size, size - poller.held.free[queue])
                for poller in self._pollers
                for queue, size in poller.held.slots.items()
            ],
            running=[
                Running(
                    a.handler.kind.name, a.handler.name, a.row.id, int((now - (a.started_at or now)) * 1000)
                )
                for a in longest
            ],
            tallies=list(self._log.tallies.values()),
        )

    def holds_work(self) -> bool:
        return any(poller.held.attempts for poller in self._pollers)


class Heartbeat:
    """Without a `registry`, as with Redis alone, it does nothing."""

    def __init__(
        self, id: str, registry: WorkerRegistry | None, reporter: Reporter, state: WorkerState
    ) -> None:
        self._id = id
        self._registry = registry
        self._reporter = reporter
        self._state = state
        self._now = threading.Event()

    def beat_now(self) -> None:
        self._now.set()

    def run(self, ended: threading.Event) -> None:
        while self._registry:
            self._now.clear()
            is_last = ended.is_set()
            with suppress(StoreError):  # the pollers report it
                # A worker that leaves work behind stays on record, so that recovery sees that it was stopping.
                if is_last and not self._reporter.holds_work():
                    self._registry.leave(self._id)
                else:
                    self._registry.heartbeat(self._id, self._reporter.report(), draining=self._state.stopping)
            if is_last:
                return
            self._now.wait(HEARTBEAT_S)
