"""seqctl status"""

import shutil
from collections.abc import Iterator, Sequence
from typing import Any

from seqctl.cli import flags, output, views
from seqctl.cli.advice import on_store
from seqctl.cli.output import BAD, DIM, WARN, Line
from seqctl.cli.schedule_table import schedule_table
from seqctl.cli.watch import Watch, watch
from seqctl.monitor.causes import Causes
from seqctl.monitor.finding import Finding
from seqctl.monitor.findings import Diagnosis, Examiner
from seqctl.monitor.overview import Overview, read_overview
from seqctl.monitor.trends import Trends
from seqctl.policy.text import plural

commands = flags.new_app()

_MOST_ROWS = 8


@flags.command(commands)
def status(live: Watch = False) -> None:
    """Say what is wrong, worst first, then show queues, causes, workers and schedules.

    A critical finding means that work is not getting done; `seqctl health` then exits 1. ERRORS is the share of
    the last five minutes' attempts that failed. A `?` stands for what cannot be known from here.

    Example:
      seqctl status --watch
    """
    stores = flags.connect().stores
    examiner = Examiner(stores)

    def as_lines(overview: Overview, trends: Trends | None) -> Iterator[Line]:
        return _screen(overview, examiner.examine(overview), trends)

    def as_json(overview: Overview, trends: Trends | None) -> dict[str, Any]:
        diagnosis = examiner.examine(overview)
        workers = [worker.as_json() for worker in overview.workers or ()]
        return {
            "store": stores.label,
            "findings": [
                finding.as_json() | {"command": finding.command and on_store(finding.command)}
                for finding in diagnosis.findings
            ],
            "queues": [
                row.as_json() | (trends[row.key].as_json() if trends else {}) for row in overview.queues
            ],
            "workers": workers if workers or overview.knows_workers else None,
            "causes": [cause.as_json() for cause in diagnosis.causes.top],
            "causes_sampled": bool(diagnosis.causes.sampled),
            "schedules": [schedule.as_json() for schedule in overview.schedules],
        }

    if live:
        watch(lambda: read_overview(stores), as_lines, as_json, stores.label)
    elif flags.given.json:
        output.show_json(as_json(read_overview(stores), None))
    else:
        overview = read_overview(stores)
        diagnosis = examiner.examine(overview)
        output.show(screen := list(_screen(overview, diagnosis, None)))
        # The shell's prompt takes a line too.
        if diagnosis.findings and output.width() and len(screen) >= shutil.get_terminal_size().lines:
            is_critical = any(finding.critical for finding in diagnosis.findings)
            output.show(["", (f"{_tally(diagnosis.findings)}: see the top.", BAD if is_critical else WARN)])


def _more(count: int, command: str) -> list[Line]:
    return [(f"and {count - _MOST_ROWS:,} more: {on_store(command)}", DIM)] * (count > _MOST_ROWS)


def _screen(overview: Overview, diagnosis: Diagnosis, trends: Trends | None) -> Iterator[Line]:
    yield from _findings(diagnosis.findings)
    parts = _queues(overview, trends), _causes(diagnosis.causes, overview.now), _workers(overview)
    for part in map(list, (*parts, _schedules(overview))):
        yield from ["", *part] if part else ()


def _tally(findings: Sequence[Finding]) -> str:
    return f"{plural(len(findings), 'finding')}, {sum(f.critical for f in findings) or 'none'} critical"


def _findings(findings: Sequence[Finding]) -> Iterator[Line]:
    if not findings:
        yield ("No problem found.", output.GOOD)
    elif len(findings) > 1:  # a small screen may not have room for them all
        yield (f"{_tally(findings)}:", output.TITLE)
    yield from views.findings(findings)


def _queues(overview: Overview, trends: Trends | None) -> Iterator[Line]:
    busy = [row for row in overview.queues if row.depth or row.gave_up or row.pause or row.attempts]
    worst = sorted(busy, key=lambda row: (-row.seen_retrying, -row.depth - row.gave_up))[:_MOST_ROWS]
    yield from views.queues(sorted(worst, key=lambda row: row.key), trends) if worst else ()
    yield from _more(len(busy), "seqctl queues stats")
    if empty := sorted({row.queue for row in overview.queues} - {row.queue for row in busy}):
        names = ", ".join(empty) if len(empty) <= _MOST_ROWS else plural(len(empty), "queue")
        yield from ((line, DIM) for line in output.wrapped(f"Empty: {names}"))


def _causes(causes: Causes, now: int) -> Iterator[Line]:
    rows: list[list[output.Span]] = [
        [
            (cause.group.cause, output.COMMAND),
            cause.state,
            f"{cause.group.count:,}{'+' * cause.sampled}",
            views.relative(min(cause.group.last_at, now), now),
            cause.last_error,
        ]
        for cause in causes.top[:_MOST_ROWS]
    ]
    headers = ["CAUSE", "STATE", "COUNT", "LAST", "LAST ERROR"]
    yield from output.table(headers, rows, right=["COUNT"], cut=["LAST ERROR"]) if rows else ()
    yield from ((f"Counted in a sample: {sample}.", DIM) for sample in causes.sampled)


def _workers(overview: Overview) -> Iterator[Line]:
    if workers := overview.workers:
        yield from views.workers(sorted(workers, key=lambda w: w.heartbeat_age_ms * w.lost)[:_MOST_ROWS])
        yield from _more(len(workers), "seqctl queues workers")
    elif overview.knows_workers:
        yield "No worker is running."
    else:
        yield "Workers: ? (none is on record here)"
    if workers and overview.job_locks is not None:
        yield ("open-sequence's own workers: ? (they keep no record)", DIM)


def _schedules(overview: Overview) -> Iterator[Line]:
    if schedules := overview.schedules:
        yield from schedule_table(sorted(schedules, key=lambda s: -s.overdue_ms)[:_MOST_ROWS])
        yield from _more(len(schedules), "seqctl schedules list")
