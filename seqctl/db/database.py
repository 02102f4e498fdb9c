"""What the stores need from a SQL database."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from seqctl.db import parameters
from seqctl.db.parameters import to_json as to_json
from seqctl.db.queries import Dialect, Queries, Query, Rows, Statement, load_queries
from seqctl.errors import ConflictError, StoreError

T = TypeVar("T")
Clock = Callable[[], int]  # microseconds since the epoch

# A generator that yields batches of statements and is sent their rows. It does no I/O itself, so the same code runs
# on our own connection or on the caller's, sync or async.
Plan = Generator[Sequence[Statement], list[Rows], T]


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
    has_row_locks = False
    label: str  # names the store, without secrets
    path: Path | None = None  # its file, if it is one
    clock: Clock | None  # replaces the store's clock, in tests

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

    def run_groups(self, *groups: Sequence[Statement]) -> list[list[Rows]]:
        """Like `run`, with the results grouped as the statements were."""
        results = self.run(*chain(*groups)) if any(groups) else []
        grouped, start = [], 0
        for group in groups:
            grouped.append(results[start : start + len(group)])
            start += len(group)
        return grouped

    def rows(self, statement: Statement) -> Rows:
        return self.run(statement)[0]

    def execute(self, plan: Plan[T]) -> T:
        try:
            statements = next(plan)
            while True:
                statements = plan.send(self.run(*statements))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    def create(self, *, folders: bool = False) -> None:  # noqa: B027
        """Make the database itself, where that is ours to do, and with `folders` those that lead to it."""

    def check_caller(self) -> None:  # noqa: B027
        """Call before writing through `conn=`. Raises if that connection's commit could be lost."""

    def now(self) -> int:
        return int(self.rows(self.queries("db")("now"))[0][0])

    def bind(self, query: Query, params: Mapping[str, Any]) -> list[Any]:
        return parameters.bind(query, params, self.dialect, self.clock() if self.clock else None)

    @abstractmethod
    def _run(self, statements: Sequence[Statement]) -> list[Rows]: ...

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Transaction]:
        """For the few transactions in which a later statement depends on the rows of an earlier one."""

    @abstractmethod
    def pool(self, size: int) -> Pool: ...

    @abstractmethod
    def read_only(self) -> AbstractContextManager[Any]:
        """An ordinary connection that cannot write, for users' SQL."""

    @abstractmethod
    def stream(self, conn: Any, sql: str, params: Sequence[Any]) -> Any:
        """The rows of a query on such a connection, fetched as they are used. Close it. Parameters are `$1`."""

    @abstractmethod
    def translate_error(self, error: Exception) -> StoreError | None:
        """Our error for one that such a connection raised, or None if it is not the database's."""

    @abstractmethod
    def separate(self, connections: int = 1) -> Self:
        """The same database on connections of its own, which no other thread can keep busy."""

    @abstractmethod
    def listen(self, channel: str, queues: Collection[str]) -> Wakeups:
        """Wake-ups for these queues, for the one thread that uses this `separate()` database."""

    @abstractmethod
    def close(self) -> None:
        """Close idle connections. The next use opens a new one."""
