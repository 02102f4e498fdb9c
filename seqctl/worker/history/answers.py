"""Counting the attempt of a detached job, which ends outside any worker when `complete` or `fail` answers for it."""

from contextlib import suppress
from uuid import uuid4

from seqctl.db.database import Database
from seqctl.errors import StoreError
from seqctl.jobs.row import JobRow
from seqctl.policy.text import headline
from seqctl.work.handler import JOBS
from seqctl.work.row import Settlement
from seqctl.worker.history.counts import Counts, Ended, Sample, Series, encode
from seqctl.worker.history.meter import ERROR_CHARS


def record_answer(db: Database, answer: Settlement) -> None:
    """Write it as a batch of its own. The job is settled already, so a failure here is not the caller's."""
    row, outcome = answer.row, answer.outcome
    assert isinstance(row, JobRow)
    if outcome.kind == "completed":
        counts = Counts(completed=1)
    elif outcome.kind in ("retry", "failed"):
        retried, first = int(outcome.kind == "retry"), int(row.attempt == 1)
        counts = Counts(0, retried, 1 - retried, first_failures=first, streak=1, first_streak=first)
    else:
        return
    series, queries = Series(JOBS.name, row.queue, row.type), db.queries("worker")
    ended = Ended(
        row.id, outcome.kind, row.attempt, 0, 0, outcome.error and headline(outcome.error, ERROR_CHARS)
    )
    batch = {"id": uuid4().hex, "worker": "", "number": 1, "age": 0}
    with suppress(StoreError):
        db.run(
            queries("add_batch", counts=encode([(series, counts)]), **batch),
            queries(
                "add_samples",
                samples=encode([Sample(series, counts.completed, counts.failures, [ended])]),
                **batch,
            ),
        )
