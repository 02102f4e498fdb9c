"""What passes between a worker and a child: pickled tuples, whose first item says what they are.

The user's own objects (errors, results, payloads) are pickled apart, so one that will not travel spoils nothing else.
"""

import pickle
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from seqctl.errors import NonRetryableError
from seqctl.policy import payloads
from seqctl.policy.outcomes import Outcome, PlainError, describe, is_final
from seqctl.work.attempt import Attempt

# From the worker, on a child's control channel. Its other channel brings only the attempts to run.
ANSWER, ABORT, STOPPING = "answer", "abort", "stopping"
# From the child. It waits for an ANSWER to a CALL, and not to a NOTE.
READY, CALL, NOTE, ENDED = "ready", "call", "note", "ended"

SERVICES = "services"  # an attempt's field whose methods run in the worker


@cache
def _own_names(kind: type[Attempt]) -> tuple[str, ...]:
    return tuple(n for n in kind.__struct_fields__ if n not in Attempt.__struct_fields__ and n != SERVICES)


def own_fields(attempt: Attempt) -> dict[str, Any]:
    """The fields that its source added, such as a job's progress. They go to the child, and come back."""
    return {name: getattr(attempt, name) for name in _own_names(type(attempt))}


class PackedError(NamedTuple):
    """An exception for listeners and hooks. The outcome and the stored text never depend on it."""

    pickled: bytes | None
    text: str
    final: bool

    @classmethod
    def of(cls, error: BaseException) -> "PackedError":
        # Its class is not called again: many exceptions take other arguments than they pass on to Exception.
        parts = (
            None
            if isinstance(error, OSError | BaseExceptionGroup)
            else (type(error), error.args, vars(error))
        )
        return cls(_pickled(parts or error), describe(error), is_final(error))

    def unpack(self) -> BaseException:
        with suppress(BaseException):
            if isinstance(found := pickle.loads(self.pickled or b""), BaseException):
                return found
            kind, args, attributes = found
            error: BaseException = kind.__new__(kind, *args)
            error.args = args
            vars(error).update(attributes)
            return error
        return (NonRetryableError if self.final else PlainError)(self.text)


def pack_outcome(outcome: Outcome) -> tuple[Outcome, PackedError | None]:
    error = outcome.exception
    return outcome._replace(exception=None), None if error is None else PackedError.of(error)


def unpack_outcome(outcome: Outcome, error: PackedError | None) -> Outcome:
    return outcome._replace(exception=error.unpack()) if error else outcome


class _Unsent:
    def __repr__(self) -> str:
        return "<a result that could not be pickled>"


UNSENT = _Unsent()


def pack_value(value: Any) -> bytes | None:
    """A result or a payload. One that cannot be pickled goes as its JSON would read, if it has any."""
    if value is None:
        return None
    with suppress(BaseException):
        return _pickled(value) or _pickled(payloads.decode(payloads.encode(value)))
    return b""


def unpack_value(packed: bytes | None, otherwise: object = None) -> Any:
    try:
        return None if packed is None else pickle.loads(packed)
    except BaseException:
        return otherwise


def _pickled(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except BaseException:  # pickling runs the user's code
        return None


class Ending(NamedTuple):
    """How an attempt's code ended."""

    outcome: tuple[Outcome, PackedError | None] | None  # None if it returned an ordinary result
    result: bytes | None  # this and the payload are sent only if the worker has a use for them
    payload: bytes | None
    fields: dict[str, Any]
    memory_mb: float
