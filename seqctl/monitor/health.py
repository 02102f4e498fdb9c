"""The health document, in open-sequence's shape, and the thresholds that `seqctl health` applies to it."""

from typing import Any, NamedTuple

from seqctl.monitor.findings import BEHIND_AFTER_MS
from seqctl.monitor.overview import Overview, QueueRow
from seqctl.policy.text import plural
from seqctl.policy.units import format_duration, format_time

KEY_PATH = "/v1/engine/health"
TOKEN_PATH = "/v1/admin/engine/health"


class Thresholds(NamedTuple):
    max_age_ms: float | None
    max_depth: int | None
    max_dead: int | None
    min_workers: int | None


def document(overview: Overview) -> dict[str, Any]:
    """`queues` and `jobs` are open-sequence's, where "jobs" are schedules. The other keys are ours."""

    def queues(kind: str) -> list[dict[str, Any]]:
        rows = (row for row in overview.queues if row.kind == kind and row.depth)
        return [{"queue": row.queue, "depth": row.depth, "oldestMs": row.oldest_ms} for row in rows]

    runs = dict(overview.job_locks or {})
    for schedule in overview.schedules:  # both programs may have one of this name: the later run counts
        runs[schedule.name] = max(schedule.last_run_at or 0, runs.get(schedule.name) or 0)
    unpaused = [row for row in overview.queues if not row.pause]
    return {
        "queues": queues("messages"),
        "jobs": {name: format_time(at) if at else None for name, at in sorted(runs.items())},
        "job_queues": queues("jobs"),
        "dead": sum(row.gave_up for row in overview.queues if row.kind == "messages"),
        "failed": sum(row.gave_up for row in overview.queues if row.kind == "jobs"),
        "paused_queues": {row.queue: row.pause.reason for row in overview.queues if row.pause},
        "unserved": [row.queue for row in unpaused if _unserved_ms(overview, row) > BEHIND_AFTER_MS],
        "unknown_workers": [row.queue for row in unpaused if row.ready and overview.is_served(row) is None],
        "unseen": overview.unseen,
        "workers": len(overview.working) if overview.knows_workers else None,
    }


def _unserved_ms(overview: Overview, row: QueueRow) -> int:
    """For how long work that no live worker takes has waited."""
    if overview.is_served(row) is False:
        return row.oldest_ms or 0
    return max((count.oldest_us // 1000 for count in overview.orphans(row)), default=0)


def problems(health: dict[str, Any], thresholds: Thresholds) -> list[str]:
    """A threshold that cannot be checked counts as crossed."""
    found = []
    if thresholds.min_workers is None or thresholds[:3] != (None, None, None):
        found += [f"The queues cannot be checked in full. {why}" for why in health.get("unseen", ())]
    queues = [*health["queues"], *health.get("job_queues", ())]
    for row in queues:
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
    elif thresholds.min_workers is None:
        found += [
            f"Work has waited over a minute in {q}, and no live worker takes it."
            for q in health.get("unserved", ())
        ]
        found += [
            f"Work has waited over a minute in {row['queue']}: its workers are down or behind. --max-age allows more."
            for row in health["queues"]
            if thresholds.max_age_ms is None
            and (row["oldestMs"] or 0) > BEHIND_AFTER_MS
            and row["queue"] in health.get("unknown_workers", [row["queue"]])
        ]
    return found
