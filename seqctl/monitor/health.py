"""The health document, in open-sequence's shape, and the verdict that `seqctl health` draws from it."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from seqctl.monitor.checks.open_sequence import scheduler_findings
from seqctl.monitor.checks.waiting import BEHIND_AFTER_MS, is_abandoned, unserved
from seqctl.monitor.finding import Finding, listed
from seqctl.monitor.overview import Overview
from seqctl.policy.text import plural
from seqctl.policy.units import format_duration, format_time, parse_time

KEY_PATH = "/v1/engine/health"
TOKEN_PATH = "/v1/admin/engine/health"


class Thresholds(NamedTuple):
    max_age_ms: float | None
    max_depth: int | None
    max_dead: int | None
    min_workers: int | None

    def replaced(self) -> set[str]:
        """The codes of the findings whose question these thresholds answer in another way."""
        codes = {"down_or_behind"} if self.max_age_ms is not None else set()
        if self.min_workers == 0:  # workers are started on demand
            codes |= {"no_worker", "no_handler", "down_or_behind", "overdue"}
        if self.min_workers is not None and self[:3] == (None, None, None):  # only workers are asked about
            codes.add("unseen")
        return codes


def document(overview: Overview, findings: Sequence[Finding]) -> dict[str, Any]:
    """The first five keys are open-sequence's, where "jobs" are schedules. The others are ours."""

    def queues(kind: str) -> list[dict[str, Any]]:
        rows = (row for row in overview.queues if row.kind == kind and row.depth)
        return [{"queue": row.queue, "depth": row.depth, "oldestMs": row.oldest_ms} for row in rows]

    runs = {schedule.name: schedule.last_run_at for schedule in overview.schedules if not schedule.retired}
    runs |= overview.job_locks or {}  # our sweep of the same name must not hide that its own has stopped
    unpaused = [row for row in overview.queues if not row.pause]
    abandoned = (item.row.queue for item in unserved(overview) if is_abandoned(overview, item))
    return {
        "queues": queues("messages"),
        "jobs": {name: format_time(at) if at else None for name, at in sorted(runs.items())},
        **overview.switches._asdict(),
        "findings": [finding.as_json() for finding in findings],
        "job_queues": queues("jobs"),
        "dead": overview.gave_up("messages"),
        "failed": overview.gave_up("jobs"),
        "paused_queues": {row.queue: row.pause.reason for row in overview.queues if row.pause},
        "unserved": sorted(set(abandoned)),
        "unknown_workers": [row.queue for row in unpaused if row.ready and overview.is_served(row) is None],
        "unseen": overview.unseen,
        "workers": len(overview.working) if overview.knows_workers else None,
    }


def findings_of(health: dict[str, Any]) -> list[Finding]:
    """Those of a health document. open-sequence sends none, so there they are drawn from what it does send."""
    if "findings" not in health:
        return list(_inferred(health))
    return [Finding(f["code"], f["text"], f["command"], f["severity"]) for f in health["findings"]]


def _inferred(health: dict[str, Any]) -> Iterator[Finding]:
    flags = health.get("flags") or {}
    if health.get("paused") or flags.get("global") is False:
        yield Finding("paused", "open-sequence is paused, so it plans and sends nothing.", None, "critical")
    if "workers" not in health:  # seqctl 0.1.0 sends that key, and its own schedules as jobs
        runs = {job: at and parse_time(at) for job, at in health["jobs"].items()}
        yield from scheduler_findings(runs, time.time_ns() // 1000)
    late = [row["queue"] for row in health["queues"] if (row["oldestMs"] or 0) > BEHIND_AFTER_MS]
    if late := [queue for queue in late if queue in health.get("unknown_workers", late)]:
        text = f"Work has waited over a minute in {listed(late)}. Its workers are down or behind."
        yield Finding("down_or_behind", text, None, "critical")
    if nobody := health.get("unserved"):
        yield Finding("no_worker", f"No live worker takes the work in {listed(nobody)}.", None, "critical")
    yield from (Finding("unseen", text, None, "critical") for text in health.get("unseen", ()))
    off = [key.removeprefix("channel:") for key, on in flags.items() if key != "global" and not on]
    if off := [*(health.get("disabled_channels") or ()), *off]:
        yield Finding("disabled_channels", f"open-sequence has switched off {listed(off)}.")


def critical(health: dict[str, Any], thresholds: Thresholds) -> list[Finding]:
    return [f for f in findings_of(health) if f.critical and f.code not in thresholds.replaced()]


def crossed(health: dict[str, Any], thresholds: Thresholds) -> list[str]:
    """A threshold that cannot be checked counts as crossed."""
    found = []
    for row in (*health["queues"], *health.get("job_queues", ())):
        if thresholds.max_depth is not None and row["depth"] > thresholds.max_depth:
            found.append(f"{row['queue']} has a depth of {row['depth']:,}, over {thresholds.max_depth:,}.")
        if thresholds.max_age_ms is not None and (row["oldestMs"] or 0) > thresholds.max_age_ms:
            ages = f"{format_duration(row['oldestMs'])}, over {format_duration(thresholds.max_age_ms)}"
            found.append(f"The oldest in {row['queue']} has waited {ages}.")
    if thresholds.max_dead is not None:
        if "dead" not in health:
            found.append("--max-dead cannot be checked: this server does not report dead letters.")
        elif health["dead"] + health["failed"] > thresholds.max_dead:
            counts = f"{plural(health['dead'], 'dead letter')} and {plural(health['failed'], 'failed job')}"
            found.append(f"{counts}, over {thresholds.max_dead:,}.")
    workers = health.get("workers")
    if thresholds.min_workers and workers is None:
        found.append("--min-workers cannot be met: no seqctl worker is on record here.")
    elif thresholds.min_workers and workers < thresholds.min_workers:  # type: ignore[operator]
        found.append(f"{plural(health['workers'], 'live worker')}, under {thresholds.min_workers:,}.")
    return found


def problems(health: dict[str, Any], thresholds: Thresholds) -> list[str]:
    """Why it is unhealthy; empty if it is not."""
    return [finding.text for finding in critical(health, thresholds)] + crossed(health, thresholds)
