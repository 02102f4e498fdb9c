"""SQLite: one connection, on a file or in memory."""

import os
import select
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar
from uuid import uuid4

from seqctl.db.database import Database, Pool, Transaction, Wakeups
from seqctl.db.handler_pool import SqlitePool
from seqctl.db.queries import Rows, Statement
from seqctl.errors import ConflictError, MissingTablesError, RejectedValueError, StoreError, UnreachableError
from seqctl.policy.text import printable

T = TypeVar("T")

BUSY_TIMEOUT_S = 30
_RETRY_S = 0.001
_LONG_WRITE_S = 0.012
_MAX_LOG_BYTES = 16 << 20

_instances: "weakref.WeakSet[Sqlite]" = weakref.WeakSet()
_forking: "list[Sqlite]" = []


class Sqlite(Database):
    dialect = "sqlite"

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.label = "memory" if path is None else printable(f"sqlite {_short(path)}")
        self._uri = f"{path.as_uri()}?mode=rw" if path else f"file:/{uuid4().hex}?vfs=memdb"
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._seen_version = 0
        self._changed = False
        self._wrote_at = 0.0
        _instances.add(self)

    def create(self) -> None:
        """Make the file, private to its owner, with a write-ahead log."""
        if self.path is None:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():  # closing a file would drop this process's locks on it
                self.path.touch(0o600)
        except OSError as error:
            raise UnreachableError(f"Cannot create {self.label}: {error.strerror}.") from None
        self._retry_while_locked(
            lambda connection: connection.execute("pragma journal_mode = wal").fetchall()
        )

    def connect(self, timeout_s: float | None = None) -> sqlite3.Connection:
        """A new connection that starts no transaction by itself."""
        if self.path and not self.path.exists():
            raise MissingTablesError(f"There is no file at {self.path}. Check the DSN, or run: seqctl init")
        connection = sqlite3.connect(
            self._uri, BUSY_TIMEOUT_S, uri=True, isolation_level=None, check_same_thread=False
        )
        connection.execute("pragma synchronous = full")
        connection.execute("pragma temp_store = memory")  # RETURNING and IN make a small table each time
        connection.execute(f"pragma journal_size_limit = {_MAX_LOG_BYTES}")
        if timeout_s is not None:
            connection.execute(f"pragma busy_timeout = {timeout_s * 1000:.0f}")
        return connection

    def _retry_while_locked(self, step: Callable[..., T], *arguments: Any) -> T:
        """Run a step on our connection, again and again while the file is locked.

        SQLite's own waiting backs off to 100 ms, and so never gets in between a busy writer's transactions.
        """
        began = time.monotonic()
        with self._lock:
            while True:
                try:
                    self._connection = self._connection or self.connect(_RETRY_S)
                    return step(self._connection, *arguments)
                except BaseException as error:
                    if self._connection:
                        self._connection.rollback()
                    if not isinstance(error, sqlite3.Error):
                        raise
                    waited = time.monotonic() - began
                    if _code(error) != "BUSY" or waited > BUSY_TIMEOUT_S:
                        raise self.translate(error) from None
                time.sleep(min(waited / 100, 0.05))

    def translate(self, error: sqlite3.Error) -> StoreError:
        code = _code(error)
        if str(error).startswith("no such table"):
            return MissingTablesError(f"{self.label}: {error}. Check the DSN, or run: seqctl init")
        if code == "BUSY":
            return UnreachableError(f"{self.label} is locked by another process. End its transaction.")
        if code in ("CANTOPEN", "NOTADB", "CORRUPT", "IOERR"):
            return UnreachableError(f"Cannot use {self.label}: {error}. Check the path and the disk.")
        if code == "CONSTRAINT":
            return ConflictError(f"{self.label}: {error}. Nothing changed; try again.")
        if code == "TOOBIG":
            return RejectedValueError(f"{self.label} cannot store this: {error}.")
        advice = {"FULL": " Free some disk space.", "READONLY": " Run as the file's owner."}
        return StoreError(f"{self.label} refused: {error}.{advice.get(code, '')}")

    def _now_parameter(self) -> int:
        return self.clock() if self.clock else time.time_ns() // 1000

    def _execute(self, connection: sqlite3.Connection, statements: Sequence[Statement]) -> list[Rows]:
        return [
            connection.execute(query.sql, self.bind(query, params)).fetchall() if query.sql else []
            for query, params in statements
        ]

    def _run(self, statements: Sequence[Statement]) -> list[Rows]:
        writes = any(query.writes and query.sql for query, _ in statements)
        if writes:
            return self._retry_while_locked(self._write, statements)
        return self._retry_while_locked(
            self._report if statements and statements[-1][0].report else self._execute, statements
        )

    def _report(self, connection: sqlite3.Connection, statements: Sequence[Statement]) -> list[Rows]:
        connection.execute("pragma temp_store = file")  # it may sort a whole table
        try:
            return self._execute(connection, statements)
        finally:
            connection.execute("pragma temp_store = memory")

    def _write(self, connection: sqlite3.Connection, statements: Sequence[Statement]) -> list[Rows]:
        began = _begin(connection)
        results = self._execute(connection, statements)
        self._commit(connection, began)
        return results

    def _commit(self, connection: sqlite3.Connection, began: float) -> None:
        connection.commit()
        self._wrote_at = time.monotonic()
        if self._wrote_at - began > _LONG_WRITE_S:  # bulk work: let those who waited have a turn
            time.sleep(2 * _RETRY_S)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with self._lock:
            connection, began = self._retry_while_locked(lambda connection: (connection, _begin(connection)))

            def run(*statements: Statement, commit: bool = False) -> list[Rows]:
                results = self._execute(connection, statements)
                if commit:
                    self._commit(connection, began)
                return results

            try:
                yield run
            except sqlite3.Error as error:
                raise self.translate(error) from None
            finally:
                connection.rollback()

    def pool(self, size: int) -> Pool:
        return SqlitePool(self.connect, size)

    @contextmanager
    def read_only(self) -> Iterator[Any]:
        with closing(self.connect()) as connection:
            connection.execute("pragma query_only = on")
            yield connection

    def translate_error(self, error: Exception) -> StoreError | None:
        return self.translate(error) if isinstance(error, sqlite3.Error) else None

    def separate(self, connections: int = 1) -> Self:
        other = type(self)(self.path)
        other._uri, other.clock = self._uri, self.clock
        if self.path is None:
            other._lock = self._lock  # memory has no log, so a writer would make readers sleep and retry
        return other

    def listen(self, channel: str) -> Wakeups:
        return self

    def _look(self) -> bool:
        try:
            version = self._retry_while_locked(
                lambda connection: connection.execute("pragma data_version").fetchone()[0]
            )
        except StoreError:
            return self._changed  # the next poll reports it
        self._changed |= bool(version != self._seen_version)
        self._seen_version = version
        return self._changed

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        events = select.poll()
        events.register(wake_fd, select.POLLIN)
        until = time.monotonic() + timeout_s
        while (now := time.monotonic()) < until:
            step_s = min(max(0.001, (now - self._wrote_at) / 50), 0.04)  # look less often as it stays quiet
            if events.poll(min(step_s, until - now) * 1000) or self._look():
                return

    def take(self) -> set[str]:
        changed, self._changed = self._look(), False  # a busy worker never waits, so look here too
        return {""} if changed else set()

    def close(self) -> None:
        with self._lock:
            if self._connection and self.path:  # closing the last connection to memory would erase it
                self._connection.close()
                self._connection = None

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()


def _begin(connection: sqlite3.Connection) -> float:
    """Take the write lock first: a reader that upgrades fails at once, and the clock is read after the wait."""
    connection.execute("begin immediate")
    return time.monotonic()


def _code(error: sqlite3.Error) -> str:
    return str(getattr(error, "sqlite_errorname", "")).removeprefix("SQLITE_").partition("_")[0]


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _before_fork() -> None:
    """A connection carried across fork makes the child believe that it holds the parent's file locks."""
    databases = sorted(_instances, key=id)
    while True:  # one of them may be waiting for another, so never wait while holding any
        held = [database for database in databases if database._lock.acquire(blocking=False)]
        if len(held) == len(databases):
            break
        for database in held:
            database._lock.release()
        time.sleep(0.001)
    _forking[:] = held
    for database in held:
        database.close()


def _after_fork() -> None:
    held, _forking[:] = _forking[:], []
    for database in held:
        database._lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
