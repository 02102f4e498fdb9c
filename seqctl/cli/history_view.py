"""The screen of `seqctl history`."""

from collections.abc import Callable, Iterator, Sequence

from seqctl.cli import output
from seqctl.cli.charts import Canvas, Values, round_up, short
from seqctl.cli.output import BAD, COMMAND, DIM, GOOD, TITLE, WARN, Line, Span
from seqctl.monitor.history import Mark, Summary, Timeline
from seqctl.policy.text import plural
from seqctl.policy.units import to_datetime
from seqctl.worker.history.counts import DAY, HOUR, MINUTE, SECOND, Counts

_MOST_SERIES = 12
_MOST_MARKS = 10
_CROSSED_FROM = 0.2  # the share of failures
_PER = {SECOND: "a second", MINUTE: "a minute", HOUR: "an hour", DAY: "a day"}
_NONE = ("-", DIM)


def _when(at: int) -> str:
    moment = to_datetime(at)
    return f"{moment:%a} {moment.day} {moment:%b %H:%M}"


def _duration(ms: float | None) -> str:
    """In at most six characters, and to two digits, which is all that a histogram knows."""
    if ms is None:
        return "-"
    if ms <= 0.1:  # the first bin
        return "<0.1ms"
    size, unit = next((u for u in ((3.6e6, "h"), (6e4, "m")) if ms >= 2 * u[0]), (1000, "s"))
    size, unit = (1, "ms") if ms < 995 else (size, unit)
    return f"{float(f'{ms / size:.2g}'):g}{unit}"


def _percent(share: float | None) -> str:
    if share is None:
        return "-"
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{round(share * 100, 1):g}%"


def _unit(timeline: Timeline, step: int) -> int:
    """The shortest unit of time in which the busiest step has one attempt or more."""
    most = max(counts.attempts for counts in timeline.steps.values())
    return next(unit for unit in _PER if most * unit >= step)


class HistoryView:
    def __init__(self, summary: Summary, before: Summary | None, marks: Sequence[Mark], columns: int) -> None:
        self._summary = summary
        self._before = before
        self._marks = marks
        self._canvas = Canvas(summary.period, columns)

    def lines(self) -> Iterator[Line]:
        since, until, step = self._summary.period
        span = f"{_when(since)} to {_when(until)} UTC"
        if not self._summary.series:
            yield from output.wrapped(f"No attempt ended from {span}.")
            if self._before and (count := self._before.whole.total.attempts):
                yield f"{count:,} did in the same hours of the day before."
            yield from (f"{_when(mark.at)}  {mark.text}" for mark in self._marks[-_MOST_MARKS:])
            return
        each = plural(step // HOUR, "hour") if step >= HOUR else plural(step // MINUTE, "minute")
        yield from output.wrapped(f"{span}, in steps of {each}")
        yield from self._charts()
        yield from self._canvas.axis()
        yield from self._legend()
        yield from ["", *self._totals(), "", *self._by_series()]

    def _rates(
        self, summary: Summary, timeline: Timeline, count: Callable[[Counts], int], per: int
    ) -> tuple[Values, float]:
        """A rate for each step, and the top of a scale for them.

        The last step may be only seconds old, when one attempt is a huge rate. So it does not stretch the scale.
        """
        _, until, step = summary.period
        steps = [(at, timeline.steps.get(at)) for at in summary.period.starts]
        rates = [count(c) * per / min(step, until - at) if c else None for at, c in steps]
        top = max((count(c) * per / step for c in timeline.steps.values()), default=0)
        return rates, round_up(top) if top else 0

    def _charts(self) -> Iterator[Line]:
        summary, before, canvas = self._summary, self._before, self._canvas
        per = _unit(summary.whole, summary.period.step)
        rates, top = self._rates(summary, summary.whole, lambda counts: counts.completed, per)
        earlier, earlier_top = (
            self._rates(before, before.whole, lambda c: c.completed, per) if before else ([], 0)
        )
        top = max(top, earlier_top) or 1
        yield from ["", (f"Completed {_PER[per]}", TITLE), *canvas.bars(rates, top, GOOD)]
        if before and before.series:
            yield from [("The day before", TITLE), *canvas.bars(earlier, top, DIM)]
        steps = [summary.whole.steps.get(at, Counts()) for at in summary.period.starts]
        shares = [counts.failure_share for counts in steps]
        # A scale of at least a tenth, so that a stray failure does not look like an outage.
        top = round_up(max([0.1, *filter(None, shares)]))
        yield from [("Share of attempts that failed", TITLE), *canvas.bars(shares, top, BAD, _percent)]
        durations = [counts.percentile_ms(0.95) for counts in steps]
        top = round_up(max(filter(None, durations), default=0))
        yield from [("Duration, p95", TITLE), *canvas.bars(durations, top, COMMAND, _duration)]

    def _legend(self) -> Iterator[Line]:
        if not self._marks:
            return
        row, letters = self._canvas.marks(self._marks)
        yield row
        if (more := len(self._marks) - _MOST_MARKS) > 0:
            yield (f"{plural(more, 'earlier mark')}: see a shorter time with --since and --until", DIM)
        for letter, mark in list(zip(letters, self._marks, strict=True))[-_MOST_MARKS:]:
            yield from output.wrapped(mark.text, " " * 4, f"{letter}  {_when(mark.at)}  ")

    def _totals(self) -> Iterator[Line]:
        totals = {"This period": self._summary.whole.total}
        if self._before and self._before.series:
            totals["The day before"] = self._before.whole.total
        rows = [[name, *_figures(total), _percent(total.failure_share)] for name, total in totals.items()]
        headers = ["", "COMPLETED", "RETRIED", "FAILED", "P50", "P95", "FAILING"]
        return output.table(headers, rows, right=headers[1:])

    def _by_series(self) -> Iterator[Line]:
        """Those with the most failures come first."""
        summary = self._summary
        # One that ran only the day before is listed too, since that it has stopped may be the news.
        timelines = {series: Timeline() for series in (self._before.series if self._before else ())}
        timelines |= summary.series
        ranked = sorted(timelines.items(), key=lambda s: (-s[1].total.failures, -s[1].total.attempts, s[0]))
        shown, compared = (
            ranked[:_MOST_SERIES],
            self._before if self._before and self._before.series else None,
        )
        headers = ["QUEUE", "TYPE", "DONE", "RETRIED", "FAILED", "P50", "P95", *["CHANGE"] * bool(compared)]
        rows = [[series.queue, series.type, *_figures(timeline.total)] for series, timeline in shown]
        for row, (series, timeline) in zip(rows, shown, strict=True):
            row += [self._change(timeline, compared, compared.series.get(series))] if compared else []
        table = output.table(headers, rows, right=headers[2:], cut=headers[:2])
        yield next(table)
        for line, (_, timeline) in zip(table, shown, strict=True):
            yield line
            if len(timelines) > 1 and timeline.steps:
                per = _unit(timeline, summary.period.step)
                rates, top = self._rates(summary, timeline, lambda counts: counts.attempts, per)
                steps = (timeline.steps.get(at) for at in summary.period.starts)
                crossed = [bool(c and c.failures >= _CROSSED_FROM * c.attempts) for c in steps]
                yield self._canvas.strip(rates, top, crossed, f"{short(top)}/{_PER[per].split()[1][0]}")
        notes = {
            f"And {len(ranked) - len(shown):,} more: use -q, --type or --json.": len(ranked) > len(shown),
            "Under each row: its attempts, or x where a fifth or more of them failed.": len(ranked) > 1,
            "CHANGE is in completions, from the day before.": compared,
            "The day before has no attempts to compare with.": self._before and not compared,
            "A blank is a time with no attempts.": len(summary.whole.steps) < len(summary.period.starts),
        }
        yield from (
            (line, DIM) for note, applies in notes.items() if applies for line in output.wrapped(note)
        )

    def _change(self, timeline: Timeline, before: Summary, earlier: Timeline | None) -> Span:
        if not (earlier and earlier.total.completed):
            return "new" if timeline.total.completed else _NONE
        now, then = self._summary.period, before.period
        ratio = timeline.total.completed / earlier.total.completed
        ratio *= (then.until - then.since) / max(MINUTE, now.until - now.since)
        return f"{short(round(ratio))}x" if ratio >= 10 else f"{round((ratio - 1) * 100):+}%"


def _figures(total: Counts) -> list[Span]:
    return [
        output.count(total.completed),
        output.count(total.retried, WARN),
        output.count(total.failed, BAD),
        *(_duration(total.percentile_ms(share)) for share in (0.5, 0.95)),
    ]
