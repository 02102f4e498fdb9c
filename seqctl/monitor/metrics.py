"""Prometheus metrics. What cannot be known has no sample."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from seqctl.monitor.finding import Finding
from seqctl.monitor.overview import Overview
from seqctl.worker.registry import DURATION_BUCKETS_S, Report

_QUEUE_GAUGES = {
    "depth": ("Items that are ready, delayed or active.", lambda row: row.depth),
    "ready": ("Items that are due and not running.", lambda row: row.ready),
    "retrying": ("Items that wait for another attempt after a failure.", lambda row: row.retrying),
    "failure_ratio": (
        "The share of the last five minutes' attempts that failed.",
        lambda row: row.failure_share,
    ),
    "oldest_age_seconds": (
        "How long the first ready item has waited.",
        lambda row: (row.oldest_ms or 0) / 1000,
    ),
    "paused": ("1 while the queue is paused.", lambda row: row.pause is not None),
    "dead": ("Dead letters.", lambda row: row.gave_up if row.kind == "messages" else None),
    "failed": ("Failed jobs.", lambda row: row.gave_up if row.kind == "jobs" else None),
}


class _Snapshot(Collector):
    def __init__(
        self, overview: Overview | None, findings: Sequence[Finding], reports: Mapping[str, Report]
    ) -> None:
        self._overview = overview
        self._findings = findings
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("seqctl_store_up", "1 if the store answered.", self._overview is not None)
        if self._overview:
            yield from _of_store(self._overview)
            yield _of_findings(self._findings)
        # Each worker counts from zero, so each has series of its own.
        labels = ["worker", "kind", "queue", "type"]
        outcomes = CounterMetricFamily(
            "seqctl_outcomes", "Attempts, by how they ended.", labels=[*labels, "outcome"]
        )
        durations = HistogramMetricFamily("seqctl_duration_seconds", "Time in handlers.", labels=labels)
        bounds = [*map(str, DURATION_BUCKETS_S), "+Inf"]
        for worker, report in self._reports.items():
            for tally in report.tallies:
                values = [worker, tally.kind, tally.queue, tally.name]
                for outcome, count in dict(tally.outcomes).items():
                    outcomes.add_metric([*values, outcome], count)
                durations.add_metric(
                    values, list(zip(bounds, accumulate(tally.durations), strict=False)), tally.total_s
                )
        yield from (outcomes, durations)


def _of_store(overview: Overview) -> Iterator[Metric]:
    for name, (meaning, measure) in _QUEUE_GAUGES.items():
        gauge = GaugeMetricFamily(f"seqctl_queue_{name}", meaning, labels=["queue", "kind"])
        for row in overview.queues:
            if (value := measure(row)) is not None:  # type: ignore[no-untyped-call]
                gauge.add_metric(row.key, value)
        yield gauge
    if overview.knows_workers:
        yield GaugeMetricFamily("seqctl_workers", "Workers that are taking work.", len(overview.working))
    overdue = GaugeMetricFamily(
        "seqctl_schedule_overdue_seconds", "Time since a tick fell due.", labels=["app", "name"]
    )
    for schedule in overview.schedules:
        overdue.add_metric([schedule.app, schedule.name], schedule.overdue_ms / 1000)
    yield overdue


def _of_findings(findings: Sequence[Finding]) -> Metric:
    gauge = GaugeMetricFamily(
        "seqctl_findings", "What `seqctl status` finds wrong.", labels=["severity", "code"]
    )
    for labels, count in Counter((finding.severity, finding.code) for finding in findings).items():
        gauge.add_metric(labels, count)
    return gauge


def render(overview: Overview | None, findings: Sequence[Finding], reports: Mapping[str, Report]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(overview, findings, reports))
    return generate_latest(registry)
