"""The interface of an executor."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from seqctl.work.attempt import Attempt

OnEnd = Callable[[Attempt, Any, BaseException | None], None]  # the attempt, its result, and its error


class Executor(Protocol):
    """Runs `attempt.call()` in an empty `contextvars` context, then calls its `OnEnd` exactly once.

    An executor does not count slots, keep time or judge outcomes. Any thread may call its methods.
    """

    can_cancel: bool  # if so, code that goes on after `cancel` is stuck, and not merely slow

    def submit(self, attempts: Sequence[Attempt]) -> None:
        """Start all of these, without waiting for any."""

    def cancel(self, attempt: Attempt) -> None:
        """Interrupt the attempt's code, if that is possible. It still ends through `OnEnd`."""

    def close(self) -> None: ...
