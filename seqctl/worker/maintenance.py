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
        self.cut_off = False  # its last run could not reach the store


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
        self._will_exit = self._closed = False

    @property
    def errors(self) -> list[str]:
        return [error for task in self._tasks if (error := task.error)]

    def catch_up(self) -> threading.Event:
        """Ask for every task that can make work ready. The event is set once each has run and found no more to do."""
        self._will_exit = True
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
        more = None if self._waits_after_outage(task) else self._try(task)
        if more:
            task.pacer.reset()
        elif more is None:  # the time that a failure took is not the task's cost
            task.pacer.ran(monotonic(), monotonic())
        else:
            task.pacer.ran(began, monotonic())
            self._behind.discard(task)

    def _try(self, task: _Task) -> bool | None:
        """Returns whether it has more to do, or None if it failed."""
        was_cut_off, task.cut_off = task.cut_off, False
        try:
            more: bool | None = task.task.run()
            task.error, task.refused_since = None, math.inf
        except UnreachableError as error:
            self._reached_at, task.cut_off = math.inf, True
            # The poller reports an outage. If it sees none, the trouble is ours alone, such as a connection limit.
            if self._outage.failures:
                task.error, task.refused_since = None, math.inf
            elif was_cut_off:
                self._note_refusal(task, error)
            return None
        except StoreError as error:
            self._note_refusal(task, error)
            more = None
        self._reached_at = min(self._reached_at, monotonic())
        return more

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
        if self._will_exit and task.task.frees_work and monotonic() >= task.refused_since + GIVE_UP_AFTER_S:
            raise StoreError(f"Work may be left, because {text}")
