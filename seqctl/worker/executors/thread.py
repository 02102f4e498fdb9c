"""Running plain functions, each on a thread."""

from collections.abc import Sequence

from seqctl.work.attempt import Attempt
from seqctl.worker.executors.base import OnEnd
from seqctl.worker.executors.coroutine import CoroutineExecutor
from seqctl.worker.executors.loop import HandlerLoop, is_awaitable
from seqctl.worker.executors.thread_pool import ThreadPool


class ThreadExecutor:
    can_cancel = False

    def __init__(self, on_end: OnEnd, loop: HandlerLoop) -> None:
        self._on_end = on_end
        self._pool = ThreadPool(self.run_here)
        self._coroutines = CoroutineExecutor(on_end, loop)

    def submit(self, attempts: Sequence[Attempt]) -> None:
        self._pool.submit(attempts)

    def cancel(self, attempt: Attempt) -> None:
        """A thread cannot be interrupted, but an awaitable that it returned can."""
        self._coroutines.cancel(attempt)

    def close(self) -> None:
        self._pool.close()

    def run_here(self, attempt: Attempt) -> None:
        """On the calling thread, and in its context."""
        try:
            result = attempt.call()
        except BaseException as error:
            self._on_end(attempt, None, error)
            return
        # A lambda, or a decorator that hides an async function, returns an awaitable.
        if result is not None and is_awaitable(result):
            self._coroutines.resume(attempt, result)
        else:
            self._on_end(attempt, result, None)
