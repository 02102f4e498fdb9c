"""The public operations on messages (send, read, release, delete, archive, stats), and what a backend must supply.

The storage formats have no room for a lease, so a message's visible-at time carries what a worker needs:

- Its last digits, with the read count, are the token of a read. Renewal keeps those digits.
- It is odd after a read and even after a release, which tells a move what seqctl's workers have in flight.

What does not fit there is kept in notes: see notes.py.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from seqctl.db.adapters import PreparedInsert
from seqctl.db.database import Wakeups
from seqctl.db.file_loads import Batches, FileLoad
from seqctl.db.identity import StoreIdentity
from seqctl.db.pauses import Pause
from seqctl.errors import InvalidInputError
from seqctl.message import Message
from seqctl.messages.attempt import MessageRow
from seqctl.messages.dead import DeadLetters
from seqctl.messages.moves import Moves
from seqctl.messages.notes import Notes
from seqctl.options import Duration
from seqctl.policy import consumers, options, payloads
from seqctl.policy.text import storable
from seqctl.work.context import NoAttempt

ANY_TOKEN = -1
# Held messages are looked for among this many of a queue's hidden ones, from those that will be visible soonest.
MOST_HIDDEN = 5000


class QueueStats(NamedTuple):
    queue: str
    depth: int  # visible, delayed and in flight
    oldest_ms: int | None  # how long the oldest visible message has been visible


class Counts(NamedTuple):
    depth: int = 0
    ready: int = 0
    oldest_ms: int | None = None
    dead: int = 0
    retrying: int | None = (
        0  # ready or hidden, after failing on a seqctl worker; None in a store without notes
    )
    # Hidden after a read that has no answer on record: in flight, or released by a program that keeps no notes.
    held: int = 0


class StoreWarning(NamedTuple):
    text: str
    command: str | None  # what mends it
    critical: bool = False  # the store cannot work at all


class Stored(NamedTuple):
    id: str
    queue: str
    raw: bytes
    read_count: int
    visible_at: int
    created_at: int
    seen_at: int  # the store's time when it was loaded

    @property
    def due_in_us(self) -> int:
        """Negative once it is visible."""
        return self.visible_at - self.seen_at


class Read(NamedTuple):
    queue: str
    count: int  # type: ignore[assignment]
    visibility_us: int
    unnoted: int = 2**31 - 1  # how many of a message's reads go without a note
    after: int = 0  # a hint: nothing became visible before this time


class Release(NamedTuple):
    token: int
    delay_us: int
    give_back: bool = False  # the read does not count; with no delay the message also keeps its place
    error: str | None = None
    survived: bool = False  # its handler ran to an end, which ends a run of lost reads


class Changes(NamedTuple):
    """Outcomes to write, by message id. Each applies only if its token is still the message's."""

    delete: Mapping[str, int] = {}
    release: Mapping[str, Release] = {}
    archive: Mapping[str, tuple[int, str]] = {}
    noted: Sequence[str] = ()  # those to delete that may have a note


def micros(name: str, ms: Duration) -> int:
    """Floored, and clamped at 0."""
    try:
        return int(options.check("delay_ms", 0 if isinstance(ms, int | float) and ms < 0 else ms)) * 1000
    except InvalidInputError as error:
        raise InvalidInputError(str(error).replace("delay_ms", name, 1)) from None


def _ids(ids: Iterable[str | int]) -> Iterator[str]:
    if isinstance(ids, str):
        raise InvalidInputError("Expected a list of ids, not one id.")
    return (str(id).strip() for id in ids)


class Driver(ABC):
    """A backend. An id that it does not have is no error: the call returns False, or leaves it out."""

    label: str
    dead: DeadLetters
    moves: Moves
    notes: Notes

    def send(self, queue: str, payload: Any, *, delay_ms: Duration = 0, conn: Any = None) -> str:
        raws = [payloads.encode(payload, allow_nul=False)]
        return self.insert(options.check("queue", queue), raws, micros("delay_ms", delay_ms), conn)[0]

    def send_many(
        self, queue: str, many: Iterable[Any], *, delay_ms: Duration = 0, conn: Any = None
    ) -> list[str]:
        raws = payloads.encode_all(many, allow_nul=False)
        return self.insert(options.check("queue", queue), raws, micros("delay_ms", delay_ms), conn)

    def read(self, queue: str, visibility_ms: float | None = None, count: int = 1) -> list[Message]:
        """Hide up to `count` messages for `visibility_ms` (by default the queue's own), and return them."""
        if visibility_ms is None:
            visibility_ms = consumers.consumer_options(queue, {})["visibility_ms"]
        if not isinstance(count, int | float) or not count < 2**31:
            raise InvalidInputError(f"count must be a number below {2**31:,}, not {str(count)[:40]}.")
        count = int(max(0, count))
        wanted = Read(options.check("queue", queue), count, micros("visibility_ms", visibility_ms))
        if wanted.count <= 0:
            return []
        _, rows = self.settle_and_read(Changes(), [wanted], heed_pauses=False)
        return [Message(NoAttempt(row), payloads.readable(row.raw)) for row in rows]

    def release(self, id: str, delay_ms: Duration = 0) -> bool:
        return bool(self.release_many([id], delay_ms))

    def delete(self, id: str) -> bool:
        return bool(self.delete_many([id]))

    def archive(self, id: str, reason: str) -> bool:
        return bool(self.archive_many([id], reason))

    def release_many(self, ids: Iterable[str], delay_ms: Duration = 0) -> int:
        release = Release(ANY_TOKEN, micros("delay_ms", delay_ms))
        return len(
            self.settle_and_read(Changes(release=dict.fromkeys(self.normalize_ids(_ids(ids)), release)), [])[
                0
            ]
        )

    def delete_many(self, ids: Iterable[str]) -> int:
        return self.discard(self.normalize_ids(_ids(ids)))

    def archive_many(self, ids: Iterable[str], reason: str) -> int:
        change = (ANY_TOKEN, storable(str(reason)))
        return len(
            self.settle_and_read(Changes(archive=dict.fromkeys(self.normalize_ids(_ids(ids)), change)), [])[0]
        )

    def stats(self) -> list[QueueStats]:
        """The queues that hold messages, by name."""
        counts = sorted(self.counts().items())
        return [QueueStats(queue, count.depth, count.oldest_ms) for queue, count in counts if count.depth]

    async def ainsert(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any) -> list[str]:
        return await asyncio.to_thread(self.insert, queue, raws, delay_us)

    def prepare_insert(self, queue: str, delay_us: int, kind: type) -> PreparedInsert | None:
        """A quicker `insert` of one message on a caller's connection of this class, where there is one."""
        return None

    def warnings(self) -> list[StoreWarning]:
        """Settings of the store that lose work or stop it."""
        return []

    def find(self, ids: Sequence[str]) -> Iterator[Stored]:
        """Those of these messages that are there."""
        return (message for page in self.find_pages(ids) for message in page)

    def peek(self, queue: str, limit: int) -> list[Stored]:
        """The next messages to be read, hidden ones last. No read is counted."""
        return [message for page in self.peek_pages(queue, limit) for message in page]

    def note_row_failures(self, fails_rows: Mapping[str, bool]) -> None:  # noqa: B027
        """Record which queues' consumers mark rows as failed.

        Requeueing from those needs the database, and a backend that works without one must refuse it then.
        """

    @abstractmethod
    def identity(self) -> StoreIdentity: ...

    @abstractmethod
    def insert(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any = None) -> list[str]: ...

    @abstractmethod
    def settle_and_read(
        self, changes: Changes, reads: Sequence[Read], *, heed_pauses: bool = True
    ) -> tuple[list[str], list[MessageRow]]:
        """Write the changes, then read. Returns the ids that changed, and the messages."""

    @abstractmethod
    def renew(self, held: Mapping[str, int], visibility_us: int) -> set[str]:
        """Keep these messages hidden. Returns the ids whose token still holds."""

    @abstractmethod
    def heads(self, queues: Sequence[str]) -> tuple[int, dict[str, int]]:
        """The store's time, and the earliest visible-at time of each queue that is not empty or paused."""

    @abstractmethod
    def normalize_ids(self, ids: Iterable[str]) -> list[str]:
        """Those of these ids that could be this backend's. One in another backend's form is left out."""

    @abstractmethod
    def discard(self, ids: Sequence[str]) -> int: ...

    @abstractmethod
    def counts(self) -> dict[str, Counts]:
        """Every queue that holds messages or dead letters."""

    @abstractmethod
    def queues(self) -> list[str]:
        """The names of the queues that hold messages, found without counting them. Redis adds emptied ones."""

    @abstractmethod
    def find_pages(self, ids: Sequence[str]) -> Iterator[list[Stored]]:
        """Like `find`, in the order of `ids`, a few MiB at a time."""

    @abstractmethod
    def count_ahead(self, message: Stored, most: int) -> int:
        """How many messages of its queue will be read before it, up to `most`."""

    @abstractmethod
    def peek_pages(self, queue: str, limit: int) -> Iterator[list[Stored]]:
        """Like `peek`, a few MiB at a time."""

    @abstractmethod
    def scan(self, queue: str) -> Iterator[list[Stored]]:
        """Every message that stays in the queue throughout, in any order, a few MiB at a time."""

    @abstractmethod
    def scan_ids(self, queue: str) -> Iterator[list[str]]:
        """Like `scan`, but only ids, including those of messages whose bodies are missing."""

    @abstractmethod
    def send_file(self, queue: str, batches: Batches, delay_us: int) -> FileLoad:
        """Prepare to send encoded payloads so that, if this is interrupted, a second run doubles none."""

    @abstractmethod
    def pause(self, queue: str, for_ms: float | None, reason: str | None) -> None: ...

    @abstractmethod
    def resume(self, queue: str) -> bool: ...

    @abstractmethod
    def pauses(self) -> dict[str, Pause]: ...

    @abstractmethod
    def listen(self, queues: Collection[str]) -> tuple[Self, Wakeups]:
        """The same backend on a connection for one thread, and wake-ups that name a queue."""

    @abstractmethod
    def close(self) -> None: ...
