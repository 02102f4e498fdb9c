"""Attempts that have ended, on their way from the executors' threads to a poller."""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from seqctl.db.wake_pipe import WakePipe
from seqctl.work.attempt import Attempt


class Completions:
    """Any thread may call the `put` methods. The rest is for the poller's thread."""

    def __init__(self, pipe: WakePipe) -> None:
        self.pipe = pipe
        self._ended: list[Attempt] = []
        self._overrunning: list[Attempt] = []
        self._overran: list[Attempt] = []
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
        return _take(self._ended)

    def put_overrunning(self, copy: Attempt) -> None:
        """For an attempt that was told to stop. It takes a copy, because the code may still change the original."""
        self._overrunning.append(copy)
        self.pipe.wake()

    def put_overran(self, attempt: Attempt) -> None:
        """For the same attempt, once it has its last outcome."""
        self._overran.append(attempt)
        self.pipe.wake()

    @property
    def has_overruns(self) -> bool:
        return bool(self._overrunning or self._overran)

    def take_overruns(self) -> tuple[list[Attempt], list[Attempt]]:
        """The overruns that have begun, and those that have ended."""
        ended = _take(self._overran)  # first, so that no end is seen before its beginning
        return _take(self._overrunning), ended

    def sleep(self, wait: Callable[[int, float], None], seconds: float) -> None:
        """Call `wait` with the wake-up pipe, unless an attempt has ended already."""
        self._asleep = True
        if seconds > 0 and not (self._ended or self.has_overruns):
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


def _take(attempts: list[Attempt]) -> list[Attempt]:
    taken = attempts[:]
    del attempts[: len(taken)]  # another thread may have appended since
    return taken
