"""Writing exports: JSON Lines, a record on each line.

Each line has the keys of `list --json`, and `export`, which says where it is from and whether it is the last. There
is no header or trailer, so that every line is a record and a file can be filtered with grep or jq.
"""

import errno
import os
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

import msgspec

from seqctl.db.parameters import to_json
from seqctl.errors import InvalidInputError, SeqctlError
from seqctl.policy import payloads
from seqctl.policy.ids import NumberSet, number_of
from seqctl.records import AdminStore, Record, Scope

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)


class Stamp(msgspec.Struct, omit_defaults=True):
    """The value of a line's key `export`."""

    line: int
    store: str = ""
    highest_id: int | None = None  # a store that has not got this far was restored from an older dump
    last: bool = False  # a file without such a line was cut short


def _write(documents: Iterable[dict[str, Any]], store: AdminStore, file: IO[bytes]) -> "array[int]":
    """Stays one line behind, so as to know which is the last. Returns the numbers of the records."""
    stamp = Stamp(0, store.ledger.store_id(), store.ledger.highest_id())
    numbers, previous = array("q"), None
    for document in chain(documents, [None]):
        if previous is not None:
            stamp.line, stamp.last = stamp.line + 1, document is None
            previous["export"] = stamp
            file.write(to_json(previous) + b"\n")
            numbers.append(number_of(previous["id"]))
        previous = document
    file.flush()
    return numbers


def _documents(records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    for record in records:
        document = record.as_json()
        document["payload"] = payloads.readable(record.raw, payloads.decode_exactly)
        yield document


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise InvalidInputError(f"{path} exists, and an export overwrites nothing. Choose a new name.")


def _rename_unless_taken(temporary: str, path: Path) -> None:
    try:
        os.link(temporary, path)  # unlike a rename, this fails if the name was taken meanwhile
    except OSError as error:
        refuse_existing(path)
        if error.errno not in _NO_HARD_LINKS:
            raise
        os.rename(temporary, path)


@contextmanager
def _whole_file(path: Path, rename: Callable[[str, Path], None]) -> Iterator[IO[bytes]]:
    """A private file that gets its name only once all of it is on disk."""
    folder = path.absolute().parent
    try:
        descriptor, temporary = tempfile.mkstemp(".partial", f".{path.name[:50]}.", folder)
    except OSError as error:
        raise InvalidInputError(f"Cannot create {path}: {error.strerror}.") from None
    try:
        with open(descriptor, "wb") as file:
            yield file
            os.fsync(file)
        rename(temporary, path)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise SeqctlError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def to_stream(store: AdminStore, records: Iterable[Record], stream: IO[bytes]) -> int:
    return len(_write(_documents(records), store, stream))


def to_file(store: AdminStore, records: Iterable[Record], path: Path) -> "array[int]":
    """Write a new file, whole or not at all. Returns the numbers of its records."""
    refuse_existing(path)
    with _whole_file(path, _rename_unless_taken) as file:
        return _write(_documents(records), store, file)


def save_and_remove(store: AdminStore, scope: Scope, path: Path) -> Iterator[int]:
    """Write the file at once. Iterating then removes its records, and yields how many each batch removed."""
    saved = to_file(store, chain.from_iterable(store.scan(scope)), path)
    return _remove_saved(store, scope._replace(numbers=saved), path)


def _remove_saved(store: AdminStore, scope: Scope, path: Path) -> Iterator[int]:
    removed = array("q")
    for numbers in store.remove_exported(scope):
        removed.extend(numbers)
        yield len(numbers)
    if len(removed) < len(scope.numbers or ()):
        # Workers took the others meanwhile. This store's ledger knows that, but another store would run them again.
        keep = NumberSet(removed)
        with path.open("rb") as old, _whole_file(path, os.replace) as new:
            documents = map(payloads.decode_exactly, old)
            _write((document for document in documents if number_of(document["id"]) in keep), store, new)
