"""Writing each of a worker's batches exactly once, through lost replies and outages."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic

from seqctl.db.database import Database
from seqctl.db.queries import Statement
from seqctl.worker.history.counts import SECOND, Counts, Sample, Series, add_all, encode

_AT_ONCE = 20
_SAMPLES_HELD = 30  # batches; later ones keep only their counts


@dataclass
class _Batch:
    number: int
    taken_at: float
    counts: dict[Series, Counts] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    sent: bool = False  # the store may have it, so it must not change


class Outbox:
    """Batches are numbered, and the store ignores a number that it has seen from this worker."""

    def __init__(self, db: Database, worker: str, clock: Callable[[], float] = monotonic) -> None:
        self._db = db
        self._queries = db.queries("worker")
        self._worker = worker
        self._clock = clock
        self._waiting: deque[_Batch] = deque()
        self._numbered = 0

    def put(self, counts: list[tuple[Series, Counts]], samples: list[Sample]) -> None:
        if not counts:
            return
        now, waiting = self._clock(), self._waiting
        # In an outage, each batch covers a second more than the one before it. A whole day then takes about 400.
        if not waiting or waiting[-1].sent or now - waiting[-1].taken_at >= len(waiting) - _SAMPLES_HELD:
            self._numbered += 1
            waiting.append(_Batch(self._numbered, now))
        batch = waiting[-1]
        add_all(batch.counts, counts)
        if len(waiting) > _SAMPLES_HELD:
            samples = [Sample(series, c.completed, c.failures, []) for series, c in batch.counts.items()]
        batch.samples = samples

    def flush(self) -> None:
        """Write every batch. After a `StoreError`, the rest wait for the next call."""
        while batches := list(islice(self._waiting, _AT_ONCE)):
            for batch in batches:
                batch.sent = True
            self._db.run(
                *(statement for batch in batches for statement in self._write(batch)),
                self._queries("note_batch", worker=self._worker, number=batches[-1].number),
            )
            for _ in batches:
                self._waiting.popleft()

    def _write(self, batch: _Batch) -> list[Statement]:
        # The store dates it by its age, since our own clock may be wrong.
        age = int(self._clock() - batch.taken_at) * SECOND
        own = {
            "id": f"{self._worker}-{batch.number}",
            "worker": self._worker,
            "number": batch.number,
            "age": age,
        }
        return [
            self._queries("add_batch", counts=encode(batch.counts.items()), **own),
            self._queries("add_samples", samples=encode(batch.samples), **own),
        ]
