"""What seqctl raises, and what a handler raises to steer its retries."""

from collections.abc import Iterable
from datetime import timedelta


class SeqctlError(Exception):
    """An expected failure. Its message names the cause and the fix."""

    exit_code = 1


class InvalidInputError(SeqctlError, ValueError):
    """An argument, setting or file was refused. Nothing was stored."""

    exit_code = 2


class NotFoundError(SeqctlError):
    """The id or name is not in the store."""


class StoreError(SeqctlError):
    """The store answered, and refused."""


class MissingTablesError(StoreError):
    """The database lacks a table that the operation needs."""

    exit_code = 2


class ConflictError(StoreError):
    """A deadlock or a unique index rolled the transaction back. Running it again is safe."""


class LockedError(StoreError):
    """Another transaction holds a row or a key, and the wait for it ran out. Nothing changed."""


class RejectedValueError(StoreError):
    """The store cannot hold one of the values. Running the same batch again would fail again."""


class UnreachableError(StoreError):
    """The store did not answer. A write that was under way may or may not have happened."""

    exit_code = 3


class StoreDownError(UnreachableError):
    """The store is stopped, starting or overloaded, so waiting may help. A refused login is not this."""


class WorkerStuckError(SeqctlError):
    """Handlers that cannot be stopped hold the worker. Only a new process frees it."""


class NonRetryableError(Exception):
    """Raise from a handler to give up at once: the job fails, the message becomes a dead letter."""


class RetryAfterError(Exception):
    """Raise from a handler to choose the wait before the next attempt. It uses up an attempt.

    `None`, which `parse_retry_after` gives for a missing header, means the usual backoff.
    """

    def __init__(self, delay_ms: float | timedelta | None, message: str | None = None) -> None:
        if isinstance(delay_ms, timedelta):
            delay_ms = delay_ms.total_seconds() * 1000
        if delay_ms is not None and (not isinstance(delay_ms, int | float) or delay_ms != delay_ms):
            raise TypeError(f"RetryAfterError takes a number of milliseconds, not {delay_ms!r}")
        super().__init__(delay_ms, message)
        self.delay_ms = delay_ms
        self.message = message

    def __str__(self) -> str:
        if self.message:
            return self.message
        return "Retry later" if self.delay_ms is None else f"Retry after {self.delay_ms:.0f}ms"


_MEANT = {"retry": "requeue", "requeue": "retry", "delete": "remove", "command": "exec", "url": "http"}


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about a misspelt name; empty when nothing is close."""
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    word = word.lower()
    if _MEANT.get(word) in by_lower:
        close = [_MEANT[word]]
    else:
        # A loose match counts only if one name contains the other. Sharing an ending such as `_key` is no typo.
        related = [name for name in by_lower if word in name or name in word]
        close = get_close_matches(word, by_lower, 1, cutoff=0.75) or get_close_matches(word, related, 1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""
