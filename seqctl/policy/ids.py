"""Ids and texts as 64-bit numbers, so that a selection of millions fits in memory."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b


def digest(text: str) -> int:
    """A stable 63-bit number for a text."""
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest()) >> 1


def _whole_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 40 and int(text) < 2**63 else None


def row_id(id: object) -> int | None:
    """The number that a SQL store keeps an id as. None for any other id, such as a padded one from Redis."""
    text = str(id).strip()
    number = _whole_number(text)
    return number if str(number) == text else None


def number_of(id: str) -> int:
    """A number for an id of any store, so that a million of them fit in 8 MB."""
    number = _whole_number(id.strip())
    return -digest(id) if number is None else number


class NumberSet:
    """A set of 64-bit numbers in a tenth of the memory of a `set`."""

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self._buckets: dict[int, array[int]] = {}
        for number in numbers:
            self.add(number)

    def add(self, number: int) -> None:
        if (bucket := self._buckets.get(number % 65521)) is None:
            bucket = self._buckets[number % 65521] = array("q")
        bucket.append(number)

    def __contains__(self, number: int) -> bool:
        return number in self._buckets.get(number % 65521, ())


class Repeats:
    """Detects an item that was seen before. While ids rise, as they do in most files, it needs no lookups."""

    def __init__(self) -> None:
        self._highest = -(2**63)
        self._unindexed = array("q")
        self._indexed = NumberSet()

    def repeats(self, id: int, identity: int) -> bool:
        found = False
        if id <= self._highest:
            while self._unindexed:
                self._indexed.add(self._unindexed.pop())
            found = identity in self._indexed
        else:
            self._highest = id
        self._unindexed.append(identity)
        return found
