"""Rates, from successive looks at the queues."""

from collections import deque
from typing import Any, NamedTuple

from seqctl.monitor.overview import Overview

_KEPT = 60
_RATE_OVER = 6  # looks: workers report once a second, so a shorter span would flicker
_LEAVING = ("completed", "stale", "failed")


class _Sample(NamedTuple):
    at: float
    depth: int
    left: int  # how many have left the queue since we began to watch


class Trend(NamedTuple):
    depths: list[int]
    in_per_s: float | None = None
    out_per_s: float | None = None
    drains_in_ms: int | None = None
    growing: bool = False

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "depths"}


class Trends(dict[tuple[str, str], Trend]):
    """By (queue, kind). Throughput is the larger of what workers report as finished and the fall in depth."""

    def __init__(self) -> None:
        self._samples: dict[tuple[str, str], deque[_Sample]] = {}
        self._finished: dict[tuple[str, str, str], int] = {}

    def add(self, overview: Overview, at: float) -> None:
        finished: dict[tuple[str, str, str], int] = {}
        for worker in overview.workers or ():
            for tally in worker.report.tallies:
                key = (tally.queue, tally.kind, worker.id)
                finished[key] = finished.get(key, 0) + sum(tally.outcomes.get(kind, 0) for kind in _LEAVING)
        for row in overview.queues:
            samples = self._samples.setdefault(row.key, deque(maxlen=_KEPT))
            new = sum(
                count - self._finished.get(key, 0) for key, count in finished.items() if key[:2] == row.key
            )
            samples.append(_Sample(at, row.depth, samples[-1].left + new if samples else 0))
            self[row.key] = _trend(list(samples))
        self._finished = finished


def _trend(samples: list[_Sample]) -> Trend:
    depths = [sample.depth for sample in samples]
    if len(samples) < 2:
        return Trend(depths)
    first, last = samples[-_RATE_OVER:][0], samples[-1]
    seconds = last.at - first.at
    change = (last.depth - first.depth) / seconds
    out = max((last.left - first.left) / seconds, -change)
    drains_in_ms = int(last.depth / -change * 1000) if change < 0 and last.depth else None
    recent = depths[-_RATE_OVER:]
    growing = len(recent) == _RATE_OVER and change > 0 and recent == sorted(recent)
    return Trend(depths, round(out + change, 1), round(out, 1), drains_in_ms, growing)
