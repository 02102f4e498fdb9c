"""What a job and a message have in common, as a handler receives them."""

import threading
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from seqctl.work.attempt import Attempt
from seqctl.work.row import WorkRow

if TYPE_CHECKING:
    import typing_extensions

    Payload = typing_extensions.TypeVar("Payload", default=Any)
else:
    Payload = TypeVar("Payload")


class NoAttempt:
    """Stands in for the attempt where no handler is running: in an event, after `driver.read`, or in a pickle."""

    remaining_ms = 0.0
    stopping = False

    def __init__(self, row: WorkRow) -> None:
        self.row = row

    @property
    def signal(self) -> threading.Event:
        return threading.Event()

    def save_progress(self, fraction: float) -> None:
        """There is nobody to save it."""

    def detach(self, external_id: str) -> None:
        """There is nothing to detach."""


class Work(msgspec.Struct, Generic[Payload], eq=False):
    _attempt: Any  # an Attempt or a NoAttempt
    payload: Payload

    @property
    def id(self) -> str:
        return str(self._attempt.row.id)

    @property
    def queue(self) -> str:
        return str(self._attempt.row.queue)

    @property
    def signal(self) -> threading.Event:
        """Set when the attempt should stop: on timeout, removal or shutdown. Its result is then ignored."""
        self._attempt.may_give_up = True
        signal: threading.Event = self._attempt.signal
        return signal

    @property
    def remaining_ms(self) -> float:
        """Time left before the timeout, and at most 24 days. Pass it on to network calls."""
        self._attempt.may_give_up = True
        return float(self._attempt.remaining_ms)

    @property
    def stopping(self) -> bool:
        """True from the moment that the worker begins to shut down."""
        self._attempt.may_give_up = True
        return bool(self._attempt.stopping)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (NoAttempt(self._attempt.row), self.payload)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r}, queue={self.queue!r}, attempt={self._attempt.row.attempt})"


def attempt_of(work: Work) -> Attempt:
    """The attempt behind a running handler's argument. For seqctl's own handlers, which need more than users'."""
    attempt: Attempt = work._attempt
    return attempt
