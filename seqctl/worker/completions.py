"""Attempts that have ended, on their way from the executors' threads to a poller."""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from seqctl.work.attempt import Attempt
from seqctl.worker.state import WakePipe


class Completions:
    """Any thread may `put`. The rest is for the poller's thread."""

    def __init__(self, pipe: WakePipe) -> None:
        self.pipe = pipe
        self._ended: list[Attempt] = []
        self._asleep = False
        self._awaited = 0  # while lingering: how many must have ended
        self._enough: SimpleQueue[None] = SimpleQueue()

    def __len__(self) -> int:
        return len(self._ended)

    def put(self, attempt: Attempt) -> None:
        self._ended.append(attempt)
        if self._asleep:  # a system call for each attempt would cost more than a quick handler does
            self._asleep = False
            self.pipe.wake()
        elif self._awaited and len(self._ended) >= self._awaited:
            self._awaited = 0
            self._enough.put(None)

    def take(self) -> list[Attempt]:
        taken = self._ended[:]
        del self._ended[: len(taken)]  # another thread may have appended since
        return taken

    def sleep(self, wait: Callable[[int, float], None], seconds: float) -> None:
        """Call `wait` with the wake-up pipe, unless an attempt has ended already."""
        self._asleep = True
        if seconds > 0 and not self._ended:
            wait(self.pipe.fd, seconds)
            self.pipe.clear()
        self._asleep = False

    def linger(self, count: int, seconds: float) -> None:
        """Wait until `count` attempts have ended, or the time is up."""
        while not self._enough.empty():
            self._enough.get()
        self._awaited = count
        if len(self._ended) < count:
            with suppress(Empty):
                self._enough.get(timeout=seconds)
        self._awaited = 0
