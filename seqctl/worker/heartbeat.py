"""What a worker tells the rest of the fleet about itself."""

import os
import socket
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from heapq import nsmallest
from time import monotonic

from seqctl import __version__
from seqctl.errors import StoreError
from seqctl.work import Work
from seqctl.worker.poller import Crew, Poller
from seqctl.worker.registry import HEARTBEAT_S, Report, Running, Slots, WorkerRegistry

_SILENT_AFTER_S = 15


def trouble_of(pollers: Sequence[Poller]) -> str | None:
    for poller in pollers:
        if poller.trouble:
            return poller.trouble
        if monotonic() - poller.turned_at > _SILENT_AFTER_S:
            return f"{poller.source.label}, or an event listener, has not answered for a while."
    return None


def report_of(crew: Crew, running: Collection[Work], online: bool, trouble: str | None) -> Report:
    now = monotonic()
    slots = [
        Slots(poller.source.handlers[0].kind, name, size, size - poller.free[name])
        for poller in crew.pollers
        for name, size in poller.source.slots.items()
    ]
    longest = [
        Running(work.handler.kind, work.handler.name, work.id, int((now - (work.started_at or now)) * 1000))
        for work in nsmallest(20, running, lambda work: work.started_at or now)
    ]
    tallies = list(crew.log.tallies.values())
    return Report(socket.gethostname(), os.getpid(), __version__, online, trouble, slots, longest, tallies)


class Heartbeat:
    def __init__(
        self, id: str, registry: WorkerRegistry | None, crew: Crew, report: Callable[[], Report]
    ) -> None:
        self._id = id
        self._registry = registry
        self._crew = crew
        self._report = report
        self._now = threading.Event()

    def beat_now(self) -> None:
        self._now.set()

    def run(self, ended: threading.Event) -> None:
        while self._registry:
            self._now.clear()
            last = ended.is_set()
            with suppress(StoreError):  # the pollers report it
                if last and not self._crew.held:
                    self._registry.leave(self._id)
                else:
                    self._registry.heartbeat(self._id, self._report(), draining=self._crew.stopping)
            if last:
                return
            self._now.wait(HEARTBEAT_S)
