"""Outcomes and durations over time. The cost of a read depends on its span, and not on how much work was done."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.errors import InvalidInputError, suggestion
from seqctl.monitor.recent import read_recent
from seqctl.policy.units import format_time
from seqctl.worker.history.counts import DAY, HOUR, MINUTE, REACH, Counts, Series, add_all, decode_counts
from seqctl.worker.history.releases import Release, read_releases
from seqctl.worker.registry import WorkerRegistry

_STEPS = [minutes * MINUTE for minutes in (1, 2, 5, 10, 20, 30, 60, 120, 180, 360, 720, 1440)]


class Only(NamedTuple):
    queue: str | None = None
    type: str | None = None

    def matches(self, series: Series) -> bool:
        return self.queue in (None, series.queue) and self.type in (None, series.type)

    def unknown(self, db: Database) -> str | None:
        """Why nothing can match, if that is because no worker has used one of these names."""
        if self == Only():
            return None
        tallies = (tally for worker in WorkerRegistry(db).all() for tally in worker.report.tallies)
        known = {
            *read_recent(db).attempts,
            *(Series(tally.kind, tally.queue, tally.name) for tally in tallies),
        }
        for noun, name in self._asdict().items():
            if name is not None and name not in (names := {getattr(series, noun) for series in known}):
                return (
                    f"No worker has had the {noun} {name!r} in the last two weeks.{suggestion(name, names)}"
                )
        return None


class Period(NamedTuple):
    """A span of time, in whole steps but for the last, which may end now."""

    since: int
    until: int
    step: int

    @property
    def starts(self) -> range:
        return range(self.since, self.until, self.step)

    @classmethod
    def covering(cls, since: int, until: int, now: int, most_steps: int | None = None) -> "Period":
        """With the shortest step that history has for that time, and that `most_steps` allows."""
        if since >= min(until, now + 1):
            end = "is in the future" if since > now else f"is not before --until {format_time(until)}"
            raise InvalidInputError(f"--since {format_time(since)} {end}. A time with no zone is in UTC.")
        since = max(since, now - REACH[HOUR])
        if until <= since < now:
            raise InvalidInputError("History goes back two weeks, and --until is before that.")
        width = min(width for width, reach in REACH.items() if since >= now - reach)
        for step in (step for step in _STEPS if step % width == 0):
            period = cls(since - since % step, min(max(until, since + 1) + -until % step, now + 1), step)
            if most_steps is None or len(period.starts) <= most_steps:
                break
        return period


class Mark(NamedTuple):
    """Something that happened at one moment, and may explain a change."""

    at: int
    text: str


@dataclass
class Timeline:
    """Counts for each step in which an attempt ended, by the time at which the step starts."""

    steps: dict[int, Counts] = field(default_factory=dict)
    total: Counts = field(default_factory=Counts)


@dataclass
class Summary:
    """The steps of `whole` have durations. Those of each series do not, though its total does."""

    period: Period
    whole: Timeline
    series: dict[Series, Timeline]


class History:
    def __init__(self, db: Database, only: Only) -> None:
        self._db = db
        self._only = only

    def steps(self, period: Period) -> Iterator[tuple[int, dict[Series, Counts]]]:
        """Each step in which an attempt ended, oldest first."""
        since, until, step = period
        width = max(width for width in REACH if step % width == 0)
        # A period that ends within a bucket gets that last part from the buckets of a minute.
        split = until - until % width
        spans = {"width": width, "since": since, "split": split, "minute": MINUTE, "until": until}
        rows = sorted(self._db.rows(self._db.queries("worker")("history", **spans)), key=lambda row: row[0])
        for at, parts in groupby(rows, lambda row: row[0] - (row[0] - since) % step):
            first, *others = (
                [p for p in decode_counts(text) if self._only.matches(p[0])] for _, text in parts
            )
            counts = dict(first)
            for other in others:
                add_all(counts, other)
            if counts:
                yield at, counts

    def summary(self, period: Period) -> Summary:
        whole, by_series = Timeline(), defaultdict[Series, Timeline](Timeline)
        for at, step in self.steps(period):
            whole.steps[at] = together = Counts()
            for series, counts in step.items():
                together.add(counts)
                by_series[series].total.add(counts)
                counts.durations = {}
                by_series[series].steps[at] = counts
            whole.total.add(together)
        return Summary(period, whole, dict(by_series))

    def day_before(self, period: Period) -> Summary | None:
        """The same hours of the day before. None for a period of more than a day, which would overlap them."""
        since, until, step = period
        if until - since > DAY + 2 * step:
            return None
        return self.summary(Period(since - DAY, until - DAY + -until % MINUTE, step))

    def releases(self, period: Period) -> list[Release]:
        return [release for release in read_releases(self._db, period.since) if release.at < period.until]

    def marks(self, period: Period) -> list[Mark]:
        """Oldest first."""
        return [Mark(release.at, release.describe()) for release in self.releases(period)]
