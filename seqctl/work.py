"""What the worker and the stores agree on: a piece of work, its handler, and where work comes from."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from seqctl.policy import payloads
from seqctl.policy.backoff import Backoff
from seqctl.policy.outcomes import COMPLETED, Outcome, after_failure

POLL_S = 0.25  # wake-ups are only hints, and open-sequence sends none

_making_signal = threading.Lock()


@dataclass(slots=True, eq=False)
class Handler:
    """A user's function, with the policy it runs under."""

    kind: Literal["jobs", "messages", "schedules"]
    name: str  # the job type, message queue or schedule
    queue: str
    function: Callable[[Any], Any]
    is_async: bool
    backoff: Backoff
    timeout_ms: float
    lease_ms: float
    options: Mapping[str, Any]
    decode: Callable[[bytes], Any] = payloads.decode
    on_exhausted: Callable[[Any, BaseException], Any] | None = None


class _Attempt(msgspec.Struct, kw_only=True, eq=False):
    """The worker's notes on an attempt. Keyword-only, so that a row of the store fills in the rest."""

    handler: Handler = None  # type: ignore[assignment]  # the source sets it before anyone looks
    outcome: Outcome = COMPLETED
    result: Any = None
    deadline: float = 0.0  # times are time.monotonic()
    renewed_at: float = 0.0
    started_at: float = 0.0
    duration_s: float = 0.0
    task: Any = None
    aborted: bool = False
    signal_event: threading.Event | None = None
    runner: Any = None


class Work(_Attempt):
    """One claimed job, message or tick of a schedule."""

    id: str
    queue: str
    token: int  # the store accepts an outcome only with the token of the latest claim
    raw: bytes
    attempt: int  # 1 the first time

    @property
    def signal(self) -> threading.Event:
        """Set when the attempt should stop: on timeout, removal or shutdown. Its result is then ignored."""
        with _making_signal:
            if self.signal_event is None:
                self.signal_event = threading.Event()
            return self.signal_event

    @property
    def stopping(self) -> bool:
        """True from the moment that the worker begins to shut down."""
        return self.runner is not None and bool(self.runner.stopping)

    @property
    def remaining_ms(self) -> float:
        """Time left before the timeout; pass it on to network calls."""
        return max(0.0, (self.deadline - time.monotonic()) * 1000)

    @property
    def timeout_ms(self) -> float:
        return self.handler.timeout_ms

    @property
    def exclusive(self) -> bool:
        """Whether the next attempt must wait for this one's code to end, even after a timeout."""
        return False

    def judge(self, error: BaseException) -> Outcome:
        return after_failure(error, self.attempt, self.handler.backoff)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r}, queue={self.queue!r}, attempt={self.attempt})"


class Exchange(NamedTuple):
    claimed: Sequence[Work] = ()
    refused: Sequence[Work] = ()  # outcomes that came too late: the work had been removed or taken over
    suspects: Sequence[Work] = ()  # claimed work that was lost with its worker more than once
    wait_s: float | None = None  # until more may be due in the queues asked for; None when nothing is known


class Source(Protocol):
    """A store as the worker sees it. `renew` is called from one thread and the rest from another."""

    label: str
    slots: Mapping[str, int]  # queue -> handlers at once
    handlers: Sequence[Handler]

    def exchange(self, finished: Sequence[Work], wanted: Mapping[str, int]) -> Exchange:
        """Settle these outcomes, then claim up to this many from each queue."""

    def renew(self, held: Sequence[Work]) -> Sequence[Work]:
        """Extend these leases. Returns the work that is no longer ours."""

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        """Sleep until work may have arrived, the file descriptor `wake_fd` is readable, or the time is up."""

    def refresh(self) -> None:
        """Make the next exchange look at everything afresh."""

    def has_work(self) -> bool:
        """Whether anything that this worker could run is left, now or later."""

    def next_due_at(self) -> int | None:
        """When, in the store's time, the earliest work that is known of can start."""

    def close(self) -> None: ...
