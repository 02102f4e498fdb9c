"""Prometheus alerting rules for the metrics of `metrics.py`."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from seqctl.monitor.finding import Severity

_HEADER = """\
# Alerting rules for seqctl's metrics. List this file under rule_files in prometheus.yml.
# Several processes may report on one store, so each rule merges the targets of a scrape job.
# Give each store a scrape job of its own."""


class Rule(NamedTuple):
    alert: str
    expr: str
    lasting: str
    severity: Severity
    summary: str

    def as_json(self) -> dict[str, Any]:
        return {
            "alert": self.alert,
            "expr": self.expr,
            "for": self.lasting,
            "labels": {"severity": self.severity},
            "annotations": {"summary": self.summary},
        }


def _by_queue(expression: str, merge: str = "max") -> str:
    return f"{merge} by (job, queue, kind) ({expression})"


_READY = _by_queue("seqctl_queue_ready")
_UNLESS_PAUSED = f"unless {_by_queue('seqctl_queue_paused')} == 1"
_LATELY_UP = "last_over_time(seqctl_store_up[6h])"

RULES = (
    Rule(
        "SeqctlCritical",  # whatever makes `seqctl health` exit 1
        'max by (job, code) (seqctl_findings{severity="critical"}) > 0',
        "1m",
        "critical",
        "Work is not getting done ({{ $labels.code }}). Run: seqctl status",
    ),
    Rule(
        "SeqctlStoreDown",
        "max by (job) (seqctl_store_up) == 0",
        "1m",
        "critical",
        "seqctl cannot reach its store.",
    ),
    Rule(
        "SeqctlSilent",  # when only workers serve the metrics and all of them die, no other rule can fire
        f"(count by (job) ({_LATELY_UP}) unless count by (job) (seqctl_store_up)) or absent({_LATELY_UP})",
        "3m",
        "critical",
        "No seqctl process is reporting. Check the workers, and the scrape's bearer token.",
    ),
    Rule("SeqctlNoWorker", "max by (job) (seqctl_workers) == 0", "5m", "warning", "No worker is running."),
    Rule(
        "SeqctlQueueOld",
        f"{_by_queue('seqctl_queue_oldest_age_seconds')} > 300 {_UNLESS_PAUSED}",
        "5m",
        "warning",
        "The oldest in {{ $labels.queue }} has waited {{ $value | humanizeDuration }}.",
    ),
    Rule(
        "SeqctlQueueGrowing",  # a single bulk load looks like growth for only five minutes
        f"{_READY} > 100 and {_READY} > {_by_queue('seqctl_queue_ready offset 5m')} {_UNLESS_PAUSED}",
        "15m",
        "warning",
        "{{ $labels.queue }} keeps growing. Its workers are behind.",
    ),
    Rule(
        "SeqctlManyFailures",
        f"{_by_queue('seqctl_queue_failure_ratio')} > 0.2 and {_by_queue('seqctl_queue_retrying')} >= 5",
        "10m",
        "warning",
        "{{ $value | humanizePercentage }} of the attempts in {{ $labels.queue }} fail.",
    ),
    Rule(
        "SeqctlWorkGaveUp",
        f"{_by_queue('seqctl_queue_dead or seqctl_queue_failed')} > "
        + _by_queue(
            "min_over_time(seqctl_queue_dead[15m]) or min_over_time(seqctl_queue_failed[15m])", "min"
        ),
        "0s",
        "warning",
        "Work in {{ $labels.queue }} has given up. Run: seqctl status",
    ),
    Rule(
        "SeqctlScheduleOverdue",
        "max by (job, app, name) (seqctl_schedule_overdue_seconds) > 60",
        "1m",
        "warning",
        "The schedule {{ $labels.name }} is overdue.",
    ),
)


def as_json() -> dict[str, Any]:
    return {"groups": [{"name": "seqctl", "rules": [rule.as_json() for rule in RULES]}]}


def as_yaml() -> Iterator[str]:
    """Values are written as JSON, which is also YAML."""
    yield from (*_HEADER.splitlines(), "groups:", "  - name: seqctl", "    rules:")
    for rule in RULES:
        yield f"      - alert: {rule.alert}"
        fields = rule.as_json().items()
        yield from (f"        {key}: {json.dumps(value)}" for key, value in fields if key != "alert")
