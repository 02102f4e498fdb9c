"""Ordinary psycopg and sqlite3 connections, lent to users' code."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from seqctl.db.database import BusyError
from seqctl.errors import StoreError

_WAIT_S = 5


class PostgresPool:
    def __init__(self, params: dict[str, str], size: int) -> None:
        from psycopg_pool import ConnectionPool

        self._pool = ConnectionPool(
            kwargs={**params, "prepare_threshold": None},  # it may go through a pooler
            min_size=1,
            max_size=size,
            open=False,
            reconnect_timeout=_WAIT_S,  # its waits double, so start afresh rather than outsleep an outage
            check=ConnectionPool.check_connection,
        )

    @contextmanager
    def transaction(self) -> Iterator[Any]:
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


class SqlitePool:
    def __init__(self, connect: Callable[[], sqlite3.Connection], size: int) -> None:
        self._connect = connect
        self._permits = threading.BoundedSemaphore(size)

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        if not self._permits.acquire(timeout=_WAIT_S):
            raise BusyError
        try:
            with closing(self._connect()) as conn, conn:
                conn.isolation_level = "IMMEDIATE"  # the write lock is taken at the first write
                yield conn
        finally:
            self._permits.release()

    def close(self) -> None:
        """It keeps no connection between loans."""
