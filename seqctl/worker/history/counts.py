"""The stored forms of history. Structs are stored as JSON arrays, so add new fields only at the end."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from seqctl.policy import histogram

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
# For each width of bucket, how far back it is shown. It is kept a day longer, to compare with the day before.
REACH = {MINUTE: DAY + HOUR, 10 * MINUTE: 3 * DAY + HOUR, HOUR: 14 * DAY + HOUR}
KEPT = {width: reach + DAY + HOUR for width, reach in REACH.items()}
BATCHES_KEPT = 15 * SECOND  # before they are rolled up
TAIL_KEPT = MINUTE

_SUCCESSES_PER_FAILURE = 4  # with more than this many, work is not failing
_LEAST_CAP = 5


class Series(NamedTuple):
    kind: str  # jobs, messages or schedules
    queue: str
    type: str  # the job type, message queue or schedule


class Counts(msgspec.Struct, array_like=True, gc=False):
    """The attempts of one series that ended in some span of time."""

    completed: int = 0
    retried: int = 0
    failed: int = 0  # gave up
    first_failures: int = 0  # how many of the failures were first attempts, and so of different items
    streak: int = 0  # how many of the failures came after the last success
    first_streak: int = 0  # and how many of those were first attempts
    durations: histogram.Histogram = {}

    @property
    def failures(self) -> int:
        return self.retried + self.failed

    @property
    def attempts(self) -> int:
        return self.completed + self.retried + self.failed

    @property
    def failure_share(self) -> float | None:
        return self.failures / self.attempts if self.attempts else None

    def percentile_ms(self, share: float) -> float | None:
        return histogram.percentile_ms(self.durations, share)

    def add(self, later: "Counts", *, durations: bool = True) -> None:
        self.completed += later.completed
        self.retried += later.retried
        self.failed += later.failed
        self.first_failures += later.first_failures
        self.streak = later.streak + (0 if later.completed else self.streak)
        self.first_streak = later.first_streak + (0 if later.completed else self.first_streak)
        if durations:
            histogram.add(self.durations, later.durations)


class Run(msgspec.Struct, array_like=True, gc=False):
    """How one series has gone lately, and when its present run of failures began.

    That moment is found with a cumulative sum (CUSUM): failures raise a score, successes lower it, and the run began
    when the score last left zero. So a few successes among many failures do not end a run.
    """

    streak: int = 0  # failures since the last success
    first_streak: int = 0  # how many of those were first attempts
    streak_since: int | None = None
    score: float = 0
    failing_since: int | None = None
    last_success_at: int | None = None
    last_failure_at: int | None = None
    last_first_failure_at: int | None = None
    success_streak: int = 0  # successes since the last batch that had a failure

    @property
    def last_attempt_at(self) -> int:
        return max(self.last_success_at or 0, self.last_failure_at or 0)

    def add(self, at: int, counts: Counts) -> None:
        if counts.completed:
            self.streak, self.first_streak, self.streak_since = 0, 0, None
        self.success_streak = 0 if counts.failures else self.success_streak + counts.completed
        self.streak += counts.streak
        self.first_streak += counts.first_streak
        if self.streak and self.streak_since is None:
            self.streak_since = at
        score = self.score + counts.failures - counts.completed / _SUCCESSES_PER_FAILURE
        if score <= 0:
            self.failing_since = None
        # The cap lets a recovery end the run soon, however long the run was.
        self.score = min(max(score, counts.streak), max(_LEAST_CAP, counts.failures))
        if self.score and self.failing_since is None:
            self.failing_since = at
        if counts.completed:
            self.last_success_at = max(at, self.last_success_at or 0)
        if counts.failures:
            self.last_failure_at = max(at, self.last_failure_at or 0)
        if counts.first_failures:
            self.last_first_failure_at = max(at, self.last_first_failure_at or 0)


class Ended(msgspec.Struct, array_like=True, gc=False):
    """One attempt, as `tail` shows it."""

    id: str
    outcome: str
    attempt: int
    duration_ms: float
    before_ms: int  # how long before its batch's time it ended
    error: str | None = None


class Sample(msgspec.Struct, array_like=True, gc=False):
    """The attempts of one series in one batch: some in full, and how many there were in all."""

    series: Series
    successes: int
    failures: int
    ended: list[Ended]


decode_counts = msgspec.json.Decoder(list[tuple[Series, Counts]]).decode
decode_runs = msgspec.json.Decoder(list[tuple[Series, Run]]).decode
decode_samples = msgspec.json.Decoder(list[Sample]).decode


def encode(items: Iterable[Any]) -> str:
    """A JSON array in ASCII, which a database of any encoding accepts."""
    text = msgspec.json.encode(list(items)).decode()
    return text if text.isascii() else json.dumps(json.loads(text), separators=(",", ":"))


def add_all(totals: dict[Series, Counts], later: Iterable[tuple[Series, Counts]]) -> None:
    for series, counts in later:
        (totals.get(series) or totals.setdefault(series, Counts())).add(counts)
