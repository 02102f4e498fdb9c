"""Moving messages and dead letters to another store, each exactly once. `messages/moves.py` says how."""

import time
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import chain
from uuid import uuid4

from seqctl.db.parameters import to_json
from seqctl.errors import InvalidInputError
from seqctl.messages.dead import DeadLetter
from seqctl.messages.driver import Counts, Driver, Stored
from seqctl.messages.moves import MovingMessage, OutgoingBatch, Target
from seqctl.policy import payloads
from seqctl.policy.ids import NumberSet
from seqctl.policy.text import MAX_ERROR_CHARS, storable
from seqctl.records import Origin, Scope, canonical
from seqctl.stores import Stores

WAIT_MS = 10_000
_POLL_S = 0.1
_CLOCKS_AGREE_US = 50_000  # a smaller difference is not worth changing a due time for


class Move:
    """With `force` it also takes what is in flight, and what an earlier move took for another target."""

    def __init__(
        self, source: Stores, target: Stores, queues: Collection[str] = (), *, force: bool = False
    ) -> None:
        self._source, self._target = source.driver, target.driver
        self._target_stores = target
        self._queues = queues
        self._force = force
        for driver in self._source, self._target:
            driver.dead.ledger.require("Moves")
        self._to = Target(self._target.dead.ledger.store_id(), self._target.label)
        # A store restored from a dump has its source's id, so only a write shows whether the two are one.
        self._same_id = self._source.dead.ledger.store_id() == self._to.id
        if self._same_id and self._source.moves.has_received(self._write_to_target()):
            raise InvalidInputError("--to names the store that the messages are already in.")

    def _write_to_target(self) -> str:
        self._target.moves.receive(batch := uuid4().hex, [], [])
        return batch

    def counts(self) -> dict[str, Counts]:
        """What the source holds in the chosen queues."""
        found = sorted(self._source.counts().items())
        return {queue: counts for queue, counts in found if not self._queues or queue in self._queues}

    def unfinished(self) -> list[OutgoingBatch]:
        """The batches of other moves that this one will finish."""
        return [
            batch for batch in self._source.moves.outbox() if self._force or batch.target.id == self._to.id
        ]

    def bound_elsewhere(self) -> list[OutgoingBatch]:
        """The batches that may have reached another store, so that only a move to that store can finish them."""
        return [batch for batch in self._source.moves.outbox() if batch.target.id != self._to.id]

    def run(self, wait_ms: float = WAIT_MS) -> Iterator[int]:
        """Yields how many each batch moved. What is in flight has `wait_ms` to finish, or to become movable."""
        self._write_to_target()  # a target that refuses writes should do so before anything is in the outbox
        self._copy_pauses()
        delivery = _Delivery(self._source, self._target, same_id=self._same_id)
        counts, give_up_at = self.counts(), None
        while True:
            yield from map(delivery.deliver, self._take(counts))
            counts = self.counts()
            give_up_at = give_up_at or time.monotonic() + wait_ms / 1000
            if not counts or time.monotonic() >= give_up_at:
                break
            time.sleep(_POLL_S)
            yield 0  # lets the caller stop
        yield from (delivery.deliver(batch.id) for batch in self.unfinished())

    def _take(self, counts: dict[str, Counts]) -> Iterator[str]:
        moves = self._source.moves
        yield from (batch.id for batch in self.unfinished())
        for queue, count in counts.items():
            yield from moves.take_messages(queue, self._to, count.depth, in_flight=self._force)
        if dead := {queue: count.dead for queue, count in counts.items() if count.dead}:
            yield from moves.take_dead_letters(dead, self._to)

    def _copy_pauses(self) -> None:
        """Without this, the target's workers would start on a queue that was paused."""
        for queue, pause in self._source.pauses().items():
            if not self._queues or queue in self._queues:
                left_ms = pause.until and max(1, (pause.until - self._source.dead.now()) / 1000)
                self._target_stores.pause(queue, left_ms, pause.reason)


def _portable(raw: bytes) -> bytes:
    """Postgres takes only valid JSON without NUL; anything else travels as a string of its bytes."""
    try:
        value = payloads.parse(raw)
        if b"\\u0000" in raw:
            payloads.encode(value, allow_nul=False)
    except InvalidInputError:
        return to_json(raw.decode(errors="backslashreplace").replace("\0", "\\0"))
    return raw


def _likeness(item: MovingMessage | Stored | DeadLetter) -> int:
    """Equal for an item and its twin in a store that was restored from a dump."""
    return hash((item.id, item.queue, item.created_at, canonical(item.raw)))


def _clock_difference(source: Driver, target: Driver) -> int:
    """How far the target's clock is ahead of the source's, in microseconds.

    Asking takes time, so the answer is a range. If equal clocks fit in it, they are taken as equal. Otherwise its
    upper end is used, so that a slow network makes a message late and not early.
    """
    before, at_source, after = target.dead.now(), source.dead.now(), target.dead.now()
    agree = before - _CLOCKS_AGREE_US <= at_source <= after + _CLOCKS_AGREE_US
    return 0 if agree else after - at_source


class _Delivery:
    """Carries batches from the source's outbox to the target, in the form that the target needs."""

    def __init__(self, source: Driver, target: Driver, *, same_id: bool) -> None:
        self._source, self._target = source, target
        self._same_id = same_id
        self._source_id = source.dead.ledger.store_id()
        self._clock_difference = _clock_difference(source, target)
        self._previous = ("", 0, 0)  # the last message's queue, and its visible-at time in each store

    def deliver(self, batch: str) -> int:
        messages, letters = self._source.moves.load(batch)
        if not (messages or letters):  # another move has finished it
            return 0
        self._target.moves.receive(batch, self._messages(messages), self._letters(letters))
        return self._source.moves.finish(batch)

    def _messages(self, messages: list[MovingMessage]) -> list[MovingMessage]:
        if self._same_id:  # a target that was restored from a dump of the source may have them already
            there = set(map(_likeness, self._target.find([message.id for message in messages])))
            messages = [message for message in messages if _likeness(message) not in there]
        return [m._replace(raw=_portable(m.raw), visible_at=self._visible_at(m)) for m in messages]

    def _visible_at(self, message: MovingMessage) -> int:
        """The visible-at time in the target: an even number, since an odd one means in flight.

        It is never equal to the previous message's, because ties have no order on Postgres.
        """
        queue, before, given = self._previous
        at = max(0, message.visible_at + self._clock_difference) // 2 * 2
        if queue == message.queue and before <= message.visible_at:
            at = max(at, given + 2)
        self._previous = (message.queue, message.visible_at, at)
        return at

    def _letters(self, letters: list[DeadLetter]) -> list[tuple[DeadLetter, list[Origin]]]:
        """Each goes with every origin that it has had, so that an export from any of those stores finds it.

        One that the target holds already, from an import or from a dump of the source, is left out.
        """
        origins = [letter.origin(self._source_id) for letter in letters]
        copies = {entry.origin: entry.copy for entry in self._target.dead.ledger.entries(origins)}
        earlier = self._source.dead.ledger.origins_of([letter.number for letter in letters])
        wanted = []
        for letter, origin in zip(letters, origins, strict=True):
            imported = (copy := copies.get(origin)) and hash(
                (copy, letter.stored_at_ms)
            ) in self._dead_in_target
            if not (imported or (self._same_id and _likeness(letter) in self._dead_in_target)):
                letter.raw = _portable(letter.raw)
                letter.error = letter.error and storable(letter.error, 4 * MAX_ERROR_CHARS)
                wanted.append((letter, [origin, *earlier.get(letter.number, ())]))
        return wanted

    @cached_property
    def _dead_in_target(self) -> NumberSet:
        """Two hashes of each: of its number and time, and its likeness."""
        letters = chain.from_iterable(self._target.dead.scan(Scope()))
        return NumberSet(key for d in letters for key in (hash((d.number, d.stored_at_ms)), _likeness(d)))
