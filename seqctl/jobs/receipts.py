"""Reading what finished jobs have left: their receipts, and the results that their types keep."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import merge
from itertools import chain, cycle, groupby, starmap
from operator import attrgetter
from typing import Any

from seqctl.db.batches import BatchSize, in_batches, split_by_size
from seqctl.db.database import Database
from seqctl.db.queries import Rows
from seqctl.jobs.record import FINISHED, JobRecord
from seqctl.policy import payloads
from seqctl.policy.units import format_time
from seqctl.records import Scope

_BLOCK = 64  # ids in each, as in the SQL
_BLOCKS_AT_ONCE = 64
_NUMBER = attrgetter("number")


class Receipt(JobRecord):
    """A finished job. It has a payload and a result only if it has `kept_until`."""

    finished_at: int = 0
    process: str | None = None
    kept_until: int | None = None
    result: str | None = None  # JSON
    result_error: str | None = None

    @property
    def state(self) -> str:
        return self.stored_state

    @property
    def last_event_at(self) -> int:
        return self.finished_at

    def as_json(self) -> dict[str, Any]:
        """The keys of a stored job, null for what a receipt does not keep, and some of its own."""
        return super().as_json() | {
            **dict.fromkeys(("run_at", "priority", "requires_network")),
            "finished_at": format_time(self.finished_at),
            "process": self.process,
            "kept_until": self.kept_until and format_time(self.kept_until),
            "result": self.result and payloads.readable(self.result.encode()),
            "result_error": self.result_error,
        }


def _receipt(
    id: int,
    outcome: str,
    queue: str,
    type: str,
    worker: str | None,
    process: str | None,
    finished_at: int,
    failures: int,
    created_at: int,
    started_at: int | None,
    kept_until: int | None = None,
    raw: bytes = b"null",
    result: str | None = None,
    result_error: str | None = None,
) -> Receipt:
    """The arguments are the columns of the statement `results`."""
    return Receipt(
        number=id,
        id=str(id),
        queue=queue,
        raw=raw,
        error=None,
        created_at=created_at,
        gave_up_at=None,
        type=type,
        stored_state=outcome,
        attempts=failures + (outcome == "completed"),
        run_at=created_at,
        priority=0,
        requires_network=True,
        order_key=None,
        dedupe_key=None,
        external_id=None,
        expires_at=None,
        progress=None,
        overrides=None,
        history=None,
        started_at=started_at,
        worker=worker,
        finished_at=finished_at,
        process=process,
        kept_until=kept_until,
        result=result,
        result_error=result_error,
    )


def _unpacked(rows: Rows, only_type: str | None, wanted: set[int] | None = None) -> list[Receipt]:
    """The receipts in these rows, by id."""
    found = []
    for outcome, queue, worker, process, at, *texts in rows:
        types, *arrays = map(payloads.decode, texts)
        for type, id, failures, created_ago, started_ago in zip(cycle(types), *arrays):
            if (wanted is None or id in wanted) and only_type in (None, type):
                times = at - created_ago, None if started_ago is None else at - started_ago
                found.append(_receipt(id, outcome, queue, type, worker, process, at, failures, *times))
    return sorted(found, key=_NUMBER)


def in_pages_back(fetch: Callable[[int, int], Rows]) -> Iterator[Rows]:
    """Like `in_pages`, from the highest id down. `fetch(before, limit)` returns the next rows in that order."""
    batch, before = BatchSize(), 2**63 - 1
    while page := batch.timed(lambda start: fetch(start, batch.size), before):
        before = page[-1][0]
        yield page


def first_of_each(*sources: Iterable[JobRecord], reverse: bool = False) -> Iterator[JobRecord]:
    """Merge records that are in the order of their ids. Where sources share an id, the earliest source wins."""
    return (next(same) for _, same in groupby(merge(*sources, key=_NUMBER, reverse=reverse), _NUMBER))


class Receipts:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._queries = db.queries("jobs")

    def scan(self, scope: Scope) -> Iterator[JobRecord]:
        """By id, from the highest down unless ids are given. A state that is not a finished one means all three."""
        if scope.numbers is not None:
            return chain.from_iterable(in_batches(sorted(scope.numbers), lambda ids: self._find(scope, ids)))
        results = self._results(scope, chain.from_iterable(self._pages("result_sizes", scope)), reverse=True)
        return (
            results
            if scope.needs_content
            else first_of_each(results, self._all_receipts(scope), reverse=True)
        )

    def _pages(self, name: str, scope: Scope) -> Iterator[Rows]:
        return in_pages_back(lambda before, limit: self._rows(name, scope, before=before, limit=limit))

    def _rows(self, name: str, scope: Scope, **params: Any) -> Rows:
        outcomes = [scope.state] if scope.state in FINISHED else FINISHED
        params |= {"outcomes": outcomes, "queue": scope.queue, "type": scope.type, "since": scope.since}
        return self._db.rows(self._queries(name, **params))

    def _find(self, scope: Scope, ids: Sequence[int]) -> Iterator[JobRecord]:
        receipts = _unpacked(
            self._rows("receipts", scope, blocks=list({id // _BLOCK for id in ids})), scope.type, set(ids)
        )
        return first_of_each(self._results(scope, self._rows("result_sizes_by_id", scope, ids=ids)), receipts)

    def _results(
        self, scope: Scope, sizes: Iterable[tuple[Any, ...]], *, reverse: bool = False
    ) -> Iterator[Receipt]:
        for ids in split_by_size((id, size + 2048) for id, size in sizes):  # so at most 1,024 at once
            yield from starmap(_receipt, sorted(self._rows("results", scope, ids=ids), reverse=reverse))

    def _all_receipts(self, scope: Scope) -> Iterator[Receipt]:
        for page in self._pages("receipt_blocks", scope):
            blocks = sorted({block for (block,) in page}, reverse=True)
            for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
                rows = self._rows("receipts", scope, blocks=blocks[start : start + _BLOCKS_AT_ONCE])
                yield from reversed(_unpacked(rows, scope.type))
