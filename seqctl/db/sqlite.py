"""SQLite: one connection, on a file or in memory."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar
from uuid import uuid4

from seqctl.db.database import Clock, Database, Pool, Transaction, Wakeups
from seqctl.db.handler_pool import SqlitePool
from seqctl.db.parameters import bind, named
from seqctl.db.queries import Query, Rows, Statement
from seqctl.db.sqlite_files import FilesChangedError
from seqctl.db.sqlite_guard import FileGuard, Guard, Unguarded
from seqctl.db.sqlite_wakeups import DataVersionWakeups
from seqctl.errors import (
    ConflictError,
    InvalidInputError,
    MissingTablesError,
    RejectedValueError,
    SeqctlError,
    StoreDownError,
    StoreError,
    UnreachableError,
)
from seqctl.policy.text import printable

T = TypeVar("T")

BUSY_TIMEOUT_S = 30
_OLDEST_VERSION = (3, 35)  # the first with RETURNING
_RETRY_S = 0.001
_LONG_WRITE_S = 0.012
_MAX_LOG_BYTES = 16 << 20
# A producer checks its files before every write. A poller acknowledges no new work, so it may check less often.
_POLLER_TRUST_S = 0.005

_instances: "weakref.WeakSet[Sqlite]" = weakref.WeakSet()
_forking: "list[Sqlite]" = []


class StoreChangedError(SeqctlError):
    """A worker's files were deleted or replaced. Not a `StoreError`, which the worker would wait out."""

    exit_code = 3


class Sqlite(Database):
    dialect = "sqlite"
    _guard: Guard | None = None

    def __init__(self, path: Path | None, clock: Clock | None = None) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_VERSION:
            raise InvalidInputError(
                f"This Python has SQLite {sqlite3.sqlite_version}, and seqctl needs 3.35 or later. "
                "Use a Python with a newer SQLite, or Postgres."
            )
        self.path = path
        self.clock = clock
        self.label = "memory" if path is None else printable(f"sqlite {_short(path)}")
        self._uri = f"{path.as_uri()}?mode=rw" if path else f"file:/{uuid4().hex}?vfs=memdb"
        self._lock = threading.RLock()
        self._stops_on_change = False
        self._change: str | None = None  # the first thing that happened to its files
        self._for_callers: Sqlite | None = None
        self._wrote_at = 0.0
        _instances.add(self)

    @property
    def _connection(self) -> sqlite3.Connection | None:
        return self._guard.connection if self._guard else None

    def create(self, *, folders: bool = False) -> None:
        """Make the file, private to its owner, with a write-ahead log."""
        if self.path is None:
            return
        try:
            if folders:  # otherwise a volume that is not mounted would get a second, empty store
                self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():  # closing a file would drop this process's locks on it
                self.path.touch(0o600)
        except FileNotFoundError:
            raise UnreachableError(
                f"Cannot create {self.label}: there is no such folder. Check the DSN, or run: seqctl init"
            ) from None
        except OSError as error:
            raise UnreachableError(f"Cannot create {self.label}: {error.strerror}.") from None
        self._retry_while_locked(_pragma, "journal_mode = wal")

    def connect(self, timeout_s: float | None = None) -> sqlite3.Connection:
        """A new connection that starts no transaction by itself."""
        self._require_file()
        return self._connect(timeout_s)

    def _require_file(self) -> None:
        if self.path and not self.path.exists():
            raise MissingTablesError(f"There is no file at {self.path}. Check the DSN, or run: seqctl init")

    def _connect(self, timeout_s: float | None = None, **options: Any) -> sqlite3.Connection:
        connection: sqlite3.Connection = sqlite3.connect(
            self._uri,
            timeout=BUSY_TIMEOUT_S,
            uri=True,
            isolation_level=None,
            check_same_thread=False,
            **options,
        )
        try:
            connection.execute("pragma synchronous = full")
            connection.execute("pragma fullfsync = on")  # on macOS, a plain fsync stops at the drive's cache
            connection.execute("pragma temp_store = memory")  # RETURNING and IN make a small table each time
            connection.execute(f"pragma journal_size_limit = {_MAX_LOG_BYTES}")
            if timeout_s is not None:
                connection.execute(f"pragma busy_timeout = {timeout_s * 1000:.0f}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _open(self, timeout_s: float | None = None, **options: Any) -> Guard:
        self._require_file()
        connect = partial(self._connect, timeout_s, **options)
        trust_s = _POLLER_TRUST_S if self._stops_on_change else 0
        return FileGuard(self.path, connect, trust_s) if self.path else Unguarded(connect())

    def _retry_while_locked(self, step: Callable[..., T], *arguments: Any) -> T:
        """Run a step on our connection, again and again while the file is locked.

        SQLite's own waiting backs off to 100 ms, and so never gets in between a busy writer's transactions.
        """
        began = time.monotonic()
        with self._lock:
            while True:
                try:
                    self._guard = self._guard or self._open(_RETRY_S)
                    return step(self._guard, *arguments)
                except FilesChangedError as error:
                    self._disconnect()
                    self._change = self._change or f"{self.label} {error}"
                    # A producer opens the files afresh on its next call. A worker stops, since the work that
                    # it holds and the handlers that it registered are in the old ones.
                    kind = StoreChangedError if self._stops_on_change else UnreachableError
                    raise kind(f"{self.label} {error}") from None
                except BaseException as error:
                    if self._guard:
                        _roll_back(self._guard)
                    if isinstance(error, OSError) and error.filename:
                        raise UnreachableError(
                            f"Cannot use {self.label}: {error.strerror}. Check the path and its permissions."
                        ) from None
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
            return StoreDownError(f"{self.label} is locked by another process. End its transaction.")
        if code in ("CANTOPEN", "NOTADB", "CORRUPT", "IOERR"):
            return UnreachableError(f"Cannot use {self.label}: {error}. Check the path and the disk.")
        if code == "CONSTRAINT":
            return ConflictError(f"{self.label}: {error}. Nothing changed; try again.")
        if code == "TOOBIG":
            return RejectedValueError(f"{self.label} cannot store this: {error}.")
        advice = {"FULL": " Free some disk space.", "READONLY": " Run as the file's owner."}
        return StoreError(f"{self.label} refused: {error}.{advice.get(code, '')}")

    def bind(self, query: Query, params: Mapping[str, Any]) -> list[Any]:
        return bind(query, params, self.dialect, self.clock() if self.clock else time.time_ns() // 1000)

    def _execute(self, connection: sqlite3.Connection, statements: Sequence[Statement]) -> list[Rows]:
        return [
            connection.execute(query.sql, named(query, self.bind(query, params))).fetchall()
            if query.sql
            else []
            for query, params in statements
        ]

    def _run(self, statements: Sequence[Statement]) -> list[Rows]:
        for query, _ in statements:
            if query.writes and query.sql:
                return self._retry_while_locked(self._write, statements)
        return self._retry_while_locked(self._read, statements)

    def _read(self, guard: Guard, statements: Sequence[Statement]) -> list[Rows]:
        guard.check()
        connection = guard.connection
        if not (statements and statements[-1][0].report):
            return self._execute(connection, statements)
        connection.execute("pragma temp_store = file")  # a report may sort a whole table
        try:
            return self._execute(connection, statements)
        finally:
            connection.execute("pragma temp_store = memory")

    def _write(self, guard: Guard, statements: Sequence[Statement]) -> list[Rows]:
        began = _begin(guard, keep_lock=self._stops_on_change or threading.active_count() > 1)
        results = self._execute(guard.connection, statements)
        self._commit(guard, began)
        return results

    def _commit(self, guard: Guard, began: float) -> None:
        guard.commit()
        self._wrote_at = time.monotonic()
        if self._wrote_at - began > _LONG_WRITE_S:  # bulk work: let those who waited have a turn
            time.sleep(2 * _RETRY_S)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        with self._lock:
            guard, began = self._retry_while_locked(lambda guard: (guard, _begin(guard)))

            def run(*statements: Statement, commit: bool = False) -> list[Rows]:
                results = self._execute(guard.connection, statements)
                if commit:
                    self._commit(guard, began)
                return results

            try:
                yield run
            except sqlite3.Error as error:
                raise self.translate(error) from None
            finally:
                _roll_back(guard)

    def check_caller(self) -> None:
        """Call before writing through `conn=`. Raises if that connection's commit could be lost."""
        if self.path is None:
            return
        # On a connection of its own, since ours may be waiting for the caller's write lock.
        db = self._for_callers = self._for_callers or self.separate()
        if change := self._change or db._change:  # we can open the new files, but the caller keeps the old
            raise UnreachableError(f"{change} Until this process restarts, conn= is refused.")
        db._retry_while_locked(lambda guard: guard.check())

    def pool(self, size: int) -> Pool:
        return SqlitePool(self._open, size)

    @contextmanager
    def read_only(self) -> Iterator[Any]:
        with closing(self.connect()) as connection:
            connection.execute("pragma query_only = on")
            yield connection

    def stream(self, conn: Any, sql: str, params: Sequence[Any]) -> Any:
        conn.execute("pragma temp_store = file")  # the query may sort more than fits in memory
        return conn.execute(sql, {str(number): value for number, value in enumerate(params, 1)})

    def translate_error(self, error: Exception) -> StoreError | None:
        if isinstance(error, FilesChangedError):
            return UnreachableError(f"{self.label} {error}")
        return self.translate(error) if isinstance(error, sqlite3.Error) else None

    def separate(self, connections: int = 1) -> Self:
        other = type(self)(self.path, self.clock)
        other._uri = self._uri
        if self.path is None:
            other._lock = self._lock  # memory has no log, so a writer would make readers sleep and retry
        return other

    def listen(self, channel: str, queues: Collection[str]) -> Wakeups:
        self._stops_on_change = True
        return DataVersionWakeups(
            partial(self._retry_while_locked, _pragma, "data_version"), lambda: self._wrote_at
        )

    def close(self) -> None:
        if self._for_callers:
            self._for_callers.close()
        self._disconnect()

    def _disconnect(self) -> None:
        with self._lock:
            if self._guard and self.path:  # closing the last connection to memory would erase it
                guard, self._guard = self._guard, None
                guard.close()

    def __del__(self) -> None:
        try:
            if self._guard:
                self._guard.close()
        except Exception:  # at exit, the modules that closing needs may be gone
            pass


def _pragma(guard: Guard, text: str) -> Any:
    guard.check()
    return guard.connection.execute(f"pragma {text}").fetchall()[0][0]


def _begin(guard: Guard, *, keep_lock: bool = True) -> float:
    """Take the write lock first: a reader that upgrades fails at once, and the clock is read after the wait."""
    guard.begin(keep_lock=keep_lock)
    return time.monotonic()


def _roll_back(guard: Guard) -> None:
    try:
        guard.connection.rollback()
    finally:
        guard.end()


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
