"""seqctl history"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from seqctl.cli import flags, output
from seqctl.cli.charts import MARGIN
from seqctl.cli.history_view import HistoryView
from seqctl.cli.series import series_flags
from seqctl.errors import NotFoundError
from seqctl.monitor import names
from seqctl.monitor.history import History, Only, Period
from seqctl.policy.units import format_time, parse_moment
from seqctl.worker.history.counts import HOUR, REACH

commands = flags.new_app()

_NARROWEST = 40


@flags.command(commands)
@flags.sharing(only=series_flags)
def history(
    only: Only,
    since: Annotated[
        str, typer.Option(metavar="T", help="From this time, or this long ago. Default: 24h.")
    ] = "24h",
    until: Annotated[str | None, typer.Option(metavar="T", help="Up to this time, or this long ago.")] = None,
) -> None:
    """Chart rates, failures and durations over time, with releases marked.

    History is by the minute for a day, and coarser for two weeks. Times are in UTC.

    Example:
      seqctl history --since 2h --type send_mail
    """
    app = flags.connect()
    db = app.stores.database("Charts of history")
    now = db.now()
    start, end = parse_moment(since, now), now + 1 if until is None else parse_moment(until, now)
    columns = max(_NARROWEST, output.width() or 80)
    period = Period.covering(start, end, now, None if flags.given.json else columns - MARGIN)
    if start < now - REACH[HOUR]:
        output.hint("History goes back two weeks.")
    if unknown := only.unknown(db):
        try:  # the name is right if such work is waiting
            names.require(app.stores, app.settings, queue=only.queue, type=only.type)
        except NotFoundError:
            raise NotFoundError(unknown) from None
    past = History(db, only)
    if flags.given.json:
        output.show_json_array(_objects(past, period))
    else:
        view = HistoryView(past.summary(period), past.day_before(period), past.marks(period), columns)
        output.show(view.lines())


def _objects(past: History, period: Period) -> Iterator[dict[str, Any]]:
    releases = defaultdict(list)
    for release in past.releases(period):
        releases[release.at - release.at % period.step].append(release.name)
    for at, step in past.steps(period):
        for series, counts in sorted(step.items()):
            yield {
                "at": format_time(at),
                "span_ms": period.step // 1000,
                **series._asdict(),
                "completed": counts.completed,
                "retried": counts.retried,
                "failed": counts.failed,
                "p50_ms": counts.percentile_ms(0.5),
                "p95_ms": counts.percentile_ms(0.95),
                "releases": releases.get(at, []),
            }
