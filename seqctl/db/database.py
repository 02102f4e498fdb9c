"""What the stores need from a SQL database."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import msgspec

from seqctl.db.queries import Dialect, Lines, Queries, Query, Rows, Statement, load_queries
from seqctl.errors import ConflictError, StoreError

T = TypeVar("T")
Clock = Callable[[], int]  # microseconds since the epoch

# Yields statements and is sent their rows, so that one piece of code serves our connections and our callers'.
Plan = Generator[Sequence[Statement], list[Rows], T]

to_json = msgspec.json.Encoder().encode
_PLAIN = frozenset((str, int, type(None)))


class Transaction(Protocol):
    def __call__(self, *statements: Statement, commit: bool = False) -> list[Rows]:
        """Run statements in one round trip. Nothing lasts unless the final call commits."""


class Wakeups(Protocol):
    """Hints that work has arrived. They can be lost, so whoever waits for one also polls."""

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        """Sleep until a hint comes, the file descriptor `wake_fd` is readable, or the time is up."""

    def take(self) -> set[str]:
        """The hints since the last call. An empty one says only that something changed."""


class BusyError(Exception):
    """Someone else has the row, or every connection."""


class Pool(Protocol):
    """A bounded number of ordinary psycopg or sqlite3 connections, for users' code."""

    def transaction(self) -> AbstractContextManager[Any]:
        """Commits when the block ends, and rolls back when it raises. `BusyError` if none comes free."""

    def close(self) -> None: ...


class Database(ABC):
    """Safe across threads and after fork. It connects on first use."""

    dialect: Dialect
    label: str  # names the store, without secrets
    path: Path | None = None  # its file, if it is one
    clock: Clock | None = None  # replaces the store's clock, in tests

    def queries(self, package: str) -> Queries:
        return load_queries(package, self.dialect)

    def run(self, *statements: Statement) -> list[Rows]:
        """Run statements as one transaction, in one round trip. Each sees what was committed before it."""
        for _ in range(4):
            try:
                return self._run(statements)
            except ConflictError:
                continue
        return self._run(statements)

    def rows(self, statement: Statement) -> Rows:
        return self.run(statement)[0]

    def execute(self, plan: Plan[T]) -> T:
        try:
            statements = next(plan)
            while True:
                statements = plan.send(self.run(*statements))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    def create(self) -> None:  # noqa: B027
        """Make the database itself, where that is ours to do."""

    def now(self) -> int:
        return int(self.rows(self.queries("db")("now"))[0][0])

    def bind(self, query: Query, params: Mapping[str, Any]) -> dict[str, Any]:
        """A statement's parameters as text, whole numbers and None, which every client library accepts."""
        bound = {}
        for name in query.names:
            value = self._now_parameter() if name == "now" else params[name]
            if type(value) in _PLAIN:
                pass
            elif isinstance(value, Lines):
                joined = b"\x1e".join(value).decode()
                value = joined if self.dialect == "postgres" else to_json(joined.split("\x1e")).decode()
            elif isinstance(value, list | dict | tuple):
                value = to_json(value).decode()
            elif isinstance(value, bool):
                value = int(value)
            bound[name] = value
        return bound

    def _now_parameter(self) -> int | None:
        return self.clock() if self.clock else None

    @abstractmethod
    def _run(self, statements: Sequence[Statement]) -> list[Rows]: ...

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Transaction]:
        """For the few transactions that must think between statements."""

    @abstractmethod
    def pool(self, size: int) -> Pool: ...

    @abstractmethod
    def read_only(self) -> AbstractContextManager[Any]:
        """An ordinary connection that cannot write, for users' SQL. Parameters are `$1`, or `?` on SQLite."""

    @abstractmethod
    def translate_error(self, error: Exception) -> StoreError | None:
        """Our error for one that such a connection raised, or None if it is not the database's."""

    @abstractmethod
    def separate(self, connections: int = 1) -> Self:
        """The same database on connections of its own, which no other thread can keep busy."""

    @abstractmethod
    def listen(self, channel: str) -> Wakeups:
        """Wake-ups for the one thread that uses this `separate()` database."""

    @abstractmethod
    def close(self) -> None:
        """Close idle connections. The next use opens a new one."""
