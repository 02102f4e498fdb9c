"""Postgres or SQLite as the source or the target of a move."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from uuid import uuid4

from seqctl.db.batches import BatchSize, in_pages, split_by_size
from seqctl.db.database import Database
from seqctl.db.queries import Rows
from seqctl.messages.dead import DeadLetter
from seqctl.messages.moves import BATCH_SIZE, Moves, MovingMessage, OutgoingBatch, Target
from seqctl.messages.sql.dead import SqlDeadLetters
from seqctl.messages.sql.notes import SqlNotes
from seqctl.records import Origin


class SqlMoves(Moves):
    def __init__(self, db: Database, dead: SqlDeadLetters, notes: SqlNotes) -> None:
        self._notes = notes
        self._db = db
        self._dead = dead
        self._queries = db.queries("messages")

    def _take(self, kind: str, ids: list[int], target: Target, **params: Any) -> tuple[str, int]:
        """Returns the batch, and its size: workers and other moves may have had some of these ids first."""
        batch = uuid4().hex
        params |= {"ids": ids, "batch": batch, "target_id": target.id, "target_label": target.label}
        statements = (self._queries(name, **params) for name in (f"copy_{kind}_to_outbox", f"take_{kind}"))
        forgetting = self._notes.forgetting(ids) if kind == "messages" else []
        return batch, len(self._db.run(*statements, *forgetting)[1])

    def take_messages(self, queue: str, target: Target, most: int, *, in_flight: bool) -> Iterator[str]:
        def sizes(limit: int) -> Rows:
            return self._db.rows(
                self._queries("movable_sizes", queue=queue, limit=limit, in_flight=in_flight)
            )

        page_size = BatchSize(BATCH_SIZE)
        while most > 0 and (page := page_size.timed(sizes, min(page_size.size, most))):
            for ids in split_by_size(page):
                batch, taken = self._take("messages", ids, target, in_flight=in_flight)
                most -= taken
                if taken:
                    yield batch

    def take_dead_letters(self, counts: Mapping[str, int], target: Target) -> Iterator[str]:
        def sizes(after: int, limit: int) -> Rows:
            return self._db.rows(
                self._queries("dead_sizes_in_queues", queues=list(counts), after=after, limit=limit)
            )

        most = sum(counts.values())
        for ids in (ids for page in in_pages(sizes) for ids in split_by_size(page)):
            batch, taken = self._take("dead", ids, target)
            if taken:
                yield batch
            if (most := most - taken) <= 0:
                return

    def outbox(self) -> list[OutgoingBatch]:
        rows = self._db.rows(self._queries("outbox")) if self._dead.ledger.exists() else []
        return [OutgoingBatch(batch, Target(id, label), size, at) for batch, id, label, size, at in rows]

    def load(self, batch: str) -> tuple[list[MovingMessage], list[DeadLetter]]:
        messages, letters = [], []
        rows = self._db.rows(self._queries("load_batch", batch=batch))
        for id, queue, raw, reads, created_at, visible_at, dead_at, reason in rows:
            if dead_at is None:
                messages.append(MovingMessage(str(id), queue, raw, reads, visible_at, created_at))
            else:
                letters.append(DeadLetter(id, str(id), queue, raw, reason, created_at, dead_at, reads))
        return sorted(messages, key=lambda message: message.visible_at), letters

    def finish(self, batch: str) -> int:
        return len(self._db.rows(self._queries("finish_batch", batch=batch)))

    def receive(
        self,
        batch: str,
        messages: Sequence[MovingMessage],
        letters: Sequence[tuple[DeadLetter, Sequence[Origin]]],
    ) -> None:
        statements = []
        if messages:
            rows = [(m.queue, m.raw.decode(), m.read_count, m.visible_at, m.created_at) for m in messages]
            statements.append(self._queries("receive_messages", messages=rows))
        if letters:
            numbered = list(zip(self._dead.new_ids(len(letters)), letters, strict=True))
            copies = {origin: id for id, (_, origins) in numbered for origin in origins}
            statements.append(self._dead.inserting((id, letter) for id, (letter, _) in numbered))
            statements.append(self._dead.ledger.entering("moved", copies, overwrite=True))
        with self._db.transaction() as run:
            is_new = run(self._queries("mark_received", batch=batch))[0]
            run(*(statements if is_new else ()), commit=True)

    def has_received(self, batch: str) -> bool:
        return bool(self._db.rows(self._queries("has_received", batch=batch)))
