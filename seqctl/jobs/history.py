"""The history of a job's failed attempts. Each is one line: the store's time, a space, then JSON."""

from typing import NamedTuple

from seqctl.db.parameters import to_json
from seqctl.policy import payloads
from seqctl.policy.outcomes import Outcome

MAX_HISTORY = 10  # the first failure, and the latest nine


class Failure(NamedTuple):
    at: int
    attempt: int
    error: str | None
    traceback: str | None


def extend_history(history: str | None, attempt: int, outcome: Outcome) -> tuple[str, str]:
    """The text to put before and after the store's time, to add a failure to a history."""
    lines = history.split("\n")[:-1] if history else []
    if len(lines) >= MAX_HISTORY:
        lines = lines[:1] + lines[2 - MAX_HISTORY :]
    return "".join(f"{line}\n" for line in lines), _after_time(attempt, outcome.error, outcome.traceback)


def _after_time(*failure: object) -> str:
    return f" {to_json(failure).decode()}\n"


def write_history(failures: list[Failure]) -> str | None:
    return "".join(f"{failure.at}{_after_time(*failure[1:])}" for failure in failures[-MAX_HISTORY:]) or None


def read_history(history: str | None) -> list[Failure]:
    failures = []
    for line in (history or "").split("\n")[:-1]:
        at, _, rest = line.partition(" ")
        try:
            failures.append(Failure(int(at), *payloads.decode(rest)))
        except (ValueError, TypeError, RecursionError):
            failures.append(Failure(0, 0, line, None))
    return failures
