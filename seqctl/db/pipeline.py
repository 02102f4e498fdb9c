"""One Postgres connection that sends a batch of statements in one round trip.

It drives libpq through `psycopg.pq`, for two things that psycopg's cursors lack: a deadline on a server that
has gone silent, and a batch that costs microseconds of Python. With psycopg's own pipeline in its place, a drain at
concurrency 3 is a sixth slower: see "The hand-made parts" in docs/performance.md.
"""

import re
import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus, Format

from seqctl.db.polling import READ, WRITE, Poll, new_poll
from seqctl.db.queries import Query, Rows
from seqctl.errors import (
    ConflictError,
    LockedError,
    MissingTablesError,
    RejectedValueError,
    StoreDownError,
    StoreError,
    UnreachableError,
)
from seqctl.policy.text import redact

Bound = tuple[Query, list[bytes | None]]

_MAX_PREPARED = 200
_FIRST_REPLY_S = 4
# Failures to connect that waiting cannot mend. libpq gives no SQLSTATE for them, so they are told by their text.
_LOGIN_REFUSED = re.compile(
    r'authentication failed|no password supplied|(database|role) ".*" does not exist|pg_hba\.conf'
    r"|not permitted to log in|permission denied for database|no such (database|user)"
    r"|certificate|does not support SSL|SSL required|invalid .*value|service .* not found"
)
_SCANS = ("enable_seqscan", "enable_bitmapscan", "enable_sort", "enable_incremental_sort")

# A queue table swings between empty and huge faster than its statistics, so our plans must not use them:
# with the alternatives off, the index that a query was written for is the only plan left.
_SETTINGS = {
    **dict.fromkeys(_SCANS, "off"),
    "plan_cache_mode": "force_generic_plan",
    # Switching scans off inflates the cost of a plan that needs one, which would set off JIT and parallel workers.
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "lock_timeout": "8s",
    "statement_timeout": "10min",
    # These two free the locks of a frozen worker.
    "idle_in_transaction_session_timeout": "10s",
    "tcp_user_timeout": "20s",
}
_REPORTING = {
    **dict.fromkeys(_SCANS, "on"),
    "plan_cache_mode": "auto",
    "max_parallel_workers_per_gather": "2",
}


def _fixed(sql: str) -> Bound:
    return Query(sql, "postgres"), []


def _set(settings: dict[str, str], *, local: bool) -> Bound:
    return _fixed("select " + ", ".join(f"set_config('{k}', '{v}', {local})" for k, v in settings.items()))


_BEGIN = _fixed("begin isolation level read committed")
_COMMIT = _fixed("commit")
_SET_SESSION = _set(_SETTINGS | {"default_transaction_isolation": "read committed"}, local=False)
_SET_LOCAL = _set(_SETTINGS, local=True)
_SET_REPORTING = _set(_REPORTING, local=True)


def translate(sqlstate: str | None, message: str, label: str) -> StoreError:
    """Our error for one of Postgres's."""
    state = sqlstate or "08"
    unreachable = UnreachableError if _LOGIN_REFUSED.search(message) else StoreDownError
    message = redact(message.strip().partition("\n")[0].rpartition("failed: ")[2].rstrip("."))
    if state.startswith(("08", "57P", "53300", "25P03")):
        return unreachable(f"Cannot reach {label}: {message}. Check that it is up, and the DSN.")
    if state in ("42P01", "3F000"):
        return MissingTablesError(f"{label}: {message}. Check the DSN, or run: seqctl init")
    if state in ("40001", "40P01", "23505"):
        return ConflictError(f"{label}: {message}. Nothing changed; try again.")
    if state.startswith(("22", "54")):
        return RejectedValueError(f"{label} cannot store this: {message}.")
    if state == "55P03":
        return LockedError(
            f"{label}: another transaction holds the row or its dedupe key. Try again when it has ended."
        )
    advice = {
        "42501": " Use a role that has this privilege. In schemas seq and seqctl, looking takes USAGE and SELECT, "
        "and changing also INSERT, UPDATE and DELETE.",
        "25006": " Use the primary, and a role that may write.",
    }
    return StoreError(f"{label} refused: {message}.{advice.get(state, '')}")


class Pipeline:
    """After any error, close it: that also rolls back."""

    def __init__(self, params: dict[str, Any], label: str) -> None:
        self._label = label
        try:
            self._connection = psycopg.connect(**params, autocommit=True)
        except psycopg.Error as error:
            raise translate(None, str(error).replace("FATAL:  ", ""), label) from None
        self._pq = self._connection.pgconn
        self._pq.enter_pipeline_mode()
        self._transformer = Transformer(self._connection)
        self._prepared: dict[Query, bytes] = {}
        self._readable = new_poll()
        self._readable.register(self._pq.socket, READ)
        self.listening = False
        self.pooled = True
        try:
            # A pooler invents the process id that it reports. Behind one, nothing may outlast a transaction.
            pid = self._round_trip([_fixed("select pg_backend_pid()")], _FIRST_REPLY_S)[0][0][0]
            if pid == self._pq.backend_pid:
                self._round_trip([_SET_SESSION], _FIRST_REPLY_S)
                self.pooled = False
        except BaseException:
            self.close()
            raise

    def fileno(self) -> int:
        return self._pq.socket

    def run(
        self, statements: list[Bound], timeout_s: float, *, begin: bool = True, commit: bool = True
    ) -> list[Rows]:
        before: list[Bound] = []
        explicit = self.pooled or not (begin and commit)  # otherwise the batch is a transaction by itself
        if begin and explicit:
            before += [_BEGIN, _SET_LOCAL] if self.pooled else [_BEGIN]
        if statements and statements[-1][0].report:
            before.append(_SET_REPORTING)
        after = [_COMMIT] if commit and explicit else []
        return self._round_trip(before + statements + after, timeout_s)[len(before) :][: len(statements)]

    def _round_trip(self, statements: Sequence[Bound], timeout_s: float) -> list[Rows]:
        try:
            wanted = self._send(statements, timeout_s)
            return [rows for rows, keep in zip(self._receive(timeout_s), wanted, strict=True) if keep]
        except psycopg.Error as error:
            raise translate(None, str(error), self._label) from None

    def _send(self, statements: Sequence[Bound], timeout_s: float) -> list[bool]:
        """Returns, for each reply to come, whether it is a statement's own."""
        pq, wanted = self._pq, []
        for query, values in statements:
            name = self._prepared.get(query)
            if name is None and not (self.pooled or query.report or len(self._prepared) >= _MAX_PREPARED):
                name = self._prepared[query] = b"s%d" % len(self._prepared)
                pq.send_prepare(name, query.numbered.encode())
                wanted.append(False)
            if name is None:
                pq.send_query_params(query.numbered.encode(), values, result_format=Format.BINARY)
            else:
                pq.send_query_prepared(name, values, result_format=Format.BINARY)
            wanted.append(True)
        pq.pipeline_sync()
        while pq.flush():
            either = new_poll()
            either.register(pq.socket, READ | WRITE)
            self._await(either, timeout_s)
        return wanted

    def _receive(self, timeout_s: float) -> list[Rows]:
        pq = self._pq
        replies: list[Rows] = []
        while True:
            while pq.is_busy():
                self._await(self._readable, timeout_s)
            if (result := pq.get_result()) is None:
                if pq.status != psycopg.pq.ConnStatus.OK:
                    raise translate(None, "the connection was closed", self._label)
                continue
            status = result.status
            if status == ExecStatus.PIPELINE_SYNC:
                return replies
            if status == ExecStatus.FATAL_ERROR:
                state = result.error_field(DiagnosticField.SQLSTATE)
                message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
                raise translate(
                    state.decode() if state else None, message.decode(errors="replace"), self._label
                )
            rows: Rows = []
            if count := result.ntuples:
                self._transformer.set_pgresult(result, format=Format.BINARY)
                rows = self._transformer.load_rows(0, count, tuple)
                self._transformer.set_pgresult(None, set_loaders=False)
            replies.append(rows)

    def _await(self, events: Poll, timeout_s: float) -> None:
        began = time.monotonic()
        if not events.poll(timeout_s * 1000):
            raise translate(None, f"no reply in {time.monotonic() - began:.0f} s", self._label)
        self._pq.consume_input()

    def alive(self) -> bool:
        """Reads what came while idle: notifications, or word that the server has gone."""
        try:
            while self._readable.poll(0):
                self._pq.consume_input()
                if not self.listening:
                    return False
                self._pq.is_busy()  # parses what was read
        except psycopg.Error:
            return False
        return True

    def notifications(self) -> set[str]:
        hints = set()
        while notice := self._pq.notifies():
            hints.add(notice.extra.decode(errors="replace"))
        return hints

    def close(self) -> None:
        self._connection.close()
