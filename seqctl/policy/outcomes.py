"""How an attempt ended, and what follows from that."""

import random
import traceback
from types import TracebackType
from typing import Literal, NamedTuple

from seqctl.errors import NonRetryableError, RetryAfterError
from seqctl.policy.backoff import Backoff, clamp_delay
from seqctl.policy.text import MAX_TRACEBACK_CHARS, storable

Kind = Literal[
    "completed",  # deleted
    "stale",  # deleted: the message's row was finished or missing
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


COMPLETED = Outcome("completed")
STALE = Outcome("stale")
RELEASED = Outcome("released")

_MAX_FRAMES = 40
_stacks: dict[object, str] = {}


class PlainError(Exception):
    """A failure whose message says it all, so no class name or traceback is stored."""


class AttemptTimeoutError(TimeoutError, PlainError):
    """The attempt ran past its timeout."""


def describe(error: BaseException) -> str:
    """The text stored for an error."""
    try:
        message = str(error)
    except BaseException:
        message = "(its __str__ raised)"
    if not message or not isinstance(error, NonRetryableError | RetryAfterError | PlainError):
        message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return storable(message)


def _stack(frames: TracebackType | None) -> str:
    """In an outage thousands fail at the same place, and formatting it takes longer than all else."""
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
    final = isinstance(error, NonRetryableError)
    failure = Outcome("failed", 0, describe(error), _traceback(error), error)
    if offline and not final:
        return failure._replace(kind="offline")
    if final or attempt >= backoff.max_attempts:
        return failure
    chosen = getattr(error, "delay_ms", None) if isinstance(error, RetryAfterError) else None
    delay_ms = chosen if isinstance(chosen, int | float) else backoff.delay(attempt, random.random())
    return failure._replace(kind="retry", delay_ms=clamp_delay(delay_ms))
