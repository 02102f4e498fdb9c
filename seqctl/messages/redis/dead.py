"""Dead letters in Redis: one list for each queue, read and edited in short steps."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha1
from typing import Any
from uuid import uuid4

import msgspec

from seqctl.db.batches import BatchSize
from seqctl.db.database import to_json
from seqctl.errors import StoreError
from seqctl.messages.dead import DeadLetter, DeadLetters
from seqctl.messages.redis.client import RedisClient
from seqctl.policy.backoff import MAX_DELAY_MS
from seqctl.policy.ids import NumberSet, digest, number_of
from seqctl.policy.units import format_time, parse_time
from seqctl.records import Scope

Action = tuple[Any, ...]  # a letter of the dead_edit script, then its values

_BATCH = 2000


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


def _letter(queue: str, raw: bytes) -> DeadLetter:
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


def _mark(letter: DeadLetter) -> str:
    """Its member of the set seqctl:imports."""
    return "{} {}".format(*letter.fingerprint)


class RedisDeadLetters(DeadLetters):
    def __init__(self, client: RedisClient) -> None:
        self._client = client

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
        start, known_taken, overlapping = 0, None, False
        while True:
            taken, entries = batch.timed(
                lambda at: self._client.script("dead_page", queue, at, batch.size), start
            )
            if start and known_taken is not None and taken != known_taken:
                # Someone took entries out and the rest moved up: step back, so that none is missed.
                start, known_taken, overlapping = max(0, start - abs(taken - known_taken)), taken, True
                continue
            if not entries:
                return
            start, known_taken = start + len(entries), taken
            page = [_letter(queue, raw) for raw in entries]
            if overlapping:
                page = [letter for letter in page if letter.number not in seen]
            for letter in page:
                seen.add(letter.number)
            yield page

    def _requeue(self, scope: Scope, step_us: float, to: str | None) -> Iterator[int]:
        def requeue(letter: DeadLetter, done: int) -> Action:
            return "q", letter.raw, int(min(done * step_us / 1000, MAX_DELAY_MS))

        return self._rewrite(scope, requeue, to)

    def remove(self, scope: Scope) -> Iterator[int]:
        return self._rewrite(scope, lambda letter, done: ("d", _mark(letter)))

    def edit(self, payloads: Mapping[int, bytes]) -> int:
        def replace(letter: DeadLetter, done: int) -> Action:
            return "e", _entry(letter, letter.id, payloads[letter.number])

        return sum(self._rewrite(Scope(list(payloads)), replace))

    def _rewrite(
        self, scope: Scope, act: Callable[[DeadLetter, int], Action], to: str | None = None
    ) -> Iterator[int]:
        """Pass once over each list. The script checks what it edits, so the lock only keeps editors apart."""
        wanted, total, done = NumberSet(scope.numbers or ()), len(scope.numbers or ()), 0
        holder, batch = uuid4().hex, BatchSize(_BATCH)
        for queue in self._queues(scope):
            try:
                left = self._rejoin(queue, holder)  # a killed editor may have left the list in two parts
                while left > 0 and done < total:
                    if not self._lock(
                        queue, holder
                    ):  # we stalled and another editor took a turn: start again
                        left = self._rejoin(queue, holder)
                    with self._client.errors():
                        entries = self._client.redis.lrange(
                            f"oseq:dead:{queue}", 0, min(batch.size, left) - 1
                        )
                    letters, count = "", 0
                    values: list[Any] = []
                    for letter in (_letter(queue, raw) for raw in entries):
                        action = act(letter, done + count) if letter.number in wanted else ("k",)
                        letters, count = letters + action[0], count + (action[0] != "k")
                        values += action[1:]
                    if not entries:
                        break
                    check = sha1(b"".join(entries), usedforsecurity=False).hexdigest()
                    arguments = (queue, check, letters, to or queue, *values)
                    if batch.timed(lambda given: self._client.script("dead_edit", *given), arguments):
                        left, done = left - len(entries), done + count
                        yield count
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
        """Returns the length of the list."""
        batch = BatchSize(_BATCH)
        self._lock(queue, holder)
        while batch.timed(lambda size: self._client.script("dead_rejoin", queue, size), batch.size):
            self._lock(queue, holder)
        with self._client.errors():
            return int(self._client.redis.llen(f"oseq:dead:{queue}"))

    def restore(self, records: Sequence[DeadLetter], *, once: bool) -> int:
        values = (
            (d.queue, _mark(d) if once else "", _entry(d, str(next(self._copy_ids)), d.raw)) for d in records
        )
        return int(self._client.script("dead_restore", *(value for three in values for value in three)))

    def remember(self, records: Sequence[DeadLetter]) -> None:
        with self._client.errors():
            self._client.redis.sadd("seqctl:imports", *map(_mark, records))
