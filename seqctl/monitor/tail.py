"""Following the outcomes of every worker. It only reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seqctl.db.database import Database
from seqctl.policy.units import format_time
from seqctl.worker.history.counts import SECOND, TAIL_KEPT, Ended, Series, decode_samples

_LATE_COMMIT = 15 * SECOND  # a row can become visible this long after the time that it carries
_WORDS = {"retry": "retried"}


class Event(NamedTuple):
    at: int
    worker: str
    series: Series
    ended: Ended

    @property
    def outcome(self) -> str:
        return _WORDS.get(self.ended.outcome, self.ended.outcome)

    @property
    def is_failure(self) -> bool:
        return self.ended.outcome in ("retry", "failed")

    def as_json(self) -> dict[str, Any]:
        ended = self.ended
        return {
            "at": format_time(self.at),
            "outcome": self.outcome,
            **self.series._asdict(),
            "id": ended.id,
            "attempt": ended.attempt,
            "duration_ms": ended.duration_ms,
            "error": ended.error,
            "worker": self.worker,
        }


@dataclass
class Page:
    """What is new since the last look."""

    now: int
    events: list[Event] = field(default_factory=list)  # oldest first
    successes_left_out: int = 0
    failures_left_out: int = 0
    # The last look, if it was so long ago that the store may have dropped some.
    missed_since: int | None = None


class Tail:
    """It begins at the moment that it is made. After a `StoreError`, the next `read` goes on from the same place."""

    def __init__(self, db: Database, wanted: Callable[[Series], bool], *, successes: bool = True) -> None:
        self._db = db
        self._queries = db.queries("worker")
        self._wanted = wanted
        self._successes = successes
        self._looked_at = db.now()
        self._seen = self._look()[1]

    def _look(self) -> tuple[int, set[str]]:
        since = self._looked_at - _LATE_COMMIT
        [(now,)], ids = self._db.run(self._db.queries("db")("now"), self._queries("sample_ids", since=since))
        return now, {id for (id,) in ids}

    def read(self, most_successes: int | None = None) -> Page:
        now, ids = self._look()
        rows = self._db.rows(self._queries("samples", ids=list(new))) if (new := ids - self._seen) else []
        page = Page(now, missed_since=self._looked_at if now - self._looked_at > TAIL_KEPT else None)
        self._looked_at, self._seen = now, ids
        events = []
        for worker, at, text in rows:
            for sample in decode_samples(text):
                if self._wanted(sample.series):
                    page.successes_left_out += sample.successes if self._successes else 0
                    page.failures_left_out += sample.failures
                    events += [Event(at - e.before_ms * 1000, worker, sample.series, e) for e in sample.ended]
        failures = [event for event in events if event.is_failure]
        page.failures_left_out -= len(failures)
        # No success is shown while a failure is not.
        shown = self._successes and not page.failures_left_out
        successes = [event for event in events if shown and not event.is_failure]
        successes = sorted(successes, key=lambda event: event.at)[:most_successes]
        page.successes_left_out -= len(successes)
        page.events = sorted(failures + successes, key=lambda event: event.at)
        return page
