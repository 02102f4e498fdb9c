"""Ordinary psycopg and sqlite3 connections, for users' handlers."""

import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Literal, Self, cast

from seqctl.db.database import BusyError
from seqctl.db.pooler import SpareConnection
from seqctl.db.sqlite_guard import Guard, LockBusyError
from seqctl.errors import StoreError

_WAIT_S = 5
# The statements before which sqlite3 begins a transaction by itself, after any comments.
_WRITE = re.compile(r"(?:\s|--[^\n]*\n|/\*.*?\*/)*+(?:insert|update|delete|replace)\b", re.I | re.S)


class PostgresPool:
    def __init__(self, params: dict[str, str], size: int) -> None:
        from psycopg_pool import ConnectionPool

        self._pool = ConnectionPool(
            kwargs={**params, "prepare_threshold": None},  # prepared statements break behind a pooler
            min_size=1,
            max_size=size,
            open=False,
            reconnect_timeout=_WAIT_S,  # the pool doubles its waits, and would sleep long past an outage
            check=ConnectionPool.check_connection,
        )
        self._spare = SpareConnection(params)

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        with self._spare.turn(_WAIT_S), self._borrow() as conn:
            if _begin(conn) != conn.info.backend_pid:  # a pooler invents the process id that it reports
                self._spare.require(conn)
            yield conn

    @contextmanager
    def _borrow(self) -> Iterator[Any]:
        from psycopg.pq import TransactionStatus
        from psycopg.rows import tuple_row
        from psycopg_pool import PoolTimeout

        self._pool.open()
        try:
            conn = self._pool.getconn(_WAIT_S)
        except PoolTimeout:
            raise BusyError from None
        try:
            with conn:  # a pooled connection stays open
                yield conn
                if conn.closed or conn.info.transaction_status == TransactionStatus.INERROR:
                    # Leaving the block would roll back in silence, and the work would pass for done.
                    raise StoreError(
                        "The handler caught a database error, so its writes were rolled back. "
                        "Let the error through, or put that statement in `with message.conn.transaction():`."
                    )
        finally:
            conn.row_factory = tuple_row  # the next borrower expects the default
            self._pool.putconn(conn)

    def close(self) -> None:
        self._pool.close(timeout=0.1)
        self._spare.close()


def _begin(conn: Any) -> int:
    """Begin a transaction that may stay open for as long as a handler runs. Returns the server's process id.

    A role's limits on that would end it after the handler's effect and before its commit, on every read.
    """
    limits = ["idle_in_transaction_session_timeout"]
    limits += ["transaction_timeout"] if conn.info.server_version >= 170000 else []
    lift = ", ".join(f"set_config('{name}', '0', true)" for name in limits)
    return int(conn.execute(f"select pg_backend_pid(), {lift}").fetchone()[0])


class _GuardedCursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        with _guarded(self.connection, sql):
            return super().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Self:
        with _guarded(self.connection, sql):
            return super().executemany(sql, parameters)

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        self.connection.commit()  # as sqlite3 would, but this also releases the guard's lock
        return super().executescript(script)


class _GuardedConnection(sqlite3.Connection):
    """Begins its transactions through a guard, so that they keep the write lock while a handler copies files."""

    guard: Guard | None = None

    def cursor(self, factory: Any = _GuardedCursor) -> Any:
        return super().cursor(factory)

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Any:
        return self.cursor().executemany(sql, parameters)

    def executescript(self, script: str, /) -> Any:
        return self.cursor().executescript(script)

    def commit(self) -> None:
        with _guarded(self):
            super().commit()

    def rollback(self) -> None:
        with _guarded(self):
            super().rollback()

    def __exit__(self, *error: Any) -> Literal[False]:
        with _guarded(self):
            return super().__exit__(*error)


@contextmanager
def _guarded(conn: Any, sql: str = "") -> Iterator[None]:
    """Take the write lock before a transaction's first write, and release it once the transaction has ended."""
    guard = conn.guard
    while guard and not conn.in_transaction and conn.isolation_level is not None and _WRITE.match(sql):
        with suppress(LockBusyError):
            guard.begin()
    try:
        yield
    finally:
        if guard and not conn.in_transaction:
            guard.end()


class SqlitePool:
    def __init__(self, open_connection: Callable[..., Guard], size: int) -> None:
        self._open = open_connection
        self._permits = threading.BoundedSemaphore(size)

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        if not self._permits.acquire(timeout=_WAIT_S):
            raise BusyError
        try:
            with closing(self._open(factory=_GuardedConnection)) as guard, guard.connection as conn:
                cast(_GuardedConnection, conn).guard = guard
                conn.isolation_level = "IMMEDIATE"  # the write lock is taken at the first write
                yield conn
        except LockBusyError:  # another process was opening or closing the file at that moment
            raise BusyError from None
        finally:
            self._permits.release()

    def close(self) -> None:
        """It keeps no connection between transactions."""
