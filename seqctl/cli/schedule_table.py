"""Schedules as a table, for `schedules list` and `status`."""

from collections.abc import Iterator, Sequence

from seqctl.cli import output
from seqctl.cli.output import BAD, DIM, WARN, Line, Span
from seqctl.cli.views import relative
from seqctl.policy.text import headline, plural
from seqctl.policy.units import format_age
from seqctl.schedules.record import ScheduleRecord
from seqctl.settings import UNNAMED

_LATE_MS = 2000
_WORKERS_NAMED = 3


def _next_run(record: ScheduleRecord) -> Span:
    if record.running:
        return "running"
    if record.retired:
        return ("retired", DIM)
    if record.overdue_ms > _LATE_MS:
        return (f"{format_age(record.overdue_ms)} overdue", BAD)
    return relative(max(record.next_run_at, record.now + 1), record.now)


def schedule_table(records: Sequence[ScheduleRecord]) -> Iterator[Line]:
    """It has a column for the app once any has a name."""
    named = any(record.app != UNNAMED for record in records)

    def cells(record: ScheduleRecord) -> list[Span]:
        last: Span = relative(record.last_run_at, record.now) if record.last_run_at else ("never", DIM)
        outcome = ": ".join(filter(None, (record.last_outcome, headline(record.last_detail))))
        style = DIM if record.retired else {"failed": BAD, "skipped": WARN}.get(record.last_outcome or "", "")
        return [record.name, *[record.app] * named, record.timing, last, _next_run(record), (outcome, style)]

    headers = ["SCHEDULE", *["APP"] * named, "WHEN", "LAST RUN", "NEXT RUN", "OUTCOME"]
    return output.table(headers, map(cells, records), cut=["WHEN", "OUTCOME"])


def disagreements(records: Sequence[ScheduleRecord]) -> Iterator[Line]:
    """Who declares what, for each schedule whose live workers differ."""
    for record in records:
        if len(groups := record.by_declaration()) < 2:
            continue
        yield ""
        yield (f"Workers disagree on {record.label}:", WARN)
        alike = len({(each.app, each.timing, each.action) for each in groups}) < len(groups)
        for declaration, declarers in groups.items():
            state = "in force" if declaration.json == record.in_force else "standing by"
            workers = ", ".join(declarer.worker for declarer in declarers[:_WORKERS_NAMED])
            more = ", ..." * (len(declarers) > _WORKERS_NAMED)
            what = f"{declaration.timing}, {declaration.action}" + ", with no app name" * (
                declaration.app != record.app
            )
            yield f"  {state}: {what}"
            yield (f"    {plural(len(declarers), 'worker')}: {workers}{more}", DIM)
        if alike:
            yield ("  Those that read alike differ in a payload, queue or query.", DIM)
