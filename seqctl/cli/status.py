"""seqctl status"""

from collections.abc import Iterator
from typing import Any

from seqctl.cli import flags, output, views
from seqctl.cli.advice import on_store
from seqctl.cli.output import DIM, Line
from seqctl.cli.watch import Watch, watch
from seqctl.monitor.findings import Diagnosis, Examiner
from seqctl.monitor.overview import Overview, read_overview
from seqctl.monitor.trends import Trends
from seqctl.policy.text import plural

commands = flags.new_app()

_MOST_ROWS = 8


@flags.command(commands)
def status(live: Watch = False) -> None:
    """Show queues, workers, causes and schedules, and say what is wrong.

    Example:
      seqctl status --watch
    """
    stores = flags.connect().stores
    examiner = Examiner(stores)

    def as_lines(overview: Overview, trends: Trends | None) -> Iterator[Line]:
        return _screen(overview, examiner.examine(overview, trends), trends)

    def as_json(overview: Overview, trends: Trends | None) -> dict[str, Any]:
        diagnosis = examiner.examine(overview, trends)
        return {
            "store": stores.label,
            "queues": [
                row.as_json() | (trends[row.key].as_json() if trends else {}) for row in overview.queues
            ],
            "workers": None
            if overview.workers is None
            else [worker.as_json() for worker in overview.workers],
            "causes": [group.as_json() | {"of": of} for of, group in diagnosis.causes],
            "causes_sampled": bool(diagnosis.sampled),
            "schedules": [schedule.as_json() for schedule in overview.schedules],
            "findings": [
                f._asdict() | {"command": f.command and on_store(f.command)} for f in diagnosis.findings
            ],
        }

    if live:
        watch(lambda: read_overview(stores), as_lines, as_json, stores.label)
    elif flags.given.json:
        output.show_json(as_json(read_overview(stores), None))
    else:
        output.show(as_lines(read_overview(stores), None))


def _more(count: int, command: str) -> list[Line]:
    return [(f"and {count - _MOST_ROWS:,} more: {on_store(command)}", DIM)] * (count > _MOST_ROWS)


def _screen(overview: Overview, diagnosis: Diagnosis, trends: Trends | None) -> Iterator[Line]:
    busy = [row for row in overview.queues if row.depth or row.gave_up or row.pause]
    shown = sorted(
        sorted(busy, key=lambda row: -row.depth - row.gave_up)[:_MOST_ROWS], key=lambda row: row.key
    )
    yield from views.queues(shown, trends) if shown else ()
    yield from _more(len(busy), "seqctl queues stats")
    if empty := [row.queue for row in overview.queues if all(row.queue != other.queue for other in busy)]:
        names = ", ".join(empty) if len(empty) <= _MOST_ROWS else plural(len(empty), "queue")
        yield from ((line, DIM) for line in output.wrapped(f"Empty: {names}"))
    yield ""
    if overview.workers:
        yield from views.workers(
            sorted(overview.workers, key=lambda w: w.heartbeat_age_ms * w.lost)[:_MOST_ROWS]
        )
        yield from _more(len(overview.workers), "seqctl queues workers")
    else:
        yield "No worker is running." if overview.knows_workers else "No worker is on record here."
    if diagnosis.causes:
        rows: list[list[output.Span]] = [
            [
                (g.cause, output.COMMAND),
                of,
                f"{g.count:,}",
                views.relative(g.last_at, overview.now),
                g.pattern,
            ]
            for of, g in diagnosis.causes
        ]
        yield from [
            "",
            *output.table(["CAUSE", "OF", "COUNT", "LAST", "ERROR"], rows, right=["COUNT"], cut=["ERROR"]),
        ]
        yield from ((f"Counted in a sample: {sample}.", DIM) for sample in diagnosis.sampled)
    if overview.schedules:
        yield from [
            "",
            *views.schedules(sorted(overview.schedules, key=lambda s: -s.overdue_ms)[:_MOST_ROWS]),
        ]
        yield from _more(len(overview.schedules), "seqctl schedules list")
    yield ""
    for finding in diagnosis.findings:
        yield from views.advice(finding.text, finding.command, output.BAD)
    if not diagnosis.findings:
        yield ("No problem found.", output.GOOD)
