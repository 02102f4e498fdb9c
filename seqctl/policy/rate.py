"""A rolling rate limit, kept as a short log of recent starts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Starts = list[tuple[int, int]]  # (time in microseconds, how many started then), oldest first

MAX_ENTRIES = 100


class RateLimit(NamedTuple):
    """A `seqctl.Rate` that has been checked."""

    max: int
    per_ms: float


def strictest(rates: Sequence[RateLimit]) -> RateLimit | None:
    """One rate that keeps within all of these: the smallest burst, as often as each of them allows it."""
    if not rates:
        return None
    most = min(rate.max for rate in rates)
    return RateLimit(most, math.ceil(max(rate.per_ms / (rate.max // most) for rate in rates)))


def recent(starts: Starts, rate: RateLimit, now: int) -> Starts:
    """The starts that still count."""
    horizon = now - rate.per_ms * 1000
    return [entry for entry in starts if entry[0] > horizon]


def room(starts: Starts, rate: RateLimit, now: int) -> int:
    return max(0, rate.max - sum(count for _, count in recent(starts, rate, now)))


def reopens_at(starts: Starts, rate: RateLimit, now: int) -> int:
    """When the next start is allowed."""
    counted = 0
    for at, count in reversed(recent(starts, rate, now)):
        counted += count
        if counted >= rate.max:
            return at + int(rate.per_ms * 1000)
    return now


def record(starts: Starts, rate: RateLimit, now: int, count: int) -> Starts:
    """The log after `count` more starts.

    A long log merges its closest neighbours under the later time, which errs on the side of waiting.
    """
    log = [*recent(starts, rate, now), (now, count)]
    if len(log) > MAX_ENTRIES:
        width = rate.per_ms * 1000 / (MAX_ENTRIES // 2)
        merged: dict[float, tuple[int, int]] = {}
        for at, started in log:
            merged[at // width] = (at, merged.get(at // width, (0, 0))[1] + started)
        log = list(merged.values())
    return log
