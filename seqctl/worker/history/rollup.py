"""Folding batches into buckets, and dropping what is old."""

from collections import defaultdict
from uuid import uuid4

from seqctl.db.database import Database
from seqctl.db.queries import Statement
from seqctl.worker.history.counts import (
    BATCHES_KEPT,
    HOUR,
    KEPT,
    MINUTE,
    SECOND,
    TAIL_KEPT,
    Counts,
    Run,
    Series,
    add_all,
    decode_counts,
    decode_runs,
    encode,
)

EVERY_S = 5
_AT_ONCE = 100  # batches


class Rollup:
    """A worker takes a turn, adds up outside any transaction, and writes the sums in one round trip.

    That write is fenced by the turn's token, so a worker that stalls holds no lock and counts nothing twice.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        self._queries = db.queries("worker")
        self._token: str | None = None  # kept while there is more to do

    def run(self) -> bool:
        """Roll up some batches, if that is due and no other worker is at it. Returns whether more are waiting."""
        token, self._token = self._token or self._take_turn(), None
        if token is None:
            return False
        queries = self._queries
        turn, batches = self._db.run(
            queries("rollup_state", token=token), queries("old_batches", age=BATCHES_KEPT, most=_AT_ONCE)
        )
        if not turn:
            return False
        ((now, stored),) = turn
        runs = defaultdict(Run, decode_runs(stored))
        minutes: defaultdict[int, dict[Series, Counts]] = defaultdict(dict)
        for _, at, text in batches:
            add_all(minutes[at - at % MINUTE], batch := decode_counts(text))
            for series, counts in batch:
                runs[series].add(at, counts)
        oldest = now - KEPT[HOUR]
        lately = [(series, run) for series, run in runs.items() if run.last_attempt_at > oldest]
        kept_turn, *_ = self._db.run(
            queries("save_runs", token=token, runs=encode(lately)),
            *(statement for width in KEPT for statement in self._add_to_buckets(width, minutes, token)),
            queries("drop_batches", token=token, ids=[id for id, _, _ in batches]),
            *(queries("drop_buckets", token=token, width=width, age=age) for width, age in KEPT.items()),
            queries("drop_samples", token=token, age=TAIL_KEPT),
            queries("drop_writers", token=token, age=KEPT[HOUR]),
        )
        self._token = token if kept_turn and len(batches) == _AT_ONCE else None
        return self._token is not None

    def _take_turn(self) -> str | None:
        token, every = uuid4().hex, EVERY_S * SECOND
        # Read first, so that an idle worker writes nothing.
        due = self._queries("rollup_is_due", every=every, batch_age=BATCHES_KEPT, sample_age=TAIL_KEPT)
        if self._db.rows(due) and self._db.rows(self._queries("take_rollup", token=token, every=every)):
            return token
        return None

    def _add_to_buckets(
        self, width: int, minutes: dict[int, dict[Series, Counts]], token: str
    ) -> list[Statement]:
        buckets: dict[int, dict[Series, Counts]] = {at - at % width: {} for at in minutes}
        for at, text in self._db.rows(self._queries("buckets_at", width=width, times=list(buckets))):
            buckets[at] = dict(decode_counts(text))
        for at, counts in minutes.items():
            add_all(buckets[at - at % width], counts.items())
        return [
            self._queries("save_bucket", token=token, width=width, at=at, counts=encode(counts.items()))
            for at, counts in buckets.items()
        ]
