"""Whole queues at a time: purging them, and moving them to another backend."""

from array import array
from collections.abc import Iterator, Sequence

from seqctl.db.batches import BatchSize, by_weight, in_batches
from seqctl.db.database import to_json
from seqctl.errors import InvalidInputError
from seqctl.messages.driver import Driver, Stored
from seqctl.policy import payloads
from seqctl.policy.ids import number_of
from seqctl.policy.text import MAX_ERROR_CHARS, storable
from seqctl.records import Scope


def choose(driver: Driver, queue: str) -> tuple["array[int]", list[Stored]]:
    """The messages in a queue now, and a few of them to show."""
    numbers = array("q", (number_of(message.id) for page in driver.scan(queue) for message in page))
    return numbers, driver.peek(queue, 5)


def purge(driver: Driver, numbers: Sequence[int]) -> Iterator[int]:
    return in_batches(numbers, lambda batch: driver.delete_many(map(str, batch)))


def _portable(raw: bytes) -> bytes:
    """Postgres takes only valid JSON without NUL; anything else travels as a string of its bytes."""
    try:
        payloads.parse(raw)
        if b"\\u0000" in raw:
            payloads.encode(payloads.parse(raw), allow_nul=False)
    except InvalidInputError:
        return to_json(raw.decode(errors="backslashreplace").replace("\0", "\\0"))
    return raw


def move_messages(source: Driver, target: Driver, queue: str, count: int) -> Iterator[int]:
    """Copy, then delete: a crash between the two leaves one batch in both places, and none in neither."""
    batch = BatchSize(2000)
    while count > 0 and (
        messages := batch.timed(lambda size: source.peek(queue, size), min(batch.size, count))
    ):
        target.restore([message._replace(raw=_portable(message.raw)) for message in messages])
        source.discard([message.id for message in messages])
        count -= len(messages)
        yield len(messages)


def move_dead_letters(source: Driver, target: Driver, queue: str, count: int) -> Iterator[int]:
    while count > 0:
        moved = array("q")
        for page in source.dead.scan(Scope(queue=queue)):
            for letters in by_weight(page, lambda letter: len(letter.raw), 2000):
                for letter in letters:
                    letter.raw = _portable(letter.raw)
                    letter.error = letter.error and storable(letter.error, 4 * MAX_ERROR_CHARS)
                target.dead.restore(letters, once=False)
                moved.extend(letter.number for letter in letters)
            if len(moved) >= 1000:
                break
        if not moved:
            return
        count -= len(moved)
        yield sum(
            source.dead.remove(Scope(moved, queue))
        )  # whoever stops at a yield leaves none in both places
