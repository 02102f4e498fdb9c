"""Redis as the source or the target of a move."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from seqctl.db.batches import MAX_BYTES, BatchSize
from seqctl.db.parameters import to_json
from seqctl.messages.dead import DeadLetter
from seqctl.messages.moves import BATCH_SIZE, Moves, MovingMessage, OutgoingBatch, Target
from seqctl.messages.redis.client import RedisClient
from seqctl.messages.redis.dead import RedisDeadLetters, next_count, parse_letter
from seqctl.policy import payloads
from seqctl.records import Origin

_VALUES_PER_ITEM = {"messages": 5, "dead": 1}  # in a batch's list


class _Header(NamedTuple):
    """A batch's entry in seqctl:outbox."""

    target_id: str
    target_label: str
    taken_at: int
    queue: str
    kind: str


def _whole(field: bytes | None) -> int:
    return int(field) if field and field.isdigit() else 0


def parse_message(
    id: bytes, queue: str, raw: bytes | None, reads: bytes | None, score: bytes, created_at: bytes | None
) -> MovingMessage:
    """Other programs write these too, so any field may be missing or out of range."""
    visible_at = int(max(0, min(float(score), 2**43)) * 1000)
    name = id.decode(errors="replace")
    return MovingMessage(name, queue, raw or b"null", _whole(reads), visible_at, _whole(created_at) * 1000)


class RedisMoves(Moves):
    def __init__(self, client: RedisClient, dead: RedisDeadLetters) -> None:
        self._client = client
        self._dead = dead

    def _take(self, script: str, header: _Header, *arguments: Any) -> tuple[str, Any]:
        batch = uuid4().hex
        return batch, self._client.script(script, batch, to_json(tuple(header)), header.queue, *arguments)

    def take_messages(self, queue: str, target: Target, most: int, *, in_flight: bool) -> Iterator[str]:
        size, passed_over = BatchSize(BATCH_SIZE), 0
        while most > 0:
            header = _Header(*target, self._client.now(), queue, "messages")
            arguments = (header, passed_over, min(size.size, most), MAX_BYTES, int(in_flight))
            batch, (taken, left, buried) = size.timed(
                lambda given: self._take("take_messages", *given), arguments
            )
            if taken:
                yield batch
            elif not (left or buried):
                return
            most, passed_over = most - taken, passed_over + left

    def take_dead_letters(self, counts: Mapping[str, int], target: Target) -> Iterator[str]:
        for queue, most in counts.items():
            count = BATCH_SIZE
            while most > 0:
                header = _Header(*target, self._client.now(), queue, "dead")
                batch, taken = self._take("take_dead", header, min(count, most), MAX_BYTES)
                if not taken:
                    break
                yield batch
                most, count = most - taken, next_count(taken)

    def outbox(self) -> list[OutgoingBatch]:
        batches = []
        with self._client.errors():
            for id, value in self._client.redis.hgetall("seqctl:outbox").items():
                header = _Header(*payloads.decode(value))
                size = self._client.redis.llen(b"seqctl:outbox:" + id) // _VALUES_PER_ITEM[header.kind]
                if size:  # or it has just been finished
                    batches.append(OutgoingBatch(id.decode(), Target(*header[:2]), size, header.taken_at))
        return sorted(batches, key=lambda batch: batch.taken_at)

    def load(self, batch: str) -> tuple[list[MovingMessage], list[DeadLetter]]:
        value, values = self._client.script("load_batch", batch)
        if not value:
            return [], []
        header = _Header(*payloads.decode(value))
        if header.kind == "dead":
            return [], [parse_letter(header.queue, entry) for entry in values]
        starts = range(0, len(values), 5)
        return [parse_message(values[at], header.queue, *values[at + 1 : at + 5]) for at in starts], []

    def finish(self, batch: str) -> int:
        value, length = self._client.script("finish_batch", batch)
        return int(length) // _VALUES_PER_ITEM[_Header(*payloads.decode(value)).kind] if value else 0

    def receive(
        self,
        batch: str,
        messages: Sequence[MovingMessage],
        letters: Sequence[tuple[DeadLetter, Sequence[Origin]]],
    ) -> None:
        if letters:
            self._dead.add(letters, again=True, batch=batch)
            return
        values: list[Any] = []
        for message in messages:  # an even time says that it is not in flight
            values += (
                message.raw,
                message.visible_at // 2000 * 2,
                message.read_count,
                message.created_at // 1000,
            )
        self._client.script("receive_messages", batch, messages[0].queue if messages else "", *values)

    def has_received(self, batch: str) -> bool:
        with self._client.errors():
            return bool(self._client.redis.sismember("seqctl:received", batch))
