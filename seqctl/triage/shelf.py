"""What dead letters and jobs have in common, for the person on call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec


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
    def fingerprint(self) -> tuple[int, int]:
        """A time in milliseconds and an id: the same for a record and its export, however that is edited.

        A copy, made by an import or a move, never has the fingerprint of another record.
        """
        raise NotImplementedError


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
        """Pages of records, by id; on Redis, queue by queue."""

    def revive(self, scope: Scope, *, step_ms: float = 0) -> Iterator[int]:
        """Requeue or retry `scope.numbers`, each due `step_ms` after the one before."""

    def remove(self, scope: Scope) -> Iterator[int]: ...

    def parse(self, document: dict[str, Any]) -> Record:
        """The record of one line of an export."""

    def restore(self, records: Sequence[Any], *, once: bool) -> int:
        """Store records under new ids. With `once`, skip those that were imported before."""

    def remember(self, records: Sequence[Any]) -> None:
        """Count these stored records as imported, until they are removed by hand."""

    def edit(self, payloads: Mapping[int, bytes]) -> int:
        """Replace payloads, by number."""
