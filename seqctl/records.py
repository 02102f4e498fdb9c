"""What dead letters and jobs have in common, so that one set of admin operations serves both."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from seqctl.errors import InvalidInputError
from seqctl.policy import options, payloads
from seqctl.policy.ids import number_of
from seqctl.policy.text import MAX_ERROR_CHARS, redact, storable
from seqctl.policy.units import parse_time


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
    def last_event_at(self) -> int | None:
        """When it last failed, died or finished: the time by which records are filtered and causes are dated."""
        return self.gave_up_at

    @property
    def place(self) -> str:
        """The queue, and a job's type: what an import cannot change in a stored record."""
        return self.queue

    @property
    def stored_at_ms(self) -> int:
        """When it got its id. This tells it from another record with that id, in a store restored from a dump."""
        raise NotImplementedError

    def origin(self, store_id: str) -> "Origin":
        return Origin(store_id, self.number, self.stored_at_ms)

    @property
    def held_key(self) -> tuple[str, str] | None:
        """The queue and order key of a detached job, which can only be imported where no other job has them."""
        return None


class Scope(NamedTuple):
    """The part of a selection that the store can apply by itself."""

    numbers: Sequence[int] | None = None
    queue: str | None = None
    type: str | None = None
    state: str | None = None
    since: int = 0  # the store may leave out records whose last event is earlier
    needs_content: bool = False  # and those that have neither a payload nor an error


class Origin(NamedTuple):
    """Names one record among those of all stores. It stays the same however an export of the record is edited."""

    store: str  # the store's id; empty if it is not known, as in what 0.1.0 wrote
    number: int
    stored_at_ms: int


class LedgerEntry(NamedTuple):
    origin: Origin
    event: Literal["imported", "moved", "removed"]  # "removed" is by `remove --export`, from this store
    copy: int | None  # the number that a dead letter got here


class Ledger(Protocol):
    """A store's memory of the records that came by import or move, and of those that left for a file."""

    def require(self, purpose: str) -> None:
        """Raise, saying what to do, unless the store has a ledger that this user may read."""

    def store_id(self) -> str:
        """Empty if the store has none, or this user may not read it."""

    def highest_id(self) -> int | None:
        """The last id that the store has given out; None if this user may not read it."""

    def entries(self, origins: Sequence[Origin]) -> list[LedgerEntry]:
        """The entries with the number and time of any of these, whichever store they name."""

    def origins_of(self, copies: Sequence[int]) -> dict[int, list[Origin]]:
        """Where these records came from, by number, for those that are copies."""

    def mark_imported(self, origins: Sequence[Origin]) -> None: ...


class AdminStore(Protocol):
    """Dead letters or jobs. Bulk methods work in short batches, each atomic, and yield after each one."""

    @property
    def ledger(self) -> Ledger: ...

    def now(self) -> int: ...

    def id_advice(self, id: str) -> str:
        """A line to append to the error for an id that was not found, if it has the form of another store's."""

    def scan(self, scope: Scope) -> Iterator[Sequence[Record]]:
        """Pages of records, by id; on Redis, queue by queue. A page takes a few MiB at most."""

    def remove(self, scope: Scope) -> Iterator[int]:
        """Delete `scope.numbers`. Yields how many went."""

    def remove_exported(self, scope: Scope) -> Iterator[Sequence[int]]:
        """Like `remove`, but also marks each in the ledger, so that an import adds it. Yields their numbers."""

    def edit(self, payloads: Mapping[int, bytes], *, as_of: Any = None) -> int:
        """Replace payloads, by number. With the record `as_of`, only if that has not changed since it was read."""

    def parse(self, document: dict[str, Any]) -> Record:
        """The record of one line of an export."""

    def taken_keys(self, keys: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        """Those of these values of `Record.held_key` that stored jobs have."""

    def restore(self, records: Mapping[Origin, Any], *, again: bool = False) -> int:
        """Store records under new ids, and enter them in the ledger in the same step. Returns how many it stored.

        Unless `again`, it leaves out those that the ledger has as imported or moved.
        """


def sql_id_advice(id: str) -> str:
    padded = id.isdigit() and id.startswith("0") and len(id) > 1
    return "\nAn id with leading zeros is from Redis, and this store is a database." if padded else ""


def canonical(raw: bytes) -> bytes:
    """A payload spelt the same way whichever store has held it, for comparing. Postgres reorders keys."""
    return msgspec.json.encode(payloads.readable(raw, payloads.decode_exactly), order="sorted")


def shown_error(error: str | None) -> str | None:
    """An error as it leaves the store. Other programs write reasons too, and may put secrets in them."""
    return error and redact(error)


def common_fields(
    document: Any, error_key: str, time_key: str, *, allow_nul: bool
) -> tuple[int, str, str, bytes, str | None, int, int | None]:
    """The fields of `Record`, from one line of an export."""
    if not isinstance(document, dict):
        raise InvalidInputError("Expected one object on each line, as export writes them (jq -c '.[]').")
    created_at = document.get("created_at") or document.get("run_at")
    for key in ("id", "queue", "payload", "created_at"):
        if key not in document and not (key == "created_at" and created_at):
            raise InvalidInputError(f"The key {key!r} is missing. Import reads what export writes.")
    id, error, gave_up_at = str(document["id"]), document.get(error_key), document.get(time_key)
    return (
        number_of(id),
        id,
        options.check("queue", document["queue"]),
        payloads.encode(document["payload"], allow_nul=allow_nul),
        None if error is None else storable(str(error), 4 * MAX_ERROR_CHARS),
        parse_time(str(created_at)),
        None if gave_up_at is None else parse_time(str(gave_up_at)),
    )


def count_field(document: Mapping[str, Any], key: str) -> int:
    value = document.get(key) or 0
    if type(value) is not int or not 0 <= value < 2**31:
        raise InvalidInputError(f"{key} must be a whole number, zero or more.")
    return value
