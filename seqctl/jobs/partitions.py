"""What a worker remembers about where the due jobs are.

A partition is the ready jobs of one queue, type, requires_network and priority: one range of the claim index.
A claim names the partitions of one priority, its level, and finds the jobs above that by itself. So a worker need not
remember every priority: a type's partition of priority 0 also stands for those above it, and one of the priority
`LOWEST` for those below.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seqctl.jobs.row import JobRow

Position = tuple[int, int]  # (run_at, id)

LOWEST = -(2**31) - 1  # below any job's priority
_MAX_REMEMBERED = 4096


class Route(NamedTuple):
    """A queue in which a worker takes the jobs of one type. A type may have several."""

    queue: str
    type: str


class Head(NamedTuple):
    """A ready job at the front of a partition."""

    queue: str
    type: str
    network: int
    priority: int
    run_at: int
    id: int


@dataclass(slots=True, eq=False)
class Partition:
    type: str
    network: int
    priority: int
    cursor: Position = (0, 0)  # nothing due is thought to come before this
    due_at: int | None = None  # in the store's time; None when it is thought to be empty


def partition_hint(type: str, network: int, priority: int) -> str:
    """The start of a notification that names a partition. The store appends the queue."""
    return f"{priority}\t{network:d}\t{type}\t"


def parse_hint(hint: str) -> tuple[str, str, int, int] | None:
    """The queue, type, network and priority in a notification, or None if it names no partition."""
    try:
        priority, network, type, queue = hint.split("\t")
        return queue, type, int(network), int(priority)
    except ValueError:
        return None


def catch_all(priority: int) -> int:
    """The level of a claim that finds a job of this priority without being told of it."""
    return 0 if priority >= 0 else LOWEST


class Partitions:
    def __init__(self, queues: Iterable[str]) -> None:
        self._by_queue: dict[str, dict[tuple[str, int, int], Partition]] = {queue: {} for queue in queues}

    def replace(self, heads: Sequence[Head], now: int) -> None:
        """Take in a head scan. Empty partitions keep their cursors, in case a notification names them."""
        for partitions in self._by_queue.values():
            if len(partitions) > _MAX_REMEMBERED:
                partitions.clear()
            for partition in partitions.values():
                partition.due_at = None
        for head in heads:
            partition = self._get(head.queue, head.type, head.network, head.priority)
            partition.due_at, partition.cursor = head.run_at, min((head.run_at, head.id), (now, 0))
        for head in heads:
            if head.priority:  # a scan does not say which priorities come after it
                self.expect(head.queue, head.type, head.network, catch_all(head.priority))

    def _get(self, queue: str, type: str, network: int, priority: int) -> Partition:
        partitions, name = self._by_queue[queue], (type, network, priority)
        return partitions.get(name) or partitions.setdefault(name, Partition(*name))

    def expect(self, queue: str, type: str, network: int, priority: int, at: Position | None = None) -> None:
        """A job has probably joined this partition, at this position if that is known."""
        partition = self._get(queue, type, network, priority)
        due_at = at[0] if at else 0
        partition.due_at = due_at if partition.due_at is None else min(partition.due_at, due_at)
        if at:
            partition.cursor = min(partition.cursor, at)

    def not_empty(self, queue: str) -> list[Partition]:
        return [partition for partition in self._by_queue[queue].values() if partition.due_at is not None]

    def advance(self, queue: str, rows: Sequence[JobRow], level: int) -> None:
        """Move the cursors of this priority up to the jobs just claimed, which are in order."""
        last = {(row.type, row.requires_network): row for row in rows if row.priority == level}
        for name, row in last.items():
            self._get(queue, *name, level).cursor = row.position

    def fold(self, queue: str, level: int, now: int) -> None:
        """Leave the due partitions on this side of priority 0 to one claim, in place of a claim for each priority."""
        into = catch_all(level)
        for partition in self.not_empty(queue):
            is_beside = partition.priority != into and catch_all(partition.priority) == into
            if is_beside and (partition.due_at or 0) <= now:
                partition.due_at = None
                self.expect(queue, partition.type, partition.network, into)
