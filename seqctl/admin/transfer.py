"""Export and import."""

import os
from array import array
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import IO, Any

from seqctl.db.database import to_json
from seqctl.errors import InvalidInputError, SeqctlError
from seqctl.policy import payloads
from seqctl.policy.ids import NumberSet, Repeats
from seqctl.records import AdminStore, Record, Scope

_MAX_EDIT_BYTES = 16 << 20


def export(records: Iterable[Record], file: IO[bytes]) -> "array[int]":
    """Write JSON Lines. Returns the numbers of the records written."""
    written = array("q")
    for record in records:
        document = record.as_json()
        document["payload"] = payloads.readable(record.raw, payloads.decode_exactly)
        file.write(to_json(document) + b"\n")
        written.append(record.number)
    file.flush()
    return written


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise InvalidInputError(f"{path} exists, and an export overwrites nothing. Choose a new name.")


def export_to(records: Iterable[Record], path: Path) -> "array[int]":
    """Write a new private file, and return only when it is safely on disk."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        refuse_existing(path)
        raise InvalidInputError(f"Cannot create {path}: {error.strerror}.") from None
    try:
        with open(descriptor, "wb") as file:
            written = export(records, file)
            os.fsync(file)
        folder = os.open(path.absolute().parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except BaseException as error:
        path.unlink()  # half an export must not pass for a whole one
        if isinstance(error, OSError):
            raise SeqctlError(f"Cannot write {path}: {error.strerror}. The store is unchanged.") from None
        raise
    return written


def _content(record: Record) -> int:
    return hash((record.fingerprint, to_json(payloads.readable(record.raw, payloads.decode_exactly))))


class Import:
    """Adds the records that are new, and gives those still in the store their edited payloads.

    A record that an earlier import has seen is not new, unless `again`: it may have been done since.
    """

    def __init__(self, shelf: AdminStore, *, again: bool = False) -> None:
        self.tally = Counter(added=0, updated=0, skipped=0)  # right after an interruption too
        self.seen_before = 0  # of those skipped
        self._shelf = shelf
        self._again = again
        self._present, self._places, self._contents = NumberSet(), NumberSet(), NumberSet()
        self._lines = Repeats()
        self._edits: dict[int, bytes] = {}
        self._empty = True
        for record in chain.from_iterable(shelf.scan(Scope())):
            self._present.add(hash(record.fingerprint))
            self._places.add(hash((record.fingerprint, record.place)))
            self._contents.add(_content(record))
            self._empty = False

    def _has(self, record: Record) -> bool:
        return not self._empty and hash(record.fingerprint) in self._present

    def parse(self, document: Any) -> Record:
        record = self._shelf.parse(document)
        if self._lines.repeats(record.number, hash(record.fingerprint)):
            raise InvalidInputError(
                f"An earlier line has the id {record.id} too. Remove one, or give it another id."
            )
        if self._has(record) and hash((record.fingerprint, record.place)) not in self._places:
            raise InvalidInputError(
                f"{record.id} is still in the store, where only its payload can be edited. Remove it first."
            )
        return record

    def store(self, batch: list[Record]) -> None:
        new: list[Record] = []
        present: list[Record] = []
        for record in batch:
            (present if self._has(record) else new).append(record)
        edits = {record.number: record.raw for record in present if _content(record) not in self._contents}
        added = self._shelf.restore(new, once=not self._again) if new else 0
        if seen := batch if self._again else present:
            self._shelf.remember(seen)
        self.seen_before += len(new) - added
        self.tally.update(added=added, skipped=len(batch) - added - len(edits))
        self._edits |= edits
        if edits and sum(map(len, self._edits.values())) + 100 * len(self._edits) > _MAX_EDIT_BYTES:
            self.finish()

    def finish(self) -> None:
        """Edits wait until there are many, since Redis takes a pass over a whole list for them."""
        updated = self._shelf.edit(self._edits) if self._edits else 0
        self.tally.update(updated=updated, skipped=len(self._edits) - updated)
        self._edits.clear()
