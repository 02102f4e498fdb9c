"""Messages in Postgres, SQLite and memory (which is SQLite without a file)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, starmap
from typing import Any, Self

from seqctl import imports
from seqctl.db import adapters, schema
from seqctl.db.batches import in_batches, in_pages
from seqctl.db.database import Database, Plan, Wakeups
from seqctl.db.pauses import Pause, Pauses
from seqctl.db.queries import Statement
from seqctl.message import Message
from seqctl.messages.dead import DeadLetter, DeadLetters
from seqctl.messages.driver import Changes, Counts, Driver, Read, Stored
from seqctl.policy.backoff import MAX_DELAY_MS
from seqctl.policy.ids import row_id
from seqctl.records import Scope


class SqlDriver(Driver):
    def __init__(self, db: Database, *, joins_transactions: bool = True) -> None:
        self.db = db
        self.label = db.label
        self.dead = SqlDeadLetters(db)
        self._joins_transactions = joins_transactions
        self._queries = db.queries("messages")

    def _sending(self, queue: str, raws: Sequence[bytes], delay_us: int) -> Plan[list[str]]:
        query, params = self._queries("send", queue=queue, delay=delay_us)
        results = yield query.with_payloads(raws, params)
        return [row[0] for rows in results for row in rows]

    def insert(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any = None) -> list[str]:
        plan = self._sending(queue, raws, delay_us)
        if conn is not None and self._joins_transactions:
            return adapters.execute(self.db, plan, conn)
        return self.db.execute(plan)

    async def ainsert(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any) -> list[str]:
        if conn is not None and self._joins_transactions:
            return await adapters.aexecute(self.db, self._sending(queue, raws, delay_us), conn)
        return await super().ainsert(queue, raws, delay_us, None)

    def exchange(
        self, changes: Changes, reads: Sequence[Read], *, heed_pauses: bool = True
    ) -> tuple[list[str], list[Message]]:
        queries = self._queries
        statements: list[Statement] = []
        if reads and heed_pauses:
            statements.append(self.db.queries("db")("allow_claims"))
        first_change = len(statements)
        if changes.delete:
            statements.append(queries("delete", held=changes.delete))
        if changes.release:
            batch = {id: tuple(map(int, release)) for id, release in changes.release.items()}
            statements.append(queries("release", batch=batch))
        if changes.archive:
            statements += [queries(name, batch=changes.archive) for name in ("copy_to_dead", "archive")]
        first_read = len(statements)
        query = queries.compose(
            ("read", heed_pauses), "read", lambda: {} if heed_pauses else {"unpaused": ""}
        )
        statements += [
            (query, {"queue": queue, "count": count, "visibility": visibility, "after": after})
            for queue, count, visibility, after in reads
        ]
        results = self.db.run(*statements)
        changed = [row[0] for rows in results[first_change:first_read] for row in rows]
        return changed, list(starmap(Message, chain.from_iterable(results[first_read:])))

    def renew(self, held: Mapping[str, int], visibility_us: int) -> set[str]:
        renew = self._queries("renew", held=held, visibility=visibility_us)
        return {id for (id,) in self.db.run(renew, self._queries("still_held", held=held))[1]}

    def heads(self, queues: Sequence[str]) -> tuple[int, dict[str, int]]:
        rows = self.db.rows(self._queries("heads", queues=[[queue] for queue in queues]))
        return rows[0][0] if rows else 0, {queue: head for _, queue, head in rows if head is not None}

    def normalize_ids(self, ids: Iterable[str]) -> list[str]:
        return [str(number) for number in map(row_id, ids) if number is not None]

    def discard(self, ids: Sequence[str]) -> int:
        return len(self.db.rows(self._queries("discard", ids=list(map(int, ids)))))

    def counts(self) -> dict[str, Counts]:
        live, dead = self.db.run(self._queries("counts"), self._queries("dead_counts"))
        counts = {
            queue: Counts(hidden + ready, ready, max(0, age // 1000) if ready else None)
            for queue, hidden, ready, age in live
        }
        return counts | {queue: counts.get(queue, Counts())._replace(dead=count) for queue, count in dead}

    def queues(self) -> list[str]:
        return [queue for (queue,) in self.db.rows(self._queries("queues"))]

    def peek(self, queue: str, limit: int) -> list[Stored]:
        return list(starmap(Stored, self.db.rows(self._queries("peek", queue=queue, limit=limit))))

    def scan(self, queue: str) -> Iterator[list[Stored]]:
        def fetch(after: int, limit: int) -> list[Stored]:
            return list(
                starmap(Stored, self.db.rows(self._queries("scan", queue=queue, after=after, limit=limit)))
            )

        pages = in_pages(fetch, lambda message: int(message.id))
        return (page if page[-1].queue == queue else page[:-1] for page in pages)

    def restore(self, messages: Sequence[Stored]) -> None:
        # Two microseconds apart, as ties have no order on Postgres, and never later than they were due.
        rows = [
            (m.queue, m.raw.decode(), m.read_count, m.due_in_us - 2 * (len(messages) - index), m.created_at)
            for index, m in enumerate(messages)
        ]
        self.db.run(self._queries("restore", messages=rows))

    def pause(self, queue: str, for_ms: float | None, reason: str | None) -> None:
        Pauses(self.db).pause(queue, for_ms, reason)

    def resume(self, queue: str) -> bool:
        return Pauses(self.db).resume(queue)

    def pauses(self) -> dict[str, Pause]:
        return Pauses(self.db).all() if schema.inspect(self.db, partly=True).version else {}

    def listen(self) -> tuple[Self, Wakeups]:
        db = self.db.separate()
        return type(self)(db), db.listen("seqctl_messages")

    def close(self) -> None:
        self.db.close()


class SqlDeadLetters(DeadLetters):
    def __init__(self, db: Database) -> None:
        self._db = db
        self._queries = db.queries("messages")

    def now(self) -> int:
        return self._db.now()

    def scan(self, scope: Scope) -> Iterator[Sequence[DeadLetter]]:
        def fetch(name: str, **params: Any) -> list[DeadLetter]:
            return list(starmap(DeadLetter, self._db.rows(self._queries(name, queue=scope.queue, **params))))

        if scope.numbers is not None:
            return in_batches(scope.numbers, lambda ids: fetch("dead_by_id", ids=ids))
        pages = in_pages(
            lambda after, limit: fetch("dead_page", after=after, limit=limit), lambda d: d.number
        )
        return (page if scope.queue in (None, page[-1].queue) else page[:-1] for page in pages)

    def _requeue(self, scope: Scope, step_us: float, to: str | None) -> Iterator[int]:
        done, longest = 0, MAX_DELAY_MS * 1000

        def requeue(ids: list[int]) -> int:
            params: dict[str, Any] = {"ids": ids, "queue": scope.queue, "to": to, "done": done}
            params |= {"step": min(step_us, longest), "longest": longest}
            return len(
                self._db.run(*(self._queries(name, **params) for name in ("copy_from_dead", "requeue")))[1]
            )

        for count in in_batches(scope.numbers or (), requeue):
            done += count
            yield count

    def remove(self, scope: Scope) -> Iterator[int]:
        has_ledger = schema.inspect(self._db, partly=True).version
        names = ("forget_imports", "dead_remove") if has_ledger else ("dead_remove",)

        def remove(ids: list[int]) -> int:
            return len(self._db.run(*(self._queries(name, ids=ids, queue=scope.queue) for name in names))[-1])

        return in_batches(scope.numbers or (), remove)

    def restore(self, records: Sequence[DeadLetter], *, once: bool) -> int:
        def store(letters: Sequence[DeadLetter]) -> list[Statement]:
            rows = [
                (id, d.queue, d.raw.decode(), d.read_count, d.error, d.created_at, d.gave_up_at)
                for d, id in zip(letters, self._copy_ids, strict=False)
            ]
            return [self._queries("dead_restore", letters=rows)]

        return imports.store_once(self._db, "dead", records, store, once=once)

    def remember(self, records: Sequence[DeadLetter]) -> None:
        imports.remember(self._db, "dead", records)

    def edit(self, payloads: Mapping[int, bytes]) -> int:
        def edit(numbers: list[int]) -> int:
            batch = {number: [payloads[number].decode()] for number in numbers}
            return len(self._db.rows(self._queries("dead_edit", batch=batch)))

        return sum(in_batches(list(payloads), edit))
