"""Running a source's maintenance on a thread of its own, so that neither its time nor its errors hold up claims."""

import math
import threading
from collections.abc import Sequence
from time import monotonic

from seqctl.errors import StoreError, UnreachableError
from seqctl.policy.pacing import Pacer
from seqctl.work.source import POLL_S, MaintenanceTask
from seqctl.worker.log import Log
from seqctl.worker.outage import Outage


class MaintenanceLoop:
    def __init__(self, tasks: Sequence[MaintenanceTask], outage: Outage, log: Log) -> None:
        self.errors: dict[str, str] = {}  # by task, for as long as it fails
        self.passed_at = monotonic()
        self._pacers = {task: Pacer(at_least_s=task.every_s) for task in tasks}
        self._outage = outage  # the poller's, which notices one sooner
        self._log = log
        self._unreachable_at = -math.inf
        self._lock = threading.Lock()

    def run(self, ended: threading.Event) -> None:
        while not ended.is_set():
            self._pass(everything=False)
            next_at = min((pacer.next_at() for pacer in self._pacers.values()), default=math.inf)
            ended.wait(min(max(0.0, next_at - monotonic()), 4 * POLL_S))

    def run_all_now(self) -> None:
        """From another thread: run every task, until none has more to do."""
        while self._pass(everything=True):
            pass

    def _pass(self, *, everything: bool) -> bool:
        """Returns whether there may be more to do."""
        more = False
        with self._lock:
            for task, pacer in self._pacers.items():
                began = monotonic()
                if everything or began >= pacer.next_at():
                    if self._run_task(task):
                        more = True
                        pacer.reset()
                    else:
                        pacer.ran(began, monotonic())
        self.passed_at = monotonic()
        return more

    def _run_task(self, task: MaintenanceTask) -> bool:
        if monotonic() < max(self._outage.failed_at, self._unreachable_at) + task.wait_after_outage_s:
            return False
        try:
            more = task.run()
        except UnreachableError:  # the poller reports it
            self._unreachable_at = monotonic()
            return False
        except StoreError as error:
            text = f"{task.name} failed: {error}"
            if self.errors.get(task.name) != text:
                self._log.warn("warning", f"{text} Trying again.")
            self.errors[task.name] = text
            return False
        self.errors.pop(task.name, None)
        return more
