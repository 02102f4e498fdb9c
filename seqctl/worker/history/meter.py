"""Counting a worker's outcomes between two batches, and keeping a bounded sample of them for `tail`."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from time import monotonic

from seqctl.policy import histogram
from seqctl.policy.outcomes import COMPLETED
from seqctl.policy.text import headline
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.worker.history.counts import Counts, Ended, Sample, Series

SAMPLE_SIZE = 300  # attempts in one batch
_LEAST_SUCCESSES = 10  # that each handler offers to the sample, however busy the others are
_MOST_UNCOUNTED = 200  # for each handler, on average
ERROR_CHARS = 200
# Work that was handed back used no attempt, so it is not counted. A detached job is counted when it is answered.
_SUCCESSES = ("completed", "stale")

# An attempt's id, outcome, number, duration, end and error. The attempt itself would keep its payload in memory.
_Noted = tuple[str, str, int, float, float, str | None]


class _Notes:
    """What one handler has done since the last batch."""

    __slots__ = ("counts", "failed", "retried", "succeeded", "uncounted")

    def __init__(self) -> None:
        self.counts = Counts()
        self.failed: list[_Noted] = []
        self.retried: list[_Noted] = []
        self.succeeded: list[_Noted] = []
        # The durations of the latest successes, which are cheaper to count in bulk.
        self.uncounted: list[float] = []

    def count_successes(self) -> None:
        if self.uncounted:
            self.counts.add(Counts(completed=len(self.uncounted), durations=histogram.of(self.uncounted)))
            self.uncounted = []

    def add_failure(self, attempt: Attempt) -> None:
        self.count_successes()
        counts, is_first = self.counts, attempt.row.attempt == 1
        counts.streak += 1
        counts.first_failures += is_first
        counts.first_streak += is_first
        if attempt.duration_s:  # otherwise no handler ran
            histogram.add(counts.durations, histogram.of([attempt.duration_s]))
        if attempt.outcome.kind == "retry":
            counts.retried += 1
            noted = self.retried
        else:
            counts.failed += 1
            noted = self.failed
        if len(noted) < SAMPLE_SIZE:
            noted.append(_note(attempt))


def _note(attempt: Attempt) -> _Noted:
    row, outcome, took = attempt.row, attempt.outcome, attempt.duration_s
    ended_at = attempt.started_at + took if took else monotonic()
    return row.id, outcome.kind, row.attempt, took, ended_at, outcome.error


class Meter:
    """Any thread may add. Its memory is bounded even if nothing ever takes from it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._notes: defaultdict[Handler, _Notes] = defaultdict(_Notes)
        self._room = SAMPLE_SIZE  # for more successes in the sample
        self._uncounted = 0

    def add(self, attempts: Sequence[Attempt]) -> None:
        """Call once the store has taken their outcomes."""
        with self._lock:
            by_handler, room = self._notes, self._room
            for attempt in attempts:
                notes = by_handler[attempt.handler]
                if attempt.outcome is COMPLETED or attempt.outcome.kind in _SUCCESSES:
                    notes.uncounted.append(attempt.duration_s)
                    if room > 0 or len(notes.succeeded) < _LEAST_SUCCESSES:
                        notes.succeeded.append(_note(attempt))
                        room -= 1
                elif attempt.outcome.kind in ("retry", "failed"):
                    notes.add_failure(attempt)
            self._room = room
            self._uncounted += len(attempts)
            if self._uncounted > _MOST_UNCOUNTED * len(by_handler):
                self._count_successes()

    def add_successes(self, attempts: Sequence[Attempt], durations_s: Sequence[float]) -> None:
        """A quicker `add`, for attempts of one handler that all completed."""
        with self._lock:
            notes = self._notes[attempts[0].handler]
            sampled = attempts[: max(0, self._room, _LEAST_SUCCESSES - len(notes.succeeded))]
            notes.succeeded += map(_note, sampled)
            self._room -= len(sampled)
            notes.uncounted += durations_s
            notes.count_successes()

    def _count_successes(self) -> None:
        for notes in self._notes.values():
            notes.count_successes()
        self._uncounted = 0

    def take(self) -> tuple[list[tuple[Series, Counts]], list[Sample]]:
        """Everything since the last call."""
        with self._lock:
            self._count_successes()
            taken, self._notes, self._room = self._notes, defaultdict(_Notes), SAMPLE_SIZE
        now = monotonic()
        active = [
            (Series(handler.kind.name, handler.queue, handler.name), notes)
            for handler, notes in taken.items()
            if notes.counts.attempts
        ]
        samples = [Sample(series, n.counts.completed, n.counts.failures, []) for series, n in active]
        worst_first = chain(
            _in_turns([notes.failed for _, notes in active]),
            _in_turns([notes.retried for _, notes in active]),
            _in_turns([notes.succeeded for _, notes in active]),
        )
        for index, (id, kind, number, took, ended_at, error) in islice(worst_first, SAMPLE_SIZE):
            before_ms, line = int((now - ended_at) * 1000), error and headline(error, ERROR_CHARS)
            samples[index].ended.append(Ended(id, kind, number, round(took * 1000, 2), before_ms, line))
        return [(series, notes.counts) for series, notes in active], samples


def _in_turns(lists: Sequence[list[_Noted]]) -> Iterator[tuple[int, _Noted]]:
    """One from each list in turn, with that list's index, so that a busy type does not crowd out a rare one."""
    return ((index, noted) for turn in zip_longest(*lists) for index, noted in enumerate(turn) if noted)
