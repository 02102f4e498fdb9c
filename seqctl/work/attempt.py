"""The worker's record of one run of one piece of work."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec

from seqctl.errors import NonRetryableError
from seqctl.policy import payloads
from seqctl.policy.outcomes import AttemptTimeoutError, Outcome, PlainError, after_failure
from seqctl.work.handler import Handler
from seqctl.work.row import Settlement

_LONGEST_REMAINING_MS = 24 * 86_400_000  # a socket refuses a timeout of 25 days or more

_making_signal = threading.Lock()


class _UnusablePayloadError(NonRetryableError, PlainError):
    """No attempt could make sense of it."""


class Attempt(Settlement, kw_only=True):
    """Each source makes attempts of its own subclass. Times are time.monotonic()."""

    handler: Handler
    executor: str | None = None  # set when it runs elsewhere than its handler's attempts usually do
    deadline: float = 0.0
    renewed_at: float = 0.0  # when its lease was last claimed or extended
    aborted: bool = False  # it was told to stop
    overran: bool = False  # it gave up its slot, but kept its lease and its token for its code, which ran on
    recorded_timeout: Outcome | None = None  # the failure that the store is told of while that code runs
    may_give_up: bool = False  # its handler has asked whether it should stop, so a late return proves nothing
    locks_row: bool = False  # a row check has locked its row
    on_abort: Callable[[], object] | None = None  # stops what the handler started, such as a command
    task: Any = None  # the asyncio task that runs it, kept so that it can be cancelled
    signal_event: threading.Event | None = None  # made on first use, since most handlers never ask

    def call(self) -> Any:
        """Decode the payload and call the handler. An executor runs this in the attempt's own context."""
        # Set before `aborted` is read. An abort does the two in the other order, so one always sees the other.
        self.started_at = monotonic()
        if self.aborted:
            self.may_give_up = True  # so that this return is not taken for finished work
            return None
        try:
            self.payload = self.handler.decode(self.row.raw)
        except (ValueError, RecursionError) as error:
            self.payload = payloads.readable(self.row.raw)
            misfit = isinstance(error, msgspec.ValidationError)
            raise _UnusablePayloadError(
                f"{'The payload does not fit' if misfit else 'corrupt payload'}: {error}"
            ) from None
        return self.handler.function(self.begin())

    def begin(self) -> Any:
        """Called just before the handler. Returns its argument."""
        return self.context()

    def context(self) -> Any:
        """The handler's view of this attempt."""
        return self

    def judge(self, error: BaseException) -> Outcome:
        """The outcome if the attempt ends with this error."""
        return after_failure(error, self.row.attempt, self.handler.backoff)

    def timeout_error(self) -> AttemptTimeoutError:
        return AttemptTimeoutError(
            f"{self.handler.kind.noun.capitalize()} timed out after {self.timeout_ms:.0f}ms"
        )

    def after_recorded_timeout(self, timeout: Outcome) -> Outcome:
        """The outcome to settle when the code has ended without finishing the work."""
        return timeout

    def escape_error(self) -> None:
        """Rewrite the outcome's error in ASCII, for a database whose encoding refused it."""
        error, traceback = (
            text and text.encode("ascii", "backslashreplace").decode()
            for text in (self.outcome.error, self.outcome.traceback)
        )
        if error:
            self.outcome = self.outcome._replace(error=error, traceback=traceback)

    def drop_exception(self) -> None:
        """Call after settling, to break a reference cycle: an exception holds its frames, which hold this attempt."""
        self.outcome = self.outcome._replace(exception=None)

    @property
    def title(self) -> str:
        """How the log names it."""
        return f"{self.handler.name} {self.row.id.lstrip('0')}"

    @property
    def timeout_ms(self) -> float:
        return self.handler.timeout_ms

    @property
    def remaining_ms(self) -> float:
        return min(max(0.0, (self.deadline - monotonic()) * 1000), _LONGEST_REMAINING_MS)

    @property
    def late_s(self) -> float:
        """How long after its deadline it ended."""
        return self.started_at + self.duration_s - self.deadline

    @property
    def stopping(self) -> bool:
        return self.handler.is_stopping()

    @property
    def signal(self) -> threading.Event:
        with _making_signal:
            if self.signal_event is None:
                self.signal_event = threading.Event()
            return self.signal_event

    @property
    def exclusive(self) -> bool:
        """Whether even hung code must be gone before the work moves on, which takes a new process."""
        return self.locks_row

    @property
    def hook_kills_workers(self) -> bool:
        """Whether workers keep dying in its on_exhausted hook, which must then be skipped."""
        return False

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this payload in this store, and different for all other work."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.row.id!r}, attempt={self.row.attempt})"
