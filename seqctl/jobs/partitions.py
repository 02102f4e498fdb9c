"""What a worker knows about where the due jobs are.

A line is the ready jobs of one queue, type, priority and need of the network: one range of the claim index.
Claims name their lines, so jobs that are delayed, limited or have no handler are never walked over.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from seqctl.job import Job

Position = tuple[int, int]  # (run_at, id)

MAX_MERGED = 128
_MAX_REMEMBERED = 4096


@dataclass(slots=True, eq=False)
class Line:
    type: str
    network: int
    priority: int
    cursor: Position = (0, 0)  # nothing due is thought to come before this
    due_at: int | None = None  # in the store's time; None when it is thought to be empty


class Lines:
    def __init__(self, queues: Iterable[str]) -> None:
        self._by_queue: dict[str, dict[tuple[str, int, int], Line]] = {queue: {} for queue in queues}

    def replace(self, heads: Sequence[tuple[Any, ...]], now: int) -> None:
        """Take in a survey. Empty lines keep their cursors, in case a wake-up names them."""
        for lines in self._by_queue.values():
            if len(lines) > _MAX_REMEMBERED:
                lines.clear()
            for line in lines.values():
                line.due_at = None
        for queue, type, network, priority, run_at, id in heads:
            line = self._line(queue, type, network, priority)
            line.due_at, line.cursor = run_at, min((run_at, id), (now, 0))

    def _line(self, queue: str, type: str, network: int, priority: int) -> Line:
        lines, name = self._by_queue[queue], (type, network, priority)
        return lines.get(name) or lines.setdefault(name, Line(*name))

    def expect(self, queue: str, type: str, network: int, priority: int, at: Position | None = None) -> None:
        """A job has probably joined this line, at this position if that is known."""
        line = self._line(queue, type, network, priority)
        due_at = at[0] if at else 0
        line.due_at = due_at if line.due_at is None else min(line.due_at, due_at)
        if at:
            line.cursor = min(line.cursor, at)

    def waiting(self, queue: str, allowed: Callable[[Line], bool]) -> list[Line]:
        return [line for line in self._by_queue[queue].values() if line.due_at is not None and allowed(line)]

    def advance(self, queue: str, jobs: Sequence[Job]) -> None:
        """Move the cursors past jobs just claimed, which are in order."""
        last = {(job.type, job.requires_network, job.priority): job for job in jobs}
        for name, job in last.items():
            self._line(queue, *name).cursor = (job.run_at, int(job.id))


def best(due: list[Line], limited: Callable[[str], bool]) -> list[Line]:
    """The lines to merge in one claim: those of the top priority, and only one for each limited type."""
    if len(due) == 1:
        return due
    top = max(line.priority for line in due)
    chosen: dict[object, Line] = {}
    for line in sorted((line for line in due if line.priority == top), key=lambda line: line.cursor):
        chosen.setdefault(line.type if limited(line.type) else line, line)
    return list(chosen.values())[:MAX_MERGED]
