"""Dead letters in Postgres and SQLite."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap

from seqctl.db.batches import by_weight, in_batches, in_pages, split_by_size
from seqctl.db.database import Database
from seqctl.db.queries import Rows, Statement
from seqctl.imports import SqlLedger
from seqctl.messages.dead import DeadLetter, DeadLetters
from seqctl.messages.rows import mark_requeued
from seqctl.policy.backoff import MAX_DELAY_MS
from seqctl.records import Origin, Scope, sql_id_advice


def spacing(db: Database) -> int:
    """Microseconds between the due times of a batch, which keep it in order.

    Zero under a test's frozen clock, or the later messages would never become due.
    """
    return 0 if db.clock else 1


class SqlDeadLetters(DeadLetters):
    """`rows_db` is the database with the rows that consumers check."""

    ledger: SqlLedger

    def __init__(self, db: Database, rows_db: Database) -> None:
        self.ledger = SqlLedger(db, "dead")
        self._db = db
        self._rows_db = rows_db
        self._queries = db.queries("messages")

    def now(self) -> int:
        return self._db.now()

    def id_advice(self, id: str) -> str:
        return sql_id_advice(id)

    def _batches(self, scope: Scope) -> Iterator[list[int]]:
        """The ids in a scope, in batches whose payloads fit in memory."""

        def sizes(name: str, **params: object) -> Rows:
            return self._db.rows(self._queries(name, queue=scope.queue, **params))

        if scope.numbers is None:
            pages = in_pages(lambda after, limit: sizes("dead_sizes", after=after, limit=limit))
        else:
            pages = in_batches(scope.numbers, lambda ids: sizes("dead_sizes_by_id", ids=ids))
        return (ids for page in pages for ids in split_by_size(page))

    def scan(self, scope: Scope) -> Iterator[Sequence[DeadLetter]]:
        for ids in self._batches(scope):
            yield list(
                starmap(DeadLetter, self._db.rows(self._queries("dead_by_id", ids=ids, queue=scope.queue)))
            )

    def newest(self, limit: int) -> list[DeadLetter]:
        return list(starmap(DeadLetter, self._db.rows(self._queries("newest_dead", limit=limit))))

    def _requeue(self, scope: Scope, step_us: float, to: str | None) -> Iterator[int]:
        mark_requeued(self._rows_db, self, scope)
        done, longest = 0, MAX_DELAY_MS * 1000
        params = {"queue": scope.queue, "to": to, "step": min(step_us, longest), "longest": longest}

        def requeue(numbers: list[int]) -> int:
            nonlocal done
            before = done
            sizes = self._db.rows(self._queries("dead_sizes_by_id", ids=numbers, queue=scope.queue))
            for ids in split_by_size(sizes):  # SQLite numbers the rows in this process's memory
                batch = params | {"ids": ids, "done": done, "spacing": spacing(self._db)}
                done += len(
                    self._db.run(*(self._queries(n, **batch) for n in ("copy_from_dead", "requeue")))[1]
                )
            return done - before

        return in_batches(scope.numbers or (), requeue)

    def remove(self, scope: Scope) -> Iterator[int]:
        return map(len, self._remove(scope, ""))

    def remove_exported(self, scope: Scope) -> Iterator[Sequence[int]]:
        return self._remove(scope, self.ledger.store_id())

    def _remove(self, scope: Scope, mark_as_from: str) -> Iterator[list[int]]:
        def remove(ids: list[int]) -> list[int]:
            delete = self._queries("dead_remove", ids=ids, queue=scope.queue)
            if not mark_as_from:
                return [id for id, _ in self._db.rows(delete)]
            with self._db.transaction() as run:
                gone = [Origin(mark_as_from, id, dead_at // 1000) for id, dead_at in run(delete)[0]]
                run(self.ledger.entering("removed", dict.fromkeys(gone), overwrite=True), commit=True)
            return [origin.number for origin in gone]

        return in_batches(scope.numbers or (), remove)

    def new_ids(self, count: int) -> list[int]:
        """Ids for copies. An id that a dead letter has already is passed over."""
        ids: list[int] = []
        while len(ids) < count:
            reserve = (self._queries(name, count=count) for name in ("reserve_ids", "reserved_ids"))
            ids += [id for (id,) in self._db.run(*reserve)[1]]
        return ids[:count]

    def inserting(self, letters: Iterable[tuple[int, DeadLetter]]) -> Statement:
        rows = [
            (id, d.queue, d.raw.decode(), d.read_count, d.error, d.created_at, d.gave_up_at)
            for id, d in letters
        ]
        return self._queries("dead_restore", letters=rows)

    def restore(self, records: Mapping[Origin, DeadLetter], *, again: bool = False) -> int:
        copies = dict(zip(records, self.new_ids(len(records)), strict=True))
        return self.ledger.import_once(
            copies,
            lambda new: [self.inserting((copies[origin], records[origin]) for origin in new)],
            again=again,
        )

    def edit(self, payloads: Mapping[int, bytes], *, as_of: DeadLetter | None = None) -> int:
        def edit(numbers: list[int]) -> int:
            texts = {number: payloads[number].decode() for number in numbers}
            expected = as_of.raw.hex() if as_of else None  # as hexadecimal, because it may not be valid text
            return len(
                self._db.rows(self._queries("dead_edit", ids=numbers, payloads=texts, expected=expected))
            )

        batches = by_weight(payloads, lambda number: len(payloads[number]), 1000)
        return sum(edit(part) for numbers in batches for part in self._batches(Scope(numbers)))
