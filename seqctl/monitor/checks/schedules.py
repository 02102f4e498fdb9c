"""Schedules that are overdue or failing, or that live workers have long disagreed on."""

from collections.abc import Iterator, Sequence
from shlex import quote

from seqctl.monitor.finding import Finding, listed
from seqctl.monitor.overview import Overview
from seqctl.policy.text import headline
from seqctl.policy.units import format_age
from seqctl.schedules.record import ScheduleRecord
from seqctl.stores import Stores

OVERDUE_AFTER_MS = 10_000
CRITICAL_AFTER_MS = 60_000  # longer than a restart of all the workers takes
CRITICAL_FAILURES = 3  # ticks in a row
DISAGREEMENT_LASTS_MS = 900_000  # longer than a rolling deploy takes

_LIST = "seqctl schedules list"


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    active = [record for record in overview.schedules if not record.retired]
    overdue = [record for record in active if record.overdue_ms > OVERDUE_AFTER_MS]
    overdue.sort(key=lambda record: -record.overdue_ms)
    if unserved := [record for record in overdue if not record.declarers]:
        advice = (
            "no live worker declares {}. Start one, or if the app is gone for good, use `schedules remove`"
        )
        finding = _overdue(unserved, advice.format("it" if len(unserved) == 1 else "them"), "seqctl worker")
        yield finding._replace(severity="warning") if overview.expects_ticks else finding
    if served := [record for record in overdue if record.declarers]:
        yield _overdue(served, "live workers take no tick", "seqctl queues workers")
    if failed := [record for record in active if record.last_outcome == "failed" and record not in overdue]:
        yield _failed(failed)
    yield from _disagreements(active, overview.now)


def _subject(records: Sequence[ScheduleRecord]) -> str:
    return f"The schedule{'s' * (len(records) > 1)} {listed([record.label for record in records])}"


def _overdue(records: Sequence[ScheduleRecord], why: str, command: str) -> Finding:
    worst = records[0]
    age = f"{'is' if len(records) == 1 else 'are up to'} {format_age(worst.overdue_ms)} overdue"
    return Finding(
        "overdue",
        f"{_subject(records)} {age}, and {why}.",
        command,
        "critical" if worst.overdue_ms > CRITICAL_AFTER_MS else "warning",
        since=worst.now - worst.overdue_ms * 1000,
    )


def _failed(records: Sequence[ScheduleRecord]) -> Finding:
    worst = max(records, key=lambda record: record.failures)
    times = f" {worst.failures:,} times in a row" * (worst.failures > 1)
    which = f". {worst.label} failed" * (len(records) > 1)
    return Finding(
        "schedule_failed",
        f"{_subject(records)} failed{which}{times}: {headline(worst.last_detail)}",
        f"seqctl schedules run {quote(worst.name)}",
        "critical" if worst.failures >= CRITICAL_FAILURES else "warning",
        since=worst.failing_since or worst.last_run_at,
    )


def _disagreements(records: Sequence[ScheduleRecord], now: int) -> Iterator[Finding]:
    lasting: dict[ScheduleRecord, int] = {}
    for record in records:
        # Each declaration is as old as its oldest worker, and the disagreement began with the second.
        starts = sorted(min(each.since for each in group) for group in record.by_declaration().values())
        if len(starts) > 1 and now - starts[1] > DISAGREEMENT_LASTS_MS * 1000:
            lasting[record] = starts[1]
    if lasting:
        text = (
            f"{_subject([*lasting])} {'is' if len(lasting) == 1 else 'are'} declared in more than one way, and only "
            "the newest ticks. Stop the old workers, or if these are two apps, give each a name in seqctl.toml."
        )
        yield Finding("schedule_disagreement", text, _LIST, since=min(lasting.values()))
