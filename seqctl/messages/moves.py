"""A backend's part in a move, as its source or its target.

No transaction spans two stores, so each batch goes in three steps, each atomic:

1. The source takes it out of its queue and into an outbox, where no worker, requeue or other move can reach it.
2. The target stores it together with the batch's id, unless it has that id already.
3. The source deletes it from the outbox.

Steps 2 and 3 can be repeated by anyone, so a later move finishes whatever an earlier one left in the outbox.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from seqctl.messages.dead import DeadLetter
from seqctl.records import Origin

BATCH_SIZE = 2000


class Target(NamedTuple):
    id: str
    label: str


class OutgoingBatch(NamedTuple):
    id: str
    target: Target
    size: int
    taken_at: int


class MovingMessage(NamedTuple):
    id: str
    queue: str
    raw: bytes
    read_count: int
    visible_at: int
    created_at: int


class Moves(ABC):
    @abstractmethod
    def take_messages(self, queue: str, target: Target, most: int, *, in_flight: bool) -> Iterator[str]:
        """Put up to `most` messages in the outbox, in the order of reading. Yields the id of each batch.

        Unless `in_flight`, it leaves those that have been read and not answered, whose handlers may be running.
        """

    @abstractmethod
    def take_dead_letters(self, counts: Mapping[str, int], target: Target) -> Iterator[str]:
        """Put about this many dead letters of each queue in the outbox. Yields the id of each batch."""

    @abstractmethod
    def outbox(self) -> list[OutgoingBatch]:
        """Oldest first."""

    @abstractmethod
    def load(self, batch: str) -> tuple[list[MovingMessage], list[DeadLetter]]:
        """What a batch in the outbox holds; nothing if it has been finished."""

    @abstractmethod
    def finish(self, batch: str) -> int:
        """Delete a batch from the outbox. Returns its size, or 0 if another move has done so."""

    @abstractmethod
    def receive(
        self,
        batch: str,
        messages: Sequence[MovingMessage],
        letters: Sequence[tuple[DeadLetter, Sequence[Origin]]],
    ) -> None:
        """Store a batch under new ids, unless it has been received. The ledger gets each dead letter's origins."""

    @abstractmethod
    def has_received(self, batch: str) -> bool: ...
