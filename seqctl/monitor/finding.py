"""One problem, in plain words, with the command that mends it."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from seqctl.policy.units import format_time

Severity = Literal["critical", "warning"]  # critical: work is not getting done, so wake someone

_MOST_NAMED = 4


class Finding(NamedTuple):
    code: str  # the kind of problem
    text: str
    command: str | None = None
    severity: Severity = "warning"
    since: int | None = None  # when it began, in the store's time, where that is known
    queues: tuple[str, ...] = ()  # those that it concerns, if it is about queues
    release: str | None = None  # one that began just before it

    @property
    def critical(self) -> bool:
        return self.severity == "critical"

    def as_json(self) -> dict[str, Any]:
        since = self.since and format_time(self.since)
        return self._asdict() | {"since": since, "queues": list(dict.fromkeys(self.queues))}


def listed(names: Iterable[str]) -> str:
    """`a`, `a and b`, or `a, b, c and 47 more`: fifty queues with one problem still make one short finding."""
    unique = list(dict.fromkeys(names))
    if len(unique) > _MOST_NAMED:
        unique[_MOST_NAMED - 1 :] = [f"{len(unique) - _MOST_NAMED + 1:,} more"]
    return " and ".join(filter(None, (", ".join(unique[:-1]), *unique[-1:])))
