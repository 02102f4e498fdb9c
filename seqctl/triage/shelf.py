"""What dead letters and jobs have in common, for the person on call."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

import msgspec


def digest(text: str) -> int:
    """A stable 63-bit number for a text."""
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest()) >> 1


def row_id(id: object) -> int | None:
    """The number that a SQL store keeps an id as; None when it cannot be one of its ids."""
    text = str(id).strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 40 and int(text) < 2**63 else None


def number_of(id: str) -> int:
    """A number for any id, so that a million of them fit in 8 MB."""
    number = row_id(id)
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


class Record(msgspec.Struct, gc=False):
    """A stored dead letter or job."""

    number: int
    id: str
    queue: str
    raw: bytes
    error: str | None
    created_at: int
    gave_up_at: int | None

    def as_json(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def place(self) -> str:
        """What an import cannot change."""
        return self.queue

    @property
    def fingerprint(self) -> int:
        """The same for a record and for its export, wherever that is imported and however it is edited."""
        return digest(f"{type(self).__name__} {self.number} {self.created_at // 1000}")


class Scope(NamedTuple):
    """The part of a selection that the store can apply by itself."""

    numbers: Sequence[int] | None = None
    queue: str | None = None
    type: str | None = None
    state: str | None = None


class Shelf(Protocol):
    """Bulk methods work in short batches, each atomic, and yield how many each one changed."""

    def now(self) -> int: ...

    def scan(self, scope: Scope) -> Iterator[Sequence[Record]]:
        """Pages of records, oldest first."""

    def revive(self, scope: Scope, *, step_ms: float = 0, to: str | None = None) -> Iterator[int]:
        """Requeue or retry `scope.numbers`, each due `step_ms` after the one before."""

    def remove(self, scope: Scope) -> Iterator[int]: ...

    def parse(self, document: dict[str, Any]) -> Record:
        """The record of one line of an export."""

    def restore(self, records: Sequence[Any], *, once: bool) -> int:
        """Store records under new ids. With `once`, skip those that were imported before."""

    def edit(self, payloads: Mapping[int, bytes]) -> int:
        """Replace payloads, by number."""
