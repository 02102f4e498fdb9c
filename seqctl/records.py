"""What dead letters and jobs have in common, for the person on call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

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


class AdminStore(Protocol):
    """Bulk methods work in short batches, each atomic, and yield how many each one changed."""

    def now(self) -> int: ...

    def scan(self, scope: Scope) -> Iterator[Sequence[Record]]:
        """Pages of records, by id; on Redis, queue by queue."""

    def retry(self, scope: Scope, *, step_ms: float = 0) -> Iterator[int]:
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
