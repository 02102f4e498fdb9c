"""Dead letters, whichever backend holds them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from random import SystemRandom
from typing import Any

from seqctl.errors import InvalidInputError
from seqctl.policy import options, payloads
from seqctl.policy.units import format_time
from seqctl.records import Record, Scope, common_fields, count_field, shown_error


class DeadLetter(Record):
    read_count: int

    @property
    def fingerprint(self) -> tuple[int, int]:
        """The formats have no room to mark a copy, so its id does: see `_copy_ids`."""
        return (self.gave_up_at or self.created_at) // 1000, self.number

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
    """A `AdminStore`. A requeued dead letter takes a new id, so no late answer about the old one can touch it."""

    before_requeue: Callable[["DeadLetters", Scope], None] | None = None

    def retry(self, scope: Scope, *, step_ms: float = 0, to: str | None = None) -> Iterator[int]:
        if to is not None:
            options.check("queue", to)
        if self.before_requeue:
            self.before_requeue(self, scope)
        return self._requeue(scope, step_ms * 1000, to)

    @cached_property
    def _copy_ids(self) -> Iterator[int]:
        """From a random start that no sequence reaches, and that JavaScript and Lua still hold exactly."""
        return count(SystemRandom().randrange(10**15, 9 * 10**15))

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
    def remove(self, scope: Scope) -> Iterator[int]: ...

    @abstractmethod
    def restore(self, records: Sequence[DeadLetter], *, once: bool) -> int: ...

    @abstractmethod
    def remember(self, records: Sequence[DeadLetter]) -> None: ...

    @abstractmethod
    def edit(self, payloads: Mapping[int, bytes]) -> int: ...
