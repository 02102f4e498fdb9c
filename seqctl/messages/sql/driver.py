"""Messages in Postgres, SQLite and memory (which is SQLite without a file)."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, starmap
from operator import attrgetter
from typing import Any, Self

from seqctl.db import schema
from seqctl.db.adapters import PreparedInsert
from seqctl.db.batches import by_weight, in_pages, split_by_size
from seqctl.db.database import Database, Plan, Wakeups
from seqctl.db.file_loads import Batches, FileLoad, OneTransactionLoad, SqlLoad
from seqctl.db.identity import StoreIdentity, read_identity
from seqctl.db.notifications import MESSAGES_CHANNEL
from seqctl.db.parameters import Payloads
from seqctl.db.pauses import Pause, Pauses
from seqctl.db.producer import Producer
from seqctl.db.queries import Rows, Statement
from seqctl.messages.attempt import MessageRow
from seqctl.messages.driver import MOST_HIDDEN, Changes, Counts, Driver, Read, Stored
from seqctl.messages.sql.dead import SqlDeadLetters, spacing
from seqctl.messages.sql.moves import SqlMoves
from seqctl.messages.sql.notes import SqlNotes
from seqctl.policy.ids import row_id

_ROWS_PER_STATEMENT = 10_000
_is_noted = attrgetter("noted")


class SqlDriver(Driver):
    """`rows_db` is the database with the rows that consumers check, if that is another."""

    dead: SqlDeadLetters
    notes: SqlNotes

    def __init__(
        self, db: Database, producer: Producer | None = None, rows_db: Database | None = None
    ) -> None:
        self.db = db
        self.label = db.label
        self.dead = SqlDeadLetters(db, rows_db or db)
        self.notes = SqlNotes(db)
        self.moves = SqlMoves(db, self.dead, self.notes)
        self._producer = producer or Producer(db, "messages")
        self._queries = db.queries("messages")
        self._lock = [db.queries("db")("lock_for_claim")]

    def identity(self) -> StoreIdentity:
        return read_identity(self.db)

    def _plan_send(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any) -> Plan[list[str]]:
        params = {
            "queue": queue,
            "delay": delay_us,
            "notify_lock": self._producer.notify_locks[conn is not None],
        }
        if len(raws) == 1:
            (((id, _),),) = yield [self._queries("send_one", **params, payload=raws[0].decode())]
            return [id]
        results = yield [
            self._queries("send", **params, spacing=spacing(self.db), payloads=Payloads(batch))
            for batch in by_weight(raws, len, _ROWS_PER_STATEMENT)
        ]
        return [id for rows in results for id, _ in rows]

    def insert(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any = None) -> list[str]:
        return self._producer.execute(self._plan_send(queue, raws, delay_us, conn), conn)

    async def ainsert(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any) -> list[str]:
        return await self._producer.aexecute(self._plan_send(queue, raws, delay_us, conn), conn)

    def prepare_insert(self, queue: str, delay_us: int, kind: type) -> PreparedInsert | None:
        return self._producer.prepare(self._plan_send(queue, [b""], delay_us, kind), kind)

    def send_file(self, queue: str, batches: Batches, delay_us: int) -> FileLoad:
        def sending(raws: list[bytes]) -> Plan[list[str]]:
            return self._plan_send(queue, raws, delay_us, None)

        if self.dead.ledger.exists():
            return SqlLoad(self.db, batches, (queue, delay_us), sending)
        return OneTransactionLoad(self.db, batches, sending)

    def settle_and_read(
        self, changes: Changes, reads: Sequence[Read], *, heed_pauses: bool = True
    ) -> tuple[list[str], list[MessageRow]]:
        lock = self._lock if reads and heed_pauses else []
        query = self._queries.variant("read", optional=heed_pauses)
        reading = [
            (
                query,
                {
                    "queue": queue,
                    "count": count,
                    "visibility": visibility,
                    "after": after,
                    "unnoted": unnoted,
                },
            )
            for queue, count, visibility, unnoted, after in reads
        ]
        before, writes, after = self._writes(changes)
        _, written, _, read = self.db.run_groups(lock + before, writes, after, reading)
        changed = [id for rows in written for (id,) in rows]
        messages = list(starmap(MessageRow, chain.from_iterable(read)))
        return changed, self.notes.count_reads(messages) if any(map(_is_noted, messages)) else messages

    def _writes(self, changes: Changes) -> tuple[list[Statement], list[Statement], list[Statement]]:
        """The statements that change messages, between those that keep their notes."""
        queries, before, writes = self._queries, [], []
        ended = [*changes.noted, *changes.archive]
        if changes.delete:
            writes.append(queries("delete", ids=changes.delete.keys(), tokens=changes.delete))
        if changes.release:
            releases = {id: release._asdict() for id, release in changes.release.items()}
            before = self.notes.releasing(releases)
            ended += [id for id, release in changes.release.items() if release.give_back]
            writes.append(queries("release", ids=releases.keys(), changes=releases))
        if changes.archive:
            deaths = {
                id: {"token": token, "reason": reason} for id, (token, reason) in changes.archive.items()
            }
            writes += [
                queries(name, ids=deaths.keys(), changes=deaths) for name in ("copy_to_dead", "archive")
            ]
        return before, writes, self.notes.forgetting(ended) if ended else []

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
        discard = self._queries("discard", ids=list(map(int, ids)))
        return len(self.db.run(discard, *self.notes.forgetting(ids))[0])

    def counts(self) -> dict[str, Counts]:
        live, dead = self.db.run(self._queries("counts"), self._queries("dead_counts"))
        retrying, held = self.notes.counts(MOST_HIDDEN)
        counts = {
            queue: Counts(
                depth=hidden + ready,
                ready=ready,
                oldest_ms=max(0, age // 1000) if ready else None,
                retrying=None if retrying is None else min(retrying.get(queue, 0), hidden + ready),
                held=min(held.get(queue, 0), hidden),
            )
            for queue, hidden, ready, age in live
        }
        return counts | {queue: counts.get(queue, Counts())._replace(dead=count) for queue, count in dead}

    def queues(self) -> list[str]:
        return [queue for (queue,) in self.db.rows(self._queries("queues"))]

    def find_pages(self, ids: Sequence[str]) -> Iterator[list[Stored]]:
        numbers = list(map(int, self.normalize_ids(ids)))
        sizes: dict[int, int] = dict(self.db.rows(self._queries("message_sizes_by_id", ids=numbers)))
        return map(
            self._load, split_by_size([(id, sizes[id]) for id in dict.fromkeys(numbers) if id in sizes])
        )

    def count_ahead(self, message: Stored, most: int) -> int:
        counting = self._queries("count_ahead", queue=message.queue, id=int(message.id), limit=most)
        return int(self.db.rows(counting)[0][0])

    def _load(self, ids: list[int]) -> list[Stored]:
        """In the order of `ids`, without those that have gone."""
        found = {row[0]: Stored(*row) for row in self.db.rows(self._queries("messages_by_id", ids=ids))}
        return [found[id] for id in map(str, ids) if id in found]

    def peek_pages(self, queue: str, limit: int) -> Iterator[list[Stored]]:
        return map(
            self._load, split_by_size(self.db.rows(self._queries("peek_sizes", queue=queue, limit=limit)))
        )

    def _sizes(self, queue: str) -> Iterator[Rows]:
        return in_pages(
            lambda after, limit: self.db.rows(
                self._queries("message_sizes", queue=queue, after=after, limit=limit)
            )
        )

    def scan_ids(self, queue: str) -> Iterator[list[str]]:
        return ([str(id) for id, size in page if size is not None] for page in self._sizes(queue))

    def scan(self, queue: str) -> Iterator[list[Stored]]:
        return (self._load(ids) for page in self._sizes(queue) for ids in split_by_size(page))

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
