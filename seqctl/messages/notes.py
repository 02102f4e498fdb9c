"""What seqctl knows about a message beyond open-sequence's formats: its last error, and the reads that crashes lost.

A message gets a note when it is released, and when a worker reads it. A fast queue's first reads are left out, so that
a message that succeeds at once costs nothing: see `notes_first_reads`.

A worker notes a read in the step that counts it, and a release marks it as answered. A read that is noted and never
answered was therefore lost. Other programs' reads are not noted, so they are never taken for crashes.

A note goes with its message. Other programs delete messages too, so workers also prune the notes that are left.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Note(NamedTuple):
    id: str
    read_count: int  # the latest read that seqctl knows of; another program may have read it since
    in_flight: bool  # that read has not been answered
    lost_reads: int
    error: str | None
    failed_at: int | None


class Notes(ABC):
    """A store without seqctl's tables, or a role that may not read them, has no notes."""

    @abstractmethod
    def find(self, queue: str, ids: Sequence[str]) -> dict[str, Note]:
        """The notes of those of these messages that have one."""

    @abstractmethod
    def retrying(self, queue: str, limit: int) -> list[Note]:
        """The messages that have failed and wait for their next read, the latest failure first."""

    @abstractmethod
    def record_failures(self, failures: Mapping[str, tuple[int, str]]) -> set[str]:
        """Answer reads, by id, with a token and an error, but leave the messages as they are.

        Returns the ids whose token still holds.
        """

    @abstractmethod
    def prune(self) -> bool:
        """Look at the next page of notes, and delete those without a message. Returns whether it found any."""
