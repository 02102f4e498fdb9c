"""Postgres: a small pool of pipelines."""

import os
import select
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

import psycopg

from seqctl.db.database import Clock, Database, Pool, Transaction, Wakeups
from seqctl.db.dsn import postgres_label, postgres_params
from seqctl.db.handler_pool import PostgresPool
from seqctl.db.notifications import FollowUps
from seqctl.db.pipeline import Bound, Pipeline, translate
from seqctl.db.queries import Query, Rows, Statement
from seqctl.db.schema import MIGRATION
from seqctl.errors import StoreError

REPLY_TIMEOUT_S = 10
_REPORT_TIMEOUT_S = 120
_MAX_TIMEOUT_S = 600
_MIGRATION_TIMEOUT_S = 86_400  # TCP keepalives still find a server that has gone
_QUICK_POLL_S = 0.05

_instances: "weakref.WeakSet[Postgres]" = weakref.WeakSet()


class Postgres(Database):
    """psycopg-pool is not used here: it hides why a connection failed, and its threads do not survive fork."""

    dialect = "postgres"
    has_row_locks = True

    def __init__(
        self, dsn: str, clock: Clock | None = None, *, connections: int = 4, notify: bool = True
    ) -> None:
        """Without `notify`, producers send no notifications, so workers poll quickly in place of listening."""
        self.clock = clock
        self._notify = notify
        self._dsn = dsn
        self.params = postgres_params(dsn)
        self.label = postgres_label(self.params)
        self._size = connections
        self._listen: Query | None = None
        self._hints: set[str] = set()
        self._timeouts: dict[Query, float] = {}
        self._idle: list[Pipeline] = []
        self._forget_connections()
        _instances.add(self)
        # Unlike __del__, this runs at exit before the modules that closing needs are torn down.
        weakref.finalize(self, _close_all, self._idle)

    def _forget_connections(self) -> None:
        """Start an empty pool. After a fork the connections are the parent's, and psycopg leaves those open."""
        self._idle.clear()
        # gevent and eventlet make both cooperative. A lock is much quicker, and a poller takes it for each round trip.
        self._permits = threading.Semaphore(self._size) if self._size > 1 else threading.Lock()

    def _take(self) -> Pipeline:
        self._permits.acquire()
        try:
            while True:
                try:
                    pipeline = self._idle.pop()
                except IndexError:
                    return self._connect()
                if pipeline.alive():
                    return pipeline
                pipeline.close()
        except BaseException:
            self._permits.release()
            raise

    def _connect(self) -> Pipeline:
        pipeline = Pipeline(self.params, self.label)
        if self._listen and not pipeline.pooled:
            pipeline.run([(self._listen, [])], REPLY_TIMEOUT_S)
            pipeline.listening = True
            self._hints.add("")
        return pipeline

    def _give_back(self, pipeline: Pipeline, *, usable: bool) -> None:
        if usable:
            self._idle.append(pipeline)
        else:
            pipeline.close()
        self._permits.release()

    def _send(
        self, pipeline: Pipeline, statements: Sequence[Statement], *, begin: bool = True, commit: bool = True
    ) -> list[Rows]:
        bound: list[Bound] = [
            (
                query,
                [None if value is None else str(value).encode() for value in self.bind(query, p)],
            )
            for query, p in statements
            if query.sql
        ]
        # No reply within the timeout is taken for a dead connection. A query that was slow last time gets longer.
        last = bound[-1][0]
        timeout = self._timeouts.pop(last, 0) or _usual_timeout_s(last)
        began = time.monotonic()
        try:
            results = iter(pipeline.run(bound, timeout, begin=begin, commit=commit))
            return [next(results) if query.sql else [] for query, _ in statements]
        finally:
            if (allowance := 4 * (time.monotonic() - began)) > REPLY_TIMEOUT_S and not last.report:
                self._timeouts[last] = min(allowance, _MAX_TIMEOUT_S)

    def _run(self, statements: Sequence[Statement]) -> list[Rows]:
        if not statements:
            return []
        pipeline, usable = self._take(), False
        try:
            results = self._send(pipeline, statements)
            usable = True
            return results
        finally:
            self._give_back(pipeline, usable=usable)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        pipeline, in_progress = self._take(), False

        def run(*statements: Statement, commit: bool = False) -> list[Rows]:
            nonlocal in_progress
            begin, in_progress = not in_progress, True
            results = self._send(
                pipeline, statements or [self.queries("db")("now")], begin=begin, commit=commit
            )
            in_progress = not commit
            return results

        try:
            yield run
        finally:
            self._give_back(pipeline, usable=not in_progress)

    def pool(self, size: int) -> Pool:
        return PostgresPool(self.params, size)

    @contextmanager
    def read_only(self) -> Iterator[Any]:
        params: dict[str, Any] = self.params
        with psycopg.connect(**params, cursor_factory=psycopg.RawCursor, prepare_threshold=None) as conn:
            conn.read_only = True
            conn.execute("set local statement_timeout = '2min'")
            yield conn

    def stream(self, conn: Any, sql: str, params: Sequence[Any]) -> Any:
        return conn.cursor().stream(sql, params)

    def translate_error(self, error: Exception) -> StoreError | None:
        if not isinstance(error, psycopg.Error):
            return None
        state = error.sqlstate or ("22" if isinstance(error, psycopg.DataError) else None)
        return translate(state, str(error), self.label)

    def separate(self, connections: int = 1) -> Self:
        return type(self)(self._dsn, self.clock, connections=connections, notify=self._notify)

    def listen(self, channel: str, queues: Collection[str]) -> Wakeups:
        # It listens on the connection that also polls, so a half-open one is found and replaced.
        self._listen = Query(f"listen {channel}", "postgres") if self._notify else None
        self.close()
        return FollowUps(self, queues)

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        events = select.poll()
        events.register(wake_fd, select.POLLIN)
        if self._idle and self._idle[0].listening:
            self._hints |= self._idle[0].notifications()
            events.register(self._idle[0].fileno(), select.POLLIN)
        elif timeout_s > _QUICK_POLL_S:  # no notification will come, as behind a pooler
            if not events.poll(_QUICK_POLL_S * 1000):
                self._hints.add("")
            return
        if not self._hints:
            events.poll(timeout_s * 1000)

    def take(self) -> set[str]:
        hints, self._hints = self._hints, set()
        if self._idle:
            if self._idle[0].alive():
                return hints | self._idle[0].notifications()
            self.close()
            hints.add("")
        return hints

    def close(self) -> None:
        _close_all(self._idle)


def _usual_timeout_s(query: Query) -> float:
    if query.report:
        return _MIGRATION_TIMEOUT_S if query.name == MIGRATION else _REPORT_TIMEOUT_S
    return REPLY_TIMEOUT_S


def _close_all(idle: list[Pipeline]) -> None:
    with suppress(IndexError):  # another thread may take the last one
        while idle:
            idle.pop().close()


def _after_fork() -> None:
    for database in _instances:
        database._forget_connections()


os.register_at_fork(after_in_child=_after_fork)
