"""Schedules that are overdue or failing."""

from collections.abc import Iterator
from shlex import quote

from seqctl.monitor.finding import Finding
from seqctl.monitor.overview import Overview
from seqctl.policy.text import headline
from seqctl.policy.units import format_age
from seqctl.stores import Stores

OVERDUE_AFTER_MS = 10_000


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    for schedule in overview.schedules:
        run = f"seqctl schedules run {quote(schedule.name)}"
        if schedule.overdue_ms > OVERDUE_AFTER_MS:
            declared = any(
                worker.handles("schedules", "schedules", schedule.name) for worker in overview.working
            )
            text = f"The schedule {schedule.name} is {format_age(schedule.overdue_ms)} overdue"
            yield Finding("overdue", f"{text}." if declared else f"{text}, and no live worker has it.", run)
        elif schedule.last_outcome == "failed":
            error = headline(schedule.last_detail)
            yield Finding("schedule_failed", f"The schedule {schedule.name} failed: {error}", run)
