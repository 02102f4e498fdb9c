"""What the threads of one worker share."""

import math
import queue
import threading
from contextlib import suppress
from time import monotonic

from seqctl.db.wake_pipe import WakePipe


class WorkerState:
    """Whether the worker is stopping, and how to wake its threads."""

    def __init__(self, grace_ms: float) -> None:
        self.stopping = False
        # Held from seeing that it is not stopping until the work has started.
        self.starting = threading.Lock()
        self.grace_s = grace_ms / 1000
        self._stopped_at = 0.0
        self._pipes: list[WakePipe] = []
        # Safe in a signal handler, unlike Event.
        self._main_wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._main_wakes_at = 0.0

    def is_stopping(self) -> bool:
        return self.stopping

    def stop(self, within_s: float = math.inf) -> None:
        """Begin to shut down, with at most `within_s` of the grace left. Safe from any thread or a signal handler."""
        self._stopped_at = self._stopped_at or monotonic()
        self.grace_s = min(self.grace_s, monotonic() - self._stopped_at + within_s)
        self.stopping = True
        self.wake_main()

    def grace_is_over(self) -> bool:
        return monotonic() >= self._stopped_at + self.grace_s

    def new_wake_pipe(self) -> WakePipe:
        self._pipes.append(pipe := WakePipe())
        return pipe

    def wake_pollers(self, but: WakePipe | None = None) -> None:
        for pipe in self._pipes:
            if pipe is not but:
                pipe.wake()

    def wake_main(self) -> None:
        self._main_wakes.put(None)

    def wake_main_by(self, deadline: float) -> None:
        if deadline < self._main_wakes_at:
            self.wake_main()

    def main_will_wake_by(self, at: float) -> None:
        """The main thread says this before it reads the deadlines, so that a new and earlier one wakes it."""
        self._main_wakes_at = at

    def sleep_main(self, until: float) -> None:
        with suppress(queue.Empty):
            self._main_wakes.get(timeout=max(0.0, until - monotonic()))
