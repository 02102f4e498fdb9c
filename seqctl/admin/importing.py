"""Importing an export. What happens to a record depends on what this store knows of it:

    still here, or here by `queues move`    it takes the file's payload
    taken from here by `remove --export`    added
    from another store, or from 0.1.0       added
    imported before                         skipped, unless `again`
    gone from here in any other way         skipped, unless `again`: it has probably been done

The whole file is read and checked before anything is stored.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

import msgspec

from seqctl.admin import jsonlines
from seqctl.admin.export import Stamp
from seqctl.admin.spool import Spool, spooled
from seqctl.errors import InvalidInputError
from seqctl.policy.ids import NumberSet, Repeats
from seqctl.records import AdminStore, LedgerEntry, Origin, Record, Scope, canonical

_MAX_EDIT_BYTES = 16 << 20
_SEQUENCE_IDS = range(1, 10**15)  # a dead letter whose id was taken has one above these


class _Line(msgspec.Struct, gc=False):
    record: Record
    origin: Origin
    highest_id: int | None  # of its store, at the time of the export
    event: str | None = None  # what the ledger says of it
    number_here: int | None = None  # the number that it has in this store, if it is here


@dataclass
class Tally:
    added: int = 0
    updated: int = 0
    unchanged: int = 0  # in the store, with that payload or running
    imported_before: int = 0
    gone: int = 0

    @property
    def skipped(self) -> int:
        return self.unchanged + self.imported_before + self.gone


class _Reader:
    """Parses lines, and follows their stamps to tell whether the file is whole."""

    def __init__(self, store: AdminStore) -> None:
        self._store = store
        self._repeats = Repeats()
        self._firsts = self._lasts = self._previous = 0  # counts, because exports may be joined with cat
        self.has_gaps = False  # someone has filtered or sorted the lines

    def parse(self, document: Any) -> _Line:
        record = self._store.parse(document)
        stamp = self._stamp(document["export"]) if "export" in document else Stamp(0)
        origin = record.origin(stamp.store)
        if self._repeats.repeats(record.number, hash(origin)):
            raise InvalidInputError(f"An earlier line has the id {record.id} too. Remove one of them.")
        return _Line(record, origin, stamp.highest_id)

    def _stamp(self, value: Any) -> Stamp:
        try:
            stamp = msgspec.convert(value, Stamp)
        except msgspec.ValidationError:
            stamp = Stamp(0)
        if stamp.line < 1 or len(stamp.store) > 64 or not (stamp.store or "0").isalnum():
            raise InvalidInputError("The key 'export' is not as export writes it. Put it back as it was.")
        self._firsts += stamp.line == 1
        self._lasts += stamp.last
        self.has_gaps |= stamp.line not in (1, self._previous + 1)
        self._previous = stamp.line
        return stamp

    @property
    def lacks_end(self) -> bool:
        return bool(self._previous) and self._lasts < max(1, self._firsts)


def _look_up(
    store: AdminStore, batches: Iterable[list[_Line]], numbers: "array[int]"
) -> Iterator[list[_Line]]:
    """Fills in each line from the ledger, and collects in `numbers` the records that may be in the store."""
    here = store.ledger.store_id()
    for batch in batches:
        entries: dict[tuple[int, int], dict[str, LedgerEntry]] = defaultdict(dict)
        for found in store.ledger.entries([line.origin for line in batch]):
            entries[found.origin[1:]][found.origin.store] = found
        # A line that names no store may be about the record with its number here, but never about a copy.
        copies = store.ledger.origins_of([line.origin.number for line in batch if not line.origin.store])
        for line in batch:
            source, number, _ = line.origin
            by_store = entries.get(line.origin[1:], {})
            if not source and number in copies:
                by_store.pop(here, None)
            # An entry or a line that names no store matches any.
            others = by_store.get("") if source else by_store.get(here) or next(iter(by_store.values()), None)
            if entry := by_store.get(source) or others:
                line.origin, line.event = entry.origin, entry.event
            if entry and entry.event == "moved":
                line.number_here = entry.copy
            elif entry and entry.event == "imported" and entry.origin.store == here:
                pass  # it has left this store and come back, so whatever has its number now is another record
            elif source == here or (not source and number not in copies):
                line.number_here = number
            if line.number_here is not None:
                numbers.append(line.number_here)
        yield batch


class _Stored:
    """What the store holds under some numbers. It keeps hashes, so that millions fit in memory."""

    def __init__(self, store: AdminStore, numbers: "array[int]") -> None:
        self._records, self._places, self._contents = NumberSet(), NumberSet(), NumberSet()
        self._numbers, self._ages = NumberSet(), NumberSet()
        for record in chain.from_iterable(store.scan(Scope(numbers)) if numbers else ()):
            self._records.add(hash((record.number, record.stored_at_ms)))
            self._places.add(hash((record.number, record.place)))
            self._contents.add(hash((record.number, canonical(record.raw))))
            self._numbers.add(record.number)
            self._ages.add(hash((record.number, record.created_at // 1000)))

    def has(self, line: _Line) -> bool:
        return (
            line.number_here is not None
            and hash((line.number_here, line.origin.stored_at_ms)) in self._records
        )

    def has_place(self, line: _Line) -> bool:
        return hash((line.number_here, line.record.place)) in self._places

    def has_payload(self, line: _Line) -> bool:
        return hash((line.number_here, canonical(line.record.raw))) in self._contents

    def has_another_with_its_id(self, line: _Line) -> bool:
        number = line.record.number
        return number in self._numbers and hash((number, line.record.created_at // 1000)) not in self._ages


class Import:
    """A file that has been read and checked. `prepare` makes one."""

    def __init__(self, store: AdminStore, lines: Spool[_Line], stored: _Stored, *, again: bool) -> None:
        self.total = lines.total
        self.tally = Tally()
        self._store = store
        self._lines = lines
        self._stored = stored
        self._again = again
        self._here, self._highest_id = store.ledger.store_id(), store.ledger.highest_id()
        self._any_holds_a_key = self._check()

    def _was_never_here(self, line: _Line) -> bool:
        """Whether a line with this store's id is newer than the dump that this store was restored from."""
        number, highest = line.record.number, self._highest_id
        behind = highest is not None and highest < min(number, line.highest_id or 0)
        return (behind and number in _SEQUENCE_IDS) or self._stored.has_another_with_its_id(line)

    def _is_wanted(self, line: _Line) -> bool:
        """Whether to add a record that is not in the store."""
        if self._again or line.event == "removed":
            return True
        return line.event is None and (line.origin.store != self._here or self._was_never_here(line))

    def _check(self) -> bool:
        """Refuse what could not be stored. Returns whether a record that will be added holds an order key."""
        holders: dict[tuple[str, str], str] = {}
        for batch in self._lines:
            keys = []
            for line in batch:
                id, key = line.record.id, line.record.held_key
                if self._stored.has(line):
                    if not self._stored.has_place(line):
                        raise InvalidInputError(
                            f"{id} is still in the store, where only its payload can be edited. "
                            "Remove it first. Nothing was stored."
                        )
                elif key and self._is_wanted(line):
                    if key in holders:
                        raise InvalidInputError(
                            f"Jobs {holders[key]} and {id} are both detached, with one order key. "
                            "Import one when the other is done. Nothing was stored."
                        )
                    holders[key] = id
                    keys.append(key)
            if taken := self._store.taken_keys(keys):
                raise InvalidInputError(
                    f"Job {holders[min(taken)]} is detached, and jobs here have its order key. "
                    "Import it when they are done. Nothing was stored."
                )
        return bool(holders)

    def run(self) -> Iterator[int]:
        """Yields the number of lines in each batch, once it is stored."""
        # Detached jobs go first, or a worker could give their order keys to other jobs of the same file.
        for batch in self._lines if self._any_holds_a_key else ():
            yield self._add([line for line in batch if line.record.held_key and not self._stored.has(line)])
        edits: dict[int, bytes] = {}
        for batch in self._lines:
            present: list[_Line] = []
            absent: list[_Line] = []
            for line in batch:
                (present if self._stored.has(line) else absent).append(line)
            if self._any_holds_a_key:
                absent = [line for line in absent if not line.record.held_key]
            changed = self._changed_payloads(present)
            edits |= changed
            # Edits wait until there are many, because Redis takes a pass over a whole list to apply them.
            if changed and sum(map(len, edits.values())) + 100 * len(edits) > _MAX_EDIT_BYTES:
                self._edit(edits)
                edits = {}
            yield self._add(absent) + len(present)
        self._edit(edits)

    def _add(self, lines: list[_Line]) -> int:
        wanted = {line.origin: line.record for line in lines if self._is_wanted(line)}
        gone = sum(line.event != "imported" and line.origin not in wanted for line in lines)
        added = self._store.restore(wanted, again=self._again) if wanted else 0
        self.tally.added += added
        self.tally.gone += gone
        self.tally.imported_before += len(lines) - gone - added
        return len(lines)

    def _changed_payloads(self, present: list[_Line]) -> dict[int, bytes]:
        # A line that names no store would be taken for another store's once its record has gone from this one.
        if unnamed := [line.origin for line in present if not line.origin.store and line.event is None]:
            self._store.ledger.mark_imported(unnamed)
        changed = {
            line.number_here: line.record.raw
            for line in present
            if line.number_here is not None and not self._stored.has_payload(line)
        }
        self.tally.unchanged += len(present) - len(changed)
        return changed

    def _edit(self, edits: dict[int, bytes]) -> None:
        updated = self._store.edit(edits) if edits else 0
        self.tally.updated += updated
        self.tally.unchanged += len(edits) - updated


@contextmanager
def prepare(
    store: AdminStore, file: IO[bytes], name: str, *, again: bool = False, partial: bool = False
) -> Iterator[tuple[Import, bool]]:
    """Read and check a file. Also says whether it lacks the last line of its export.

    Such a file is refused, unless `partial` is set or other lines are missing too, which shows that it was filtered.
    """
    store.ledger.require("Imports")
    reader, numbers = _Reader(store), array("q")
    with spooled(_look_up(store, jsonlines.read_batches(file, name, reader.parse), numbers)) as lines:
        if reader.lacks_end and not (partial or reader.has_gaps):
            raise InvalidInputError(
                f"{name} was cut short: the last line of the export is missing. Nothing was stored.\n"
                "Export again, or add --partial to import the lines that are there."
            )
        yield Import(store, lines, _Stored(store, numbers), again=again), reader.lacks_end
