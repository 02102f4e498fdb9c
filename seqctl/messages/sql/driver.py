"""Messages in Postgres, SQLite and memory (which is SQLite without a file)."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, starmap
from typing import Any, Self

from seqctl import imports
from seqctl.db import schema
from seqctl.db.batches import by_weight, in_batches, in_pages
from seqctl.db.database import Database, Plan, Wakeups
from seqctl.db.identity import StoreIdentity, read_identity
from seqctl.db.notifications import MESSAGES_CHANNEL
from seqctl.db.parameters import Payloads
from seqctl.db.pauses import Pause, Pauses
from seqctl.db.producer import Producer
from seqctl.db.queries import Statement
from seqctl.messages.attempt import MessageRow
from seqctl.messages.dead import DeadLetter, DeadLetters
from seqctl.messages.driver import Changes, Counts, Driver, Read, Stored
from seqctl.policy.backoff import MAX_DELAY_MS
from seqctl.policy.ids import row_id
from seqctl.records import Scope

_ROWS_PER_STATEMENT = 10_000


def _spacing(db: Database) -> int:
    """Microseconds between the due times of a batch, which keep it in order. A test's clock would not pass them."""
    return 0 if db.clock else 1


class SqlDriver(Driver):
    def __init__(self, db: Database, producer: Producer | None = None) -> None:
        self.db = db
        self.label = db.label
        self.dead = SqlDeadLetters(db)
        self._producer = producer or Producer(db)
        self._queries = db.queries("messages")
        self._reads = {True: self._queries("read")[0], False: self._queries.without_optional("read")}

    def identity(self) -> StoreIdentity:
        return read_identity(self.db)

    def _plan_send(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any) -> Plan[list[str]]:
        params = {"queue": queue, "delay": delay_us, "spacing": _spacing(self.db)}
        params["notify_lock"] = self._producer.notify_lock(MESSAGES_CHANNEL, conn)
        batches = [raws] if len(raws) == 1 else by_weight(raws, len, _ROWS_PER_STATEMENT)
        results = yield [self._queries("send", **params, payloads=Payloads(batch)) for batch in batches]
        return [id for rows in results for id, _ in rows]

    def insert(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any = None) -> list[str]:
        return self._producer.execute(self._plan_send(queue, raws, delay_us, conn), conn)

    async def ainsert(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any) -> list[str]:
        return await self._producer.aexecute(self._plan_send(queue, raws, delay_us, conn), conn)

    def settle_and_read(
        self, changes: Changes, reads: Sequence[Read], *, heed_pauses: bool = True
    ) -> tuple[list[str], list[MessageRow]]:
        lock = [self.db.queries("db")("lock_for_claim")] if reads and heed_pauses else []
        query = self._reads[heed_pauses]
        reading = [
            (query, {"queue": queue, "count": count, "visibility": visibility, "after": after})
            for queue, count, visibility, after in reads
        ]
        _, written, read = self.db.run_groups(lock, self._writes(changes), reading)
        return [id for rows in written for (id,) in rows], list(
            starmap(MessageRow, chain.from_iterable(read))
        )

    def _writes(self, changes: Changes) -> list[Statement]:
        queries, writes = self._queries, []
        if changes.delete:
            writes.append(queries("delete", ids=changes.delete.keys(), tokens=changes.delete))
        if changes.release:
            releases = {id: release._asdict() for id, release in changes.release.items()}
            writes.append(queries("release", ids=releases.keys(), changes=releases))
        if changes.archive:
            deaths = {
                id: {"token": token, "reason": reason} for id, (token, reason) in changes.archive.items()
            }
            writes += [
                queries(name, ids=deaths.keys(), changes=deaths) for name in ("copy_to_dead", "archive")
            ]
        return writes

    def renew(self, held: Mapping[str, int], visibility_us: int) -> set[str]:
        fence = {"ids": held.keys(), "tokens": held}
        _, kept = self.db.run(
            self._queries("renew", **fence, visibility=visibility_us), self._queries("still_held", **fence)
        )
        return {id for (id,) in kept}

    def heads(self, queues: Sequence[str]) -> tuple[int, dict[str, int]]:
        rows = self.db.rows(self._queries("heads", queues=queues))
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

    def listen(self, queues: Collection[str]) -> tuple[Self, Wakeups]:
        db = self.db.separate()
        return type(self)(db), db.listen(MESSAGES_CHANNEL, queues)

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
            params |= {"step": min(step_us, longest), "longest": longest, "spacing": _spacing(self._db)}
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
            texts = {number: payloads[number].decode() for number in numbers}
            return len(self._db.rows(self._queries("dead_edit", ids=numbers, payloads=texts)))

        return sum(in_batches(list(payloads), edit))
