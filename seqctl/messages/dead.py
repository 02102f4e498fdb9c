"""Dead letters, whichever backend holds them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from seqctl.errors import InvalidInputError
from seqctl.policy import options, payloads
from seqctl.policy.units import format_time
from seqctl.records import Ledger, Origin, Record, Scope, common_fields, count_field, shown_error


class DeadLetter(Record):
    read_count: int

    @property
    def stored_at_ms(self) -> int:
        return (self.gave_up_at or self.created_at) // 1000

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "queue": self.queue,
            "payload": payloads.readable(self.raw),
            "read_count": self.read_count,
            "reason": shown_error(self.error),
            "created_at": format_time(self.created_at),
            "dead_at": format_time(self.gave_up_at or 0),
        }


class DeadLetters(ABC):
    """The `AdminStore` of a message backend."""

    ledger: Ledger

    def retry(self, scope: Scope, *, step_ms: float = 0, to: str | None = None) -> Iterator[int]:
        """Requeue `scope.numbers`, each due `step_ms` after the one before. Yields how many each batch requeued.

        Each takes a new id, so that no late answer about the old one can touch it.
        """
        if to is not None:
            options.check("queue", to)
        return self._requeue(scope, step_ms * 1000, to)

    def taken_keys(self, keys: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        return set()  # messages have no order keys

    def parse(self, document: dict[str, Any]) -> DeadLetter:
        fields = common_fields(document, "reason", "dead_at", allow_nul=False)
        if document.get("dead_at") is None:
            raise InvalidInputError(
                "The key 'dead_at' is missing. For an export of jobs, use: seqctl jobs import"
            )
        return DeadLetter(*fields, count_field(document, "read_count"))

    @abstractmethod
    def _requeue(self, scope: Scope, step_us: float, to: str | None) -> Iterator[int]: ...

    @abstractmethod
    def now(self) -> int: ...

    @abstractmethod
    def scan(self, scope: Scope) -> Iterator[Sequence[DeadLetter]]: ...

    @abstractmethod
    def newest(self, limit: int) -> list[DeadLetter]:
        """Those that died last, in any queue, the latest first. Their payloads may be left out."""

    @abstractmethod
    def remove(self, scope: Scope) -> Iterator[int]: ...

    @abstractmethod
    def remove_exported(self, scope: Scope) -> Iterator[Sequence[int]]: ...

    @abstractmethod
    def restore(self, records: Mapping[Origin, DeadLetter], *, again: bool = False) -> int: ...

    @abstractmethod
    def edit(self, payloads: Mapping[int, bytes], *, as_of: DeadLetter | None = None) -> int: ...

    @abstractmethod
    def id_advice(self, id: str) -> str: ...
