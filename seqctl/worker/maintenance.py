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
from seqctl.worker.state import WorkerState

GIVE_UP_AFTER_S = 10  # when the store keeps refusing a task that --drain or --burst waits for


class _Task:
    """A task, and how its runs have gone."""

    def __init__(self, task: MaintenanceTask) -> None:
        self.task = task
        self.pacer = Pacer(at_least_s=task.every_s)
        self.error: str | None = None  # why the store refused its last run
        self.refused_since = math.inf


class MaintenanceLoop:
    """Runs each task at its own pace, and catches up at once when a worker that is about to exit asks it to."""

    def __init__(
        self, tasks: Sequence[MaintenanceTask], outage: Outage, state: WorkerState, log: Log
    ) -> None:
        self.busy = False  # a task may be running, so it may yet call an event listener
        self.passed_at = monotonic()
        self._tasks = [_Task(task) for task in tasks]
        self._outage = outage  # the poller's, which notices one sooner, and reports it
        self._reached_at = -math.inf  # when our own connection came back; infinite while it is away
        self._state = state
        self._log = log
        self._wake = threading.Event()
        self._requested = self._accepted = threading.Event()
        self._behind: set[_Task] = set()  # the tasks that the accepted request still waits for
        self._closed = False

    @property
    def errors(self) -> list[str]:
        return [error for task in self._tasks if (error := task.error)]

    def catch_up(self) -> threading.Event:
        """Ask for every task that can make work ready. The event is set once each has run and found no more to do."""
        self._requested = caught_up = threading.Event()
        if not self._tasks:
            caught_up.set()
        self._wake.set()
        return caught_up

    def run(self) -> None:
        """Until `close`."""
        while not self._closed:
            self._wake.clear()
            self._wake.wait(min(self.run_due(), 4 * POLL_S))

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def run_due(self) -> float:
        """Run the tasks that are due. Returns the seconds until the next is."""
        if (requested := self._requested) is not self._accepted:
            self._accepted, self._behind = requested, {task for task in self._tasks if task.task.frees_work}
            for task in self._behind:
                task.pacer.reset()
        # Before `stopping` is read, so that a shutdown either waits for a task or prevents it.
        self.busy = True
        try:
            for task in self._tasks:
                if not self._state.stopping and monotonic() >= task.pacer.next_at():
                    self._run(task)
        finally:
            self.busy, self.passed_at = False, monotonic()
        if self._state.stopping:
            self._state.wake_main()
            return math.inf
        if not (self._behind or requested.is_set()):
            requested.set()
            self._state.wake_pollers()
        return max(0.0, min(task.pacer.next_at() for task in self._tasks) - monotonic())

    def _run(self, task: _Task) -> None:
        began = monotonic()
        # Corrected below if it succeeds: the time that a failure took is not its cost.
        task.pacer.ran(began, began)
        if self._waits_after_outage(task):
            return
        try:
            more = task.task.run()
        except UnreachableError:
            self._reached_at = math.inf
            return
        except StoreError as error:
            self._note_refusal(task, error)
        else:
            task.error, task.refused_since = None, math.inf
            if more:
                task.pacer.reset()
            else:
                task.pacer.ran(began, monotonic())
                self._behind.discard(task)
        self._reached_at = min(self._reached_at, monotonic())

    def _waits_after_outage(self, task: _Task) -> bool:
        if not (wait_s := task.task.wait_after_outage_s):
            return False
        if self._outage.failures or self._reached_at == math.inf:
            return True
        if waits := monotonic() < max(self._outage.ended_at, self._reached_at) + wait_s:
            self._behind.discard(task)  # --burst does not wait for work that is not due
        return waits

    def _note_refusal(self, task: _Task, error: StoreError) -> None:
        text = f"{task.task.name} failed: {error}"
        if task.error != text:
            self._log.warn("warning", f"{text} Trying again.")
        task.error, task.refused_since = text, min(task.refused_since, monotonic())
        if task in self._behind and monotonic() >= task.refused_since + GIVE_UP_AFTER_S:
            raise StoreError(f"Work may be left, because {text}")
