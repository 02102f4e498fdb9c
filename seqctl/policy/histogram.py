"""Histograms of durations that can be added together, as percentiles cannot.

Each bin is a tenth wider than the one before it, so a percentile is within 5% of the true one.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

_GROWTH = 1.1
# The upper bound of each bin, from 0.1 ms to more than a week. Stored histograms depend on these, so they never change.
BOUNDS_S = tuple(0.0001 * _GROWTH**index for index in range(240))

Histogram = dict[int, int]  # a count for each bin that has any, by its index in BOUNDS_S


def of(durations_s: Iterable[float]) -> Histogram:
    """Sorting first takes one search for each bin, and not one for each duration."""
    ordered, histogram, start = sorted(durations_s), {}, 0
    while start < len(ordered):
        index = bisect_left(BOUNDS_S, ordered[start])
        end = bisect_right(ordered, BOUNDS_S[index], start) if index < len(BOUNDS_S) else len(ordered)
        histogram[index], start = end - start, end
    return histogram


def add(total: Histogram, other: Histogram) -> None:
    for index, count in other.items():
        total[index] = total.get(index, 0) + count


def percentile_ms(histogram: Histogram, share: float) -> float | None:
    """The duration that this share of the samples did not exceed. None if there are no samples."""
    left = share * sum(histogram.values())
    for index in sorted(histogram):
        left -= histogram[index]
        if left <= 0:
            return round(1000 * BOUNDS_S[0] * math.pow(_GROWTH, index - 0.5), 2)
    return None
