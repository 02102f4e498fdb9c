"""Rates, from successive looks at the queues."""

from collections import Counter, deque
from typing import Any, NamedTuple

from seqctl.jobs.declarations import record_for
from seqctl.jobs.row import PENDING
from seqctl.monitor.overview import Overview, QueueRow

_KEPT = 60
_RATE_OVER = 6  # looks: workers report once a second, so a shorter span would flicker
_LEAVING = ("completed", "stale", "failed")


class _Sample(NamedTuple):
    at: float
    depth: int
    left: int  # how many have left the queue since we began to watch


class Trend(NamedTuple):
    depths: list[int]
    in_per_s: float | None = None  # None after one look, or where workers that we cannot see may take work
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
        """Also marks the overview's queues that are growing."""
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
            trend = _trend(list(samples), _least_drain_ms(overview, row))
            row.growing = trend.growing
            self[row.key] = trend._replace(in_per_s=None, out_per_s=None) if row.unseen_workers else trend
        self._finished = finished


def _least_drain_ms(overview: Overview, row: QueueRow) -> int:
    """How long the queue's rate limits make it take, however quickly its other types are draining."""
    waiting = Counter[str]()
    for count in overview.job_counts:
        if (count.queue, "jobs") == row.key and count.stored_state in PENDING:
            waiting[count.type] += count.total
    records = [each.record for each in overview.types if each.record.type in waiting]
    governing = filter(None, (record_for(records, row.queue, type) for type in waiting))
    return max((int(waiting[r.type] // r.rate.max * r.rate.per_ms) for r in governing if r.rate), default=0)


def _trend(samples: list[_Sample], least_drain_ms: int) -> Trend:
    depths = [sample.depth for sample in samples]
    if len(samples) < 2:
        return Trend(depths)
    first, last = samples[-_RATE_OVER:][0], samples[-1]
    seconds = last.at - first.at
    change = (last.depth - first.depth) / seconds
    out = max((last.left - first.left) / seconds, -change)
    drains_in_ms = max(int(last.depth / -change * 1000), least_drain_ms) if change < 0 < last.depth else None
    recent = depths[-_RATE_OVER:]
    growing = len(recent) == _RATE_OVER and change > 0 and recent == sorted(recent)
    return Trend(depths, round(out + change, 1), round(out, 1), drains_in_ms, growing)
