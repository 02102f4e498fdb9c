"""Trouble in open-sequence's own scheduler and records."""

from collections.abc import Iterator

from seqctl.monitor.finding import Finding
from seqctl.monitor.overview import Overview
from seqctl.policy.units import format_age
from seqctl.stores import Stores

SCHEDULER_SILENT_MS = 300_000


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    last_run_at = max(filter(None, (overview.job_locks or {}).values()), default=overview.now)
    if (age_ms := (overview.now - last_run_at) // 1000) > SCHEDULER_SILENT_MS:
        yield Finding(
            "scheduler", f"open-sequence's scheduler last ran {format_age(age_ms)} ago.", "seqctl health"
        )
