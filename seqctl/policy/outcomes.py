"""How an attempt ended, and what follows from that."""

import random
import re
import traceback
from types import TracebackType
from typing import Literal, NamedTuple

from seqctl.errors import NonRetryableError, RetryAfterError
from seqctl.policy.backoff import Backoff, clamp_delay
from seqctl.policy.text import MAX_TRACEBACK_CHARS, storable

Kind = Literal[
    "completed",  # deleted
    "stale",  # deleted: the message's row was finished or missing
    "expired",  # deleted: its ttl ended while it was pending
    "removed",  # deleted by an operator, or by retention
    "retry",  # waits, one attempt used
    "failed",  # gave up: a failed job or a dead letter
    "detached",  # handed to an outside system
    "released",  # handed back, no attempt used
    "busy",  # the same, because someone else has the message's row locked
    "offline",  # the same, because the network went away
]


class Outcome(NamedTuple):
    """Plain values for a store to write. A row check returns one in place of its handler's result."""

    kind: Kind
    delay_ms: float = 0
    error: str | None = None
    traceback: str | None = None
    exception: BaseException | None = None  # for hooks and listeners
    external_id: str | None = None

    @property
    def is_done(self) -> bool:
        """Whether the handler's part of the work is over, so that running it again would repeat it."""
        return self.kind in ("completed", "stale", "detached")


COMPLETED = Outcome("completed")
STALE = Outcome("stale")
RELEASED = Outcome("released")

_FINISHED_LATE = re.compile(r"Job timed out after \d+ms, and finished \d+ s later")
_MAX_FRAMES = 40
_MAX_GROUP_ERRORS = 10
_stacks: dict[object, str] = {}


class PlainError(Exception):
    """A failure whose message says it all, so no class name or traceback is stored."""


class AttemptTimeoutError(TimeoutError, PlainError):
    """The attempt ran past its timeout."""


def seconds_later(seconds: float) -> str:
    """Always in one unit and with no separator, so that errors that differ only in this number share a cause."""
    return f"{max(1, round(seconds))} s later"


def finished_late(error: str | None, late_s: float) -> str:
    """The error of a job whose last attempt timed out, and then did its work after all."""
    return f"{error}, and finished {seconds_later(late_s)}"


def has_finished_late(error: str | None) -> bool:
    return bool(error and _FINISHED_LATE.fullmatch(error))


def _errors_in(error: BaseException) -> list[BaseException]:
    """The errors inside an exception group, such as a TaskGroup raises, at any depth; or else the error itself."""
    found, waiting = [], [error]
    while waiting:
        error = waiting.pop()
        if isinstance(error, BaseExceptionGroup) and not isinstance(
            error, NonRetryableError | RetryAfterError
        ):
            waiting += error.exceptions
        else:
            found.append(error)
    return found


def is_final(error: BaseException | None) -> bool:
    """Whether to give up at once. One such error in a group is enough, since every retry would meet it again."""
    return error is not None and any(isinstance(inner, NonRetryableError) for inner in _errors_in(error))


def _requested_delay_ms(error: BaseException) -> float | None:
    """The longest wait that a RetryAfterError asks for."""
    asked = (
        getattr(inner, "delay_ms", None) for inner in _errors_in(error) if isinstance(inner, RetryAfterError)
    )
    return max((delay_ms for delay_ms in asked if isinstance(delay_ms, int | float)), default=None)


def describe(error: BaseException) -> str:
    """The text stored for an error. For a group, it is a line for each distinct error inside.

    The first line gives the cause, so it is the error that decided the outcome, whichever task failed first.
    """
    if not isinstance(error, BaseExceptionGroup):
        return storable(_message(error))
    ranked = sorted({(_rank(inner), _message(inner)) for inner in _errors_in(error)})
    lines = [message for _, message in ranked[:_MAX_GROUP_ERRORS]]
    if len(ranked) > len(lines):
        lines.append(f"and {len(ranked) - len(lines):,} more")
    return storable("\n".join(lines))


def _rank(error: BaseException) -> int:
    kinds = (NonRetryableError, RetryAfterError, Exception, BaseException)
    return next(rank for rank, kind in enumerate(kinds) if isinstance(error, kind))


def _message(error: BaseException) -> str:
    try:
        message = str(error)
    except BaseException:
        message = "(its __str__ raised)"
    if not message or not isinstance(error, NonRetryableError | RetryAfterError | PlainError):
        message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return message


def _stack(frames: TracebackType | None) -> str:
    """Format a stack, with a cache: formatting is slow, and in an outage thousands fail at the same place."""
    places, frame = [], frames
    while frame:
        places.append((frame.tb_frame.f_code.co_filename, frame.tb_lineno, frame.tb_lasti))
        frame = frame.tb_next
    key = tuple(places[-_MAX_FRAMES:])
    if (text := _stacks.get(key)) is None:
        if len(_stacks) > 256:
            _stacks.clear()
        lines = traceback.format_tb(frames, limit=-_MAX_FRAMES)
        text = _stacks[key] = "".join(["Traceback (most recent call last):\n", *lines]) if lines else ""
    return text


def _traceback(error: BaseException) -> str | None:
    if error.__traceback__ is None or isinstance(error, PlainError):
        return None
    frames: TracebackType | None = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith("seqctl."):
        frames = frames.tb_next  # begin at the user's own code
    try:
        if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
            lines = traceback.format_exception(type(error), error, frames, limit=-_MAX_FRAMES)
        else:
            lines = [_stack(frames), *traceback.format_exception_only(type(error), error)]
    except BaseException:  # an exception's own attributes can raise anything
        return None
    return storable("".join(lines), MAX_TRACEBACK_CHARS)


def after_failure(error: BaseException, attempt: int, backoff: Backoff, *, offline: bool = False) -> Outcome:
    """What follows when attempt number `attempt` raises `error`."""
    final = is_final(error)
    failure = Outcome("failed", 0, describe(error), _traceback(error), error)
    if offline and not final:
        return failure._replace(kind="offline")
    if final or attempt >= backoff.max_attempts:
        return failure
    if (delay_ms := _requested_delay_ms(error)) is None:
        delay_ms = backoff.delay(attempt, random.random())
    return failure._replace(kind="retry", delay_ms=clamp_delay(delay_ms))
