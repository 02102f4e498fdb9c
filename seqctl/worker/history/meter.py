"""Counting a worker's outcomes between two batches, and keeping a bounded sample of them for `tail`."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from time import monotonic

from seqctl.policy.histogram import BOUNDS_S
from seqctl.policy.outcomes import COMPLETED
from seqctl.policy.text import headline
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.worker.history.counts import Counts, Ended, Sample, Series

SAMPLE_SIZE = 300  # attempts in one batch
_ERROR_CHARS = 200
# The handler did its part. Work that was handed back used no attempt, so it is not counted at all.
_SUCCESSES = ("completed", "stale", "detached")

# An attempt's id, outcome, number, duration, end and error. The attempt itself would keep its payload in memory.
_Noted = tuple[str, str, int, float, float, str | None]


class _Notes:
    """What one handler has done since the last batch."""

    __slots__ = ("counts", "failed", "retried", "succeeded")

    def __init__(self) -> None:
        self.counts = Counts()
        self.failed: list[_Noted] = []
        self.retried: list[_Noted] = []
        self.succeeded: list[_Noted] = []

    def count_failure(self, kind: str, *, is_first: bool) -> list[_Noted]:
        """Returns the list in which it belongs."""
        counts = self.counts
        counts.streak += 1
        counts.first_failures += is_first
        counts.first_streak += is_first
        if kind == "retry":
            counts.retried += 1
            return self.retried
        counts.failed += 1
        return self.failed


class Meter:
    """Any thread may add. Its memory is bounded even if nothing ever takes from it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._notes: defaultdict[Handler, _Notes] = defaultdict(_Notes)

    def add(self, attempts: Sequence[Attempt]) -> None:
        """Call once the store has taken their outcomes."""
        handler = None
        with self._lock:
            for attempt in attempts:
                if attempt.handler is not handler:
                    notes = self._notes[handler := attempt.handler]
                    counts, durations = notes.counts, notes.counts.durations
                outcome = attempt.outcome
                if outcome is COMPLETED or outcome.kind in _SUCCESSES:
                    counts.completed += 1
                    counts.streak = counts.first_streak = 0
                    noted = notes.succeeded
                elif outcome.kind in ("retry", "failed"):
                    noted = notes.count_failure(outcome.kind, is_first=attempt.row.attempt == 1)
                else:
                    continue
                if took := attempt.duration_s:  # otherwise no handler ran
                    index = bisect_left(BOUNDS_S, took)
                    durations[index] = durations.get(index, 0) + 1
                if len(noted) < SAMPLE_SIZE:
                    row, ended_at = attempt.row, attempt.started_at + took if took else monotonic()
                    noted.append((row.id, outcome.kind, row.attempt, took, ended_at, outcome.error))

    def take(self) -> tuple[list[tuple[Series, Counts]], list[Sample]]:
        """Everything since the last call."""
        with self._lock:
            taken, self._notes = self._notes, defaultdict(_Notes)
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
            before_ms, line = int((now - ended_at) * 1000), error and headline(error, _ERROR_CHARS)
            samples[index].ended.append(Ended(id, kind, number, round(took * 1000, 2), before_ms, line))
        return [(series, notes.counts) for series, notes in active], samples


def _in_turns(lists: Sequence[list[_Noted]]) -> Iterator[tuple[int, _Noted]]:
    """One from each list in turn, with that list's index, so that a busy type does not crowd out a rare one."""
    return ((index, noted) for turn in zip_longest(*lists) for index, noted in enumerate(turn) if noted)
