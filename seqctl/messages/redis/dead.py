"""Dead letters in Redis: one list for each queue, read and edited in short steps."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from hashlib import sha1
from heapq import nlargest
from typing import Any
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from seqctl.db.batches import MAX_BYTES, BatchSize
from seqctl.db.database import Database, to_json
from seqctl.errors import InvalidInputError, StoreError
from seqctl.messages.dead import DeadLetter, DeadLetters
from seqctl.messages.redis.client import RedisClient
from seqctl.messages.redis.ledger import RedisLedger, field_of
from seqctl.messages.rows import mark_requeued
from seqctl.policy.backoff import MAX_DELAY_MS
from seqctl.policy.ids import NumberSet, digest, number_of
from seqctl.policy.units import format_time, parse_time
from seqctl.records import Origin, Scope

Action = tuple[Any, ...]  # a letter of the dead_edit script, then its values

_BATCH = 2000
_KEEP: Action = ("k",)


class _Entry(msgspec.Struct, gc=False):
    id: str | int
    created_at: str | int | None = None
    dead_at: str | int | None = None
    payload: msgspec.Raw = msgspec.Raw(b"null")
    read_ct: int | None = 0
    reason: str | None = None


_decode = msgspec.json.Decoder(_Entry).decode


def _time(value: str | int | None) -> int:
    """ISO 8601 by the format, but scripts that fill these lists also write epoch milliseconds, or nothing."""
    return parse_time(value) if isinstance(value, str) else max(0, min(value or 0, 2**43)) * 1000


def parse_letter(queue: str, raw: bytes) -> DeadLetter:
    try:
        entry = _decode(raw)
        id, times = str(entry.id), (_time(entry.created_at), _time(entry.dead_at))
        return DeadLetter(
            number_of(id), id, queue, bytes(entry.payload), entry.reason, *times, entry.read_ct or 0
        )
    except (ValueError, RecursionError):
        text = raw.decode(errors="backslashreplace")
        id = f"corrupt-{digest(text):x}"
        return DeadLetter(
            number_of(id), id, queue, to_json(text), "corrupt: not a dead letter's JSON", 0, 0, 0
        )


def _entry(letter: DeadLetter, id: str, raw: bytes) -> bytes:
    return to_json(
        {
            "id": id,
            "queue": letter.queue,
            "payload": msgspec.Raw(raw),
            "read_ct": letter.read_count,
            "reason": letter.error,
            "created_at": format_time(letter.created_at),
            "dead_at": format_time(letter.gave_up_at or 0),
        }
    )


def next_count(last: int) -> int:
    """How many entries to ask for next. A script reads some beyond its budget, so ask for few while they are large."""
    return min(_BATCH, 2 * last)


def _lengths(steps: Generator[list[int], None, None]) -> Iterator[int]:
    with closing(steps):  # so that stopping early frees the lock at once
        yield from map(len, steps)


def id_advice(id: str) -> str:
    short = id.isascii() and id.isdigit() and len(id) < 16
    return "\nIds in Redis have 16 digits. A shorter one is from a database." if short else ""


class RedisDeadLetters(DeadLetters):
    """`rows_db` is the database with the rows that consumers check, if one is set."""

    ledger: RedisLedger

    def __init__(self, client: RedisClient, ledger: RedisLedger, rows_db: Database | None) -> None:
        self._client = client
        self.ledger = ledger
        self._rows_db = rows_db

    def id_advice(self, id: str) -> str:
        return id_advice(id)

    def now(self) -> int:
        return self._client.now()

    def _queues(self, scope: Scope) -> list[str]:
        return [scope.queue] if scope.queue else self._client.queue_names()

    def scan(self, scope: Scope) -> Iterator[Sequence[DeadLetter]]:
        wanted = None if scope.numbers is None else NumberSet(scope.numbers)
        left = len(scope.numbers or ())
        for queue in self._queues(scope):
            for page in self._pages(queue):
                found = page if wanted is None else [letter for letter in page if letter.number in wanted]
                yield found
                if wanted is not None and (left := left - len(found)) <= 0:
                    return

    def _pages(self, queue: str) -> Iterator[list[DeadLetter]]:
        batch, seen = BatchSize(_BATCH), NumberSet()
        start, known_taken, overlapping, most = 0, None, False, _BATCH
        while True:
            asked = (queue, start, min(batch.size, most), MAX_BYTES)
            taken, entries = batch.timed(lambda given: self._client.script("dead_page", *given), asked)
            if start and known_taken is not None and taken != known_taken:
                # Someone took entries out and the rest moved up: step back, so that none is missed.
                start, known_taken, overlapping = max(0, start - abs(taken - known_taken)), taken, True
                continue
            if not entries:
                return
            start, known_taken, most = start + len(entries), taken, next_count(len(entries))
            page = [parse_letter(queue, raw) for raw in entries]
            if overlapping:
                page = [letter for letter in page if letter.number not in seen]
            for letter in page:
                seen.add(letter.number)
            yield page

    def newest(self, limit: int) -> list[DeadLetter]:
        letters = (
            replace(parse_letter(queue, entry), raw=b"null")
            for queue in self._client.queue_names()
            for entry in self._client.script("dead_tail", queue, limit, MAX_BYTES)
        )
        return nlargest(limit, letters, key=lambda letter: letter.gave_up_at or 0)

    def _requeue(self, scope: Scope, step_us: float, to: str | None) -> Iterator[int]:
        def requeue(letter: DeadLetter, done: int) -> Action:
            return "q", letter.raw, int(min(done * step_us / 1000, MAX_DELAY_MS))

        if self._rows_db:
            mark_requeued(self._rows_db, self, scope)
        else:
            self._refuse_if_rows_failed(scope)
        return _lengths(self._rewrite(scope, requeue, to))

    def _refuse_if_rows_failed(self, scope: Scope) -> None:
        with self._client.errors():
            queues = sorted(name.decode() for name in self._client.redis.smembers("seqctl:fails_rows"))
        for queue in queues:
            if scope.queue in (None, queue) and any(self.scan(scope._replace(queue=queue))):
                raise InvalidInputError(
                    f"The consumer of {queue} marks rows as failed, and would drop these as stale. "
                    "Set SEQ_DB_DSN too, so that the rows are reopened. Nothing changed."
                )

    def remove(self, scope: Scope) -> Iterator[int]:
        return _lengths(self._rewrite(scope, lambda letter, done: ("d",)))

    def remove_exported(self, scope: Scope) -> Iterator[Sequence[int]]:
        here = self.ledger.store_id()
        return self._rewrite(scope, lambda letter, done: ("x", here, field_of(letter.origin(here))))

    def edit(self, payloads: Mapping[int, bytes], *, as_of: DeadLetter | None = None) -> int:
        def replace(letter: DeadLetter, done: int) -> Action:
            if as_of and letter != as_of:
                return _KEEP
            return "e", _entry(letter, letter.id, payloads[letter.number])

        return sum(map(len, self._rewrite(Scope(list(payloads), as_of.queue if as_of else None), replace)))

    def _rewrite(
        self, scope: Scope, act: Callable[[DeadLetter, int], Action], to: str | None = None
    ) -> Generator[list[int], None, None]:
        """Pass once over each list, and yield the numbers that each step changed.

        The script checks the entries that it edits, so the lock is needed only to keep two passes from mixing.
        """
        wanted, total, done = NumberSet(scope.numbers or ()), len(scope.numbers or ()), 0
        holder, batch, most = uuid4().hex, BatchSize(_BATCH), _BATCH
        for queue in self._queues(scope):
            try:
                left = self._rejoin(queue, holder)  # a killed editor may have left the list in two parts
                while left > 0 and done < total:
                    if not self._lock(queue, holder):
                        # Another editor took a turn while this one stalled.
                        left = self._rejoin(queue, holder)
                    entries = self._client.script("dead_front", queue, min(batch.size, most, left), MAX_BYTES)
                    if not entries:
                        break
                    actions, most = "", next_count(len(entries))
                    changed: list[int] = []
                    values: list[Any] = []
                    for letter in (parse_letter(queue, raw) for raw in entries):
                        action = act(letter, done + len(changed)) if letter.number in wanted else _KEEP
                        actions += action[0]
                        values += action[1:]
                        if action is not _KEEP:
                            changed.append(letter.number)
                    check = sha1(b"".join(entries), usedforsecurity=False).hexdigest()
                    arguments = (queue, check, actions, to or queue, *values)
                    if batch.timed(lambda given: self._client.script("dead_edit", *given), arguments):
                        left, done = left - len(entries), done + len(changed)
                        yield changed
            finally:
                with suppress(StoreError):  # readers see both parts, and the next editor joins them
                    self._rejoin(queue, holder)
                    self._client.script("dead_lock", queue, holder, 0)

    def _lock(self, queue: str, holder: str) -> bool:
        """Take or extend the lock. Returns whether it has been ours all along."""
        while not (state := self._client.script("dead_lock", queue, holder, 1)):
            time.sleep(0.05)
        return bool(state == 1)

    def _rejoin(self, queue: str, holder: str) -> int:
        """Put the two parts of a list together again. Returns its length."""
        batch = BatchSize(_BATCH)
        self._lock(queue, holder)
        while batch.timed(lambda size: self._client.script("dead_rejoin", queue, size), batch.size):
            self._lock(queue, holder)
        with self._client.errors():
            return int(self._client.redis.llen(f"oseq:dead:{queue}"))

    def restore(self, records: Mapping[Origin, DeadLetter], *, again: bool = False) -> int:
        return self.add([(letter, [origin]) for origin, letter in records.items()], again=again)

    def add(
        self, letters: Sequence[tuple[DeadLetter, Sequence[Origin]]], *, again: bool, batch: str = ""
    ) -> int:
        """Store copies under ids from the messages' counter. `batch` is given by a move."""
        self.ledger.store_id()  # an id that is given later would count these among the messages of 0.1.0
        with self._client.errors():
            first = self._client.redis.incrby("oseq:next_id", len(letters)) - len(letters) + 1
        values: list[Any] = []
        for number, (letter, origins) in enumerate(letters, first):
            fields = to_json([(origin.store, field_of(origin)) for origin in origins])
            values += letter.queue, _entry(letter, f"{number:016d}", letter.raw), number, fields
        return int(self._client.script("dead_restore", batch, int(again), *values))
