"""How each type's latest attempts have gone, for `status`. It reads a few dozen rows, however long the history."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.worker.history.counts import (
    DAY,
    HOUR,
    KEPT,
    MINUTE,
    SECOND,
    Counts,
    Run,
    Series,
    decode_counts,
    decode_runs,
)
from seqctl.worker.history.releases import Release, read_releases

_RUNS, _BATCH = -1, 0
_MOST_RELEASES = 50
# Each window's length, and the width of the buckets that it adds to the batches. It may reach back one width further.
_WINDOWS = {
    "last_10s": (10 * SECOND, _BATCH),
    "last_minute": (MINUTE, MINUTE),
    "last_5m": (5 * MINUTE, MINUTE),
    "last_hour": (HOUR, 10 * MINUTE),
    "last_day": (DAY, HOUR),
}


@dataclass
class Attempts:
    """The attempts of one series, by every worker, live or not. The counts have no durations."""

    last_10s: Counts = field(default_factory=Counts)
    last_minute: Counts = field(default_factory=Counts)
    last_5m: Counts = field(default_factory=Counts)
    last_hour: Counts = field(default_factory=Counts)
    last_day: Counts = field(default_factory=Counts)
    run: Run = field(default_factory=Run)


class Recent(NamedTuple):
    now: int
    attempts: dict[Series, Attempts]
    releases: list[Release]  # oldest first

    def release_before(self, at: int, within: int = 15 * MINUTE) -> Release | None:
        """The last release that began shortly before this time."""
        return next((r for r in reversed(self.releases) if at - within <= r.at <= at + SECOND), None)


def read_recent(db: Database) -> Recent:
    spans = {
        "minute": MINUTE,
        "five_minutes": 5 * MINUTE,
        "ten_minutes": 10 * MINUTE,
        "hour": HOUR,
        "day": DAY,
    }
    rows = db.rows(db.queries("worker")("recent", **spans))
    ((now, runs),) = [(at, text) for width, at, text in rows if width == _RUNS]
    attempts = defaultdict(Attempts, {series: Attempts(run=run) for series, run in decode_runs(runs)})
    # Buckets come before batches, which are newer.
    for width, at, text in sorted(rows, key=lambda row: (row[0] == _BATCH, row[1])):
        if width == _RUNS:
            continue
        windows = [
            name for name, (span, of) in _WINDOWS.items() if width in (of, _BATCH) and at + width > now - span
        ]
        for series, counts in decode_counts(text):
            own = attempts[series]
            for name in windows:
                getattr(own, name).add(counts, durations=False)
            if width == _BATCH:
                own.run.add(at, counts)
    return Recent(now, dict(attempts), read_releases(db, now - KEPT[HOUR], _MOST_RELEASES))
