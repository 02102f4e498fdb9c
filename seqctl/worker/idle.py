"""For --drain and --burst: finding out that the whole worker has nothing left to do."""

import threading
from collections.abc import Callable

from seqctl.db.wake_pipe import WakePipe
from seqctl.work.source import Source
from seqctl.worker.state import WorkerState


class Activity:
    """Work in one source can add work to another, so a source is idle only as of the worker's latest activity."""

    def __init__(self, sources: int) -> None:
        self.latest = object()  # replaced whenever any work is claimed or settled
        self._sources = sources
        self._idle_as_of: dict[object, object] = {}

    def note(self) -> None:
        self.latest = object()

    def set_idle(self, source: object, as_of: object) -> None:
        self._idle_as_of[source] = as_of

    def is_idle(self, source: object) -> bool:
        return self._idle_as_of.get(source) is self.latest

    @property
    def all_idle(self) -> bool:
        latest = self.latest
        return list(self._idle_as_of.values()) == [latest] * self._sources


class IdleCheck:
    """One for each poller. With `wait_for_later`, work that is not due yet keeps the source from being idle."""

    def __init__(
        self,
        source: Source,
        activity: Activity,
        catch_up: Callable[[], threading.Event],  # see MaintenanceLoop
        state: WorkerState,
        pipe: WakePipe,
        *,
        wait_for_later: bool,
    ) -> None:
        self._source = source
        self._activity = activity
        self._catch_up = catch_up
        self._state = state
        self._pipe = pipe
        self._wait_for_later = wait_for_later
        self._caught_up = threading.Event()
        # Each is the activity that was the latest at that step.
        self._before_poll = self._asked_at = self._refreshed_at = object()

    def before_poll(self) -> None:
        self._before_poll = self._activity.latest

    def after_poll(self, *, was_active: bool, found_nothing: bool) -> bool:
        """Returns whether to poll again at once.

        A source is idle only if maintenance has caught up, and a poll after a refresh then finds nothing.
        """
        activity = self._activity
        if was_active:
            activity.note()
        if not found_nothing or activity.is_idle(self._source):
            return False
        latest = activity.latest
        if self._asked_at is not latest:  # lost jobs may come back, and unrouted ones arrive
            self._asked_at, self._caught_up = latest, self._catch_up()
        if not self._caught_up.is_set():
            return False
        if self._refreshed_at is not latest or self._before_poll is not latest:
            self._refreshed_at = latest
            self._source.refresh()
            return True
        if not (self._wait_for_later and self._source.has_work()):
            activity.set_idle(self._source, latest)
            self._state.wake_pollers(but=self._pipe)
            self._state.wake_main()
        return False
