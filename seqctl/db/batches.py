"""Cutting bulk work into batches that neither hold a store for long nor fill memory."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_TARGET_S = 0.025
_SMALLEST = 16
_MAX_BYTES = 2 << 20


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
    batch, done = BatchSize(), 0
    while chunk := list(items[done : done + batch.size]):
        done += len(chunk)
        yield batch.timed(step, chunk)


def in_pages(fetch: Callable[[int, int], list[T]], key: Callable[[T], int]) -> Iterator[list[T]]:
    """Pages of a table. `fetch(after, limit)` returns the rows whose key follows `after`, in order."""
    batch, after = BatchSize(), -(2**63)
    while page := batch.timed(lambda start: fetch(start, batch.size), after):
        after = key(page[-1])
        yield page


def by_weight(items: Iterable[T], weigh: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Batches of up to `most` items and about 2 MiB."""
    batch: list[T] = []
    weight = 0
    for item in items:
        batch.append(item)
        weight += weigh(item)
        if len(batch) == most or weight >= _MAX_BYTES:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch
