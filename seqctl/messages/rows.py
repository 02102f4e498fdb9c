"""Row checks: a message only hints that a row needs work, and the row decides."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from seqctl.db import adapters, schema
from seqctl.db.batches import by_weight
from seqctl.db.database import BusyError, Database, Plan
from seqctl.db.queries import Rows, Statement
from seqctl.errors import InvalidInputError, NonRetryableError, RejectedValueError, UnreachableError
from seqctl.message import Message
from seqctl.messages.dead import DeadLetters
from seqctl.messages.locks import RowLocks
from seqctl.policy import payloads
from seqctl.policy.outcomes import STALE, Outcome
from seqctl.records import Scope
from seqctl.work.context import attempt_of

BUSY = Outcome("busy", 1000)

_NAME = re.compile(r"[^\W\d][\w$]*")


@dataclass(frozen=True)
class Row:
    """The row that a consumer's messages point at.

    `Row("runs", key="run_id", todo={"status": "running"})` is the row of `runs` whose `id` is the payload's
    `run_id`. It needs work while its columns have the values in `todo`, where None means NULL.
    """

    table: str
    key: str
    todo: Mapping[str, str | int | bool | None]
    column: str = "id"

    def __post_init__(self) -> None:
        if not isinstance(self.todo, Mapping) or not self.todo:
            raise InvalidInputError('todo maps columns to values, such as todo={"status": "pending"}.')
        for name in (*self.table.split("."), self.column, *self.todo):
            if not _NAME.fullmatch(name):
                raise InvalidInputError(f"{name!r} is not the name of a table or column.")


class RowCheck:
    """Wraps a consumer's functions, so that they run only with their row locked and still to do."""

    def __init__(self, row: Row, locks: RowLocks) -> None:
        self._row = row
        self._locks = locks
        self._queries = locks.db.queries("messages")
        self._todo = {f"todo_{index}": value for index, value in enumerate(row.todo.values())}
        columns = list(zip(row.todo, self._todo, strict=True))
        blocks = {
            "table": ".".join(f'"{part}"' for part in row.table.split(".")),
            "column": f'"{row.column}"',
            "is_todo": " and ".join(
                f't."{name}" is null' if row.todo[name] is None else f't."{name}" = :{value}'
                for name, value in columns
            ),
            "set_todo": ", ".join(f'"{name}" = :{value}' for name, value in columns),
        }
        self._on_row = {
            name: self._queries.build(name, blocks) for name in ("lock_row", "row_exists", "reopen_row")
        }

    def guard(self, function: Callable[[Message], Any]) -> Callable[[Message], Any]:
        def guarded(message: Message) -> Any:
            return self._with_row(message, lambda key: self._call(function, message, key))

        return guarded

    def _call(self, function: Callable[[Message], Any], message: Message, key: str) -> Any:
        """Once this has committed, the message is done, however late. Unless the handler stopped early."""
        attempt, factory = attempt_of(message), message.conn.row_factory
        attempt.locks_row = True
        result = function(message)
        if attempt.aborted and attempt.may_give_up:
            message.conn.row_factory = factory
            found = self._load(message.conn, key)
            attempt.may_give_up = bool(found and found[0])  # the row tells whether it gave up
        else:
            attempt.may_give_up = False
        return result

    def guard_exhausted(
        self, hook: Callable[[Message, BaseException], Any]
    ) -> Callable[[Message, BaseException], Any]:
        def give_up(message: Message, error: BaseException, key: str) -> None:
            factory = message.conn.row_factory
            hook(message, error)
            message.conn.row_factory = factory
            if (found := self._load(message.conn, key)) and not found[0]:
                fields = {"queue": message.queue, "field": self._row.key, "state": self._state(found[1])}
                self._run(message.conn, "remember_failed_row", key, **fields)

        def guarded(message: Message, error: BaseException) -> Any:
            with suppress(NonRetryableError):  # a payload that names no row has none to update
                return self._with_row(message, lambda key: give_up(message, error, key))

        return guarded

    def _with_row(self, message: Message, action: Callable[[str], Any]) -> Any:
        key = row_key(attempt_of(message).row.raw, self._row.key)
        if key is None:
            raise NonRetryableError(f"unknown payload: it has no {self._row.key}")
        began = False
        try:
            with self._locks.transaction(f"{self._row.table} {key}") as conn:
                found = self._load(conn, key)
                if found is None:
                    return BUSY if self._cursor(conn, "row_exists", key).fetchall() else STALE
                if not found[0]:
                    # Reopening commits by itself, so a failure of this attempt cannot undo it.
                    return BUSY._replace(delay_ms=0) if self._reopened(conn, key, found[1]) else STALE
                began, message.row, message.conn = True, found[1], conn
                try:
                    return action(key)
                finally:
                    message.conn = None
        except Exception as error:
            if began:
                raise
            cause = self._locks.db.translate_error(error) or error
            # Not the message's fault, so no retry is used.
            if isinstance(cause, BusyError | UnreachableError):
                return BUSY
            if isinstance(cause, RejectedValueError):
                why = str(error).partition("\n")[0]
                raise NonRetryableError(f"Cannot look up its row in {self._row.table}: {why}") from None
            raise

    def _cursor(self, conn: Any, name: str, key: str) -> Any:
        return adapters.open_cursor(conn, self._on_row[name], {"key": key, **self._todo})

    def _load(self, conn: Any, key: str) -> tuple[bool, dict[str, Any]] | None:
        """Whether the row is to do, and its columns. None when it is missing, or locked by someone else."""
        cursor = self._cursor(conn, "lock_row", key)
        if not (rows := cursor.fetchall()):
            return None
        names = [column[0] for column in cursor.description]
        return bool(rows[0][0]), dict(zip(names[1:], rows[0][1:], strict=True))

    def _state(self, columns: Mapping[str, Any]) -> str:
        return repr([str(columns.get(name)) for name in self._row.todo])

    def _reopened(self, conn: Any, key: str, columns: Mapping[str, Any]) -> bool:
        """Put the row back to do, if its dead letter was requeued and it is still as the hook left it."""
        if self._run(conn, "requeued_row", key) != [(self._state(columns),)]:
            return False
        self._cursor(conn, "reopen_row", key)
        self._run(conn, "forget_failed_row", key)
        return True

    def _run(self, conn: Any, name: str, key: str, **params: Any) -> Rows:
        statement = self._queries(name, relation=self._row.table, row_key=key, **params)
        return adapters.execute(self._locks.db, _just(statement), conn)


def _just(statement: Statement) -> Plan[Rows]:
    return (yield [statement])[0]


def row_key(raw: bytes, field: str) -> str | None:
    payload = payloads.readable(raw)
    value = payload.get(field) if isinstance(payload, dict) else None
    return str(value) if type(value) in (str, int) and value != "" else None


def mark_requeued(db: Database, dead: DeadLetters, scope: Scope) -> None:
    """Tell consumers that these dead letters come back on purpose, and are not stray duplicates."""
    queries = db.queries("messages")
    fields = db.rows(queries("failed_row_fields")) if schema.inspect(db).version else []
    for queue, field in fields:
        if scope.queue in (None, queue):
            letters = chain.from_iterable(dead.scan(scope._replace(queue=queue)))
            for keys in by_weight(filter(None, (row_key(d.raw, field) for d in letters)), len, 1000):
                db.run(queries("mark_requeued", queue=queue, field=field, keys=keys))
