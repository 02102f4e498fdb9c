"""Cutting bulk work into batches that neither hold a store for long nor fill memory."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_TARGET_S = 0.025
_SMALLEST = 16
MAX_BYTES = 2 << 20  # a batch ends with the item that reaches this


class BatchSize:
    """Grows while a batch takes the store under 25 ms, and shrinks when one takes longer."""

    def __init__(self, largest: int = 4096) -> None:
        self.size = 64
        self._largest = largest
        self._latency_s = math.inf

    def timed(self, step: Callable[[T], R], argument: T) -> R:
        began = time.monotonic()
        result = step(argument)
        took = time.monotonic() - began
        self._latency_s = min(self._latency_s, took)  # the network's share, which no batch size changes
        if took - self._latency_s > _TARGET_S:
            self.size = max(_SMALLEST, self.size // 2)
        elif took - self._latency_s < _TARGET_S / 2.5:
            self.size = min(self._largest, self.size * 2)
        return result


def in_batches(items: Sequence[T], step: Callable[[list[T]], R]) -> Iterator[R]:
    """Call `step` on each batch of small items, such as ids, and yield its results."""
    batch, done = BatchSize(), 0
    while chunk := list(items[done : done + batch.size]):
        done += len(chunk)
        yield batch.timed(step, chunk)


def in_pages(fetch: Callable[[int, int], list[tuple[Any, ...]]]) -> Iterator[list[tuple[Any, ...]]]:
    """Pages of small rows that begin with an id. `fetch(after, limit)` returns those that follow `after`, by id."""
    batch, after = BatchSize(), -(2**63)
    while page := batch.timed(lambda start: fetch(start, batch.size), after):
        after = page[-1][0]
        yield page


def by_weight(items: Iterable[T], weigh: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Batches of up to `most` items and about 2 MiB."""
    batch: list[T] = []
    weight = 0
    for item in items:
        batch.append(item)
        weight += weigh(item)
        if len(batch) == most or weight >= MAX_BYTES:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


def split_by_size(sizes: Iterable[tuple[Any, ...]]) -> Iterator[list[int]]:
    """Given (id, bytes) for stored items, the ids in batches that are small enough to load at once.

    A count of rows alone is no bound on memory, because large payloads can follow any number of small ones. So bulk
    work first asks the store for sizes. An item whose size is None is left out.
    """
    ids: list[int] = []
    total = 0
    for id, size in sizes:
        if size is not None:
            ids.append(id)
            if (total := total + size) >= MAX_BYTES:
                yield ids
                ids, total = [], 0
    if ids:
        yield ids
