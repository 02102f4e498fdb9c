"""Storing a file of payloads as jobs or messages, each line once, however many runs that takes.

The store keeps how many lines of the file it has, and raises that number in the same step as it stores a batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol
from uuid import uuid4

from seqctl.db.database import Database, Plan, Transaction, to_json

Batches = Iterable[list[bytes]]  # read twice, so not an iterator
Storing = Callable[[list[bytes]], Plan[Any]]


class FileLoad(Protocol):
    stored: int  # lines that this run stored; another run stored the others
    if_stopped: str  # tells the user what an early end leaves

    def run(self) -> Iterator[int]:
        """Yields the number of lines in each batch, once it is stored."""

    def finish(self) -> None:
        """Forget the file, so that it can be sent again. Call this last: until then, another run adds nothing."""


class Position(NamedTuple):
    run: str  # random; tells one sending of a file from the next
    stored: int


class ResumableLoad(ABC):
    """Two runs are of the same file if their payloads and their `destination` (queue, type, options) are equal."""

    if_stopped = "Run it again for the rest: nothing is doubled."

    def __init__(self, batches: Batches, destination: object) -> None:
        digest = blake2b(to_json(destination), digest_size=16)
        for batch in batches:
            digest.update(b"\n".join(batch) + b"\n")
        self.stored = 0
        self._batches = batches
        self._file = digest.hexdigest()
        self._run = uuid4().hex

    def run(self) -> Iterator[int]:
        self._run, stored = self._begin()
        end, ended = 0, False
        for batch in self._batches:
            end += len(batch)
            while stored < end and not ended:
                rest = batch[stored - end :]
                if self._store(stored, rest):
                    self.stored, stored = self.stored + len(rest), end
                elif (now := self._position()) and now.run == self._run:
                    stored = now.stored
                else:
                    ended = True  # another process has stored the last line, and forgotten the file
            yield len(batch)

    @abstractmethod
    def _begin(self) -> Position:
        """Join the unfinished run of this file, or else record this one."""

    @abstractmethod
    def _position(self) -> Position | None: ...

    @abstractmethod
    def _store(self, stored: int, raws: list[bytes]) -> bool:
        """Store the payloads that follow line `stored`. False, with nothing stored, if the run is past it."""

    @abstractmethod
    def finish(self) -> None: ...


class SqlLoad(ResumableLoad):
    def __init__(self, db: Database, batches: Batches, destination: object, storing: Storing) -> None:
        super().__init__(batches, destination)
        self._db = db
        self._queries = db.queries("db")
        self._storing = storing

    def _begin(self) -> Position:
        return Position(*self._db.rows(self._queries("begin_file", file=self._file, run=self._run))[0])

    def _position(self) -> Position | None:
        rows = self._db.rows(self._queries("file_position", file=self._file))
        return Position(*rows[0]) if rows else None

    def _store(self, stored: int, raws: list[bytes]) -> bool:
        advance = self._queries(
            "advance_file", file=self._file, run=self._run, stored=stored, count=len(raws)
        )
        with self._db.transaction() as run:
            if advanced := bool(run(advance)[0]):
                _execute(self._storing(raws), run)
            run(commit=True)
        return advanced

    def finish(self) -> None:
        self._db.run(self._queries("end_file", file=self._file, run=self._run))


class OneTransactionLoad:
    """Whole or nothing, for a database in which seqctl has no table to keep its place in."""

    if_stopped = "The file is stored in one transaction, so none of it is there."

    def __init__(self, db: Database, batches: Batches, storing: Storing) -> None:
        self.stored = 0
        self._db = db
        self._batches = batches
        self._storing = storing

    def run(self) -> Iterator[int]:
        with self._db.transaction() as run:
            for batch in self._batches:
                _execute(self._storing(batch), run)
                self.stored += len(batch)
                yield len(batch)
            self.if_stopped = "The file is stored in one transaction, so all of it is there, or none."
            run(commit=True)

    def finish(self) -> None:
        """There is nothing to forget."""


def _execute(plan: Plan[Any], run: Transaction) -> None:
    try:
        statements = next(plan)
        while True:
            statements = plan.send(run(*statements))
    except StopIteration:
        pass
