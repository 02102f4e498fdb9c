"""Transaction adapters: running statements on the caller's own connection, whichever library it comes from.

They run inside the caller's transaction, and never commit or roll back.
"""

import re
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from seqctl.db.database import Database, Plan
from seqctl.db.queries import Query, Rows
from seqctl.errors import InvalidInputError, MissingTablesError

T = TypeVar("T")

_LIBRARIES = ("psycopg", "psycopg2", "asyncpg", "sqlalchemy", "django", "sqlite3")
# The classes that hold a transaction. Pools, engines and cursors do not.
_CONNECTION_CLASSES = (
    "connection",
    "connectionproxy",
    "session",
    "databasewrapper",
)
# What a statement meets in tables of an older version, or in none: no such schema, table, column or unique index.
_SCHEMA_SQLSTATES = ("3F000", "42P01", "42703", "42P10")
_SQLITE_SCHEMA_ERROR = re.compile(
    r"no such (table|column|index)|has no column named|ON CONFLICT clause does not match"
)


@cache
def _library(kind: type) -> tuple[str, bool]:
    """The library that a class of connection comes from, and whether it is asynchronous."""
    for base in kind.__mro__:
        library = base.__module__.partition(".")[0]
        if library in _LIBRARIES and base.__name__.lower().endswith(_CONNECTION_CLASSES):
            return library, library == "asyncpg" or base.__name__.lower().startswith("async")
    raise InvalidInputError(
        f"conn= cannot use a {kind.__name__}. Pass the connection or session that holds your transaction: "
        "psycopg, asyncpg, SQLAlchemy, django.db.connection or sqlite3."
    )


def _check(db: Database, conn: Any, library: str) -> None:
    if library == "sqlalchemy":
        bind = conn if hasattr(conn, "dialect") else conn.get_bind()
        vendor = bind.dialect.name
    else:
        vendor = conn.vendor if library == "django" else "sqlite" if library == "sqlite3" else "postgres"
    if not vendor.startswith(db.dialect):
        raise InvalidInputError(f"conn= is a {vendor} connection, but the store is {db.label}.")
    db.check_caller()


def _explain_schema_error(db: Database, error: BaseException) -> None:
    """Raise our own error if this one means that the tables are old or missing.

    With `conn=` the version is not read first, since that would cost a round trip. SQLAlchemy and Django wrap the
    driver's error, so its causes are searched too.
    """
    cause: BaseException | None = error
    while cause is not None:
        state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
        if state in _SCHEMA_SQLSTATES or (
            isinstance(cause, sqlite3.Error) and _SQLITE_SCHEMA_ERROR.search(str(cause))
        ):
            raise MissingTablesError(
                f"The database of conn= has seqctl's tables in an older version, or lacks them. Check that it is "
                f"{db.label}, stop the old workers, then run: seqctl init"
            ) from error
        cause = cause.__cause__


@cache
def _pyformat(query: Query) -> str:
    marked = query.with_placeholders({name: f"\0({name})s" for name in query.names})
    return marked.replace("%", "%%").replace("\0", "%")


@cache
def _as_text(query: Query) -> str:
    """With JSON parameters typed as text, or the caller's JSON codec would encode them a second time."""
    return re.sub(r"cast\((\$\d+) as (jsonb?)\)", r"cast(cast(\1 as text) as \2)", query.numbered)


@cache
def _psycopg() -> Any:
    """Imported on first use, which a program on SQLite is spared."""
    return import_module("seqctl.db.psycopg_adapter")


def _tuples(rows: Any) -> Rows:
    return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]


def _execute(conn: Any, library: str, query: Query, params: dict[str, Any]) -> Rows:
    if library == "sqlalchemy":
        from sqlalchemy import text

        return _tuples(conn.execute(text(query.sql), params))
    if library == "psycopg":
        return _psycopg().execute(conn, query, list(params.values()))  # type: ignore[no-any-return]
    with closing(conn.cursor()) as cursor:
        if library == "sqlite3":
            return _execute_sqlite(cursor, query, params)
        cursor.execute(_pyformat(query), params)
        return _tuples(cursor.fetchall())


def _execute_sqlite(cursor: sqlite3.Cursor, query: Query, params: dict[str, Any]) -> Rows:
    cursor.row_factory = None
    try:
        return cursor.execute(query.sql, params).fetchall()
    except sqlite3.OperationalError as error:
        if not _SQLITE_SCHEMA_ERROR.search(str(error)):
            raise
    # A connection that was open during an upgrade keeps the old schema until it next reads the file.
    cursor.execute("select count(*) from sqlite_master").fetchall()
    return cursor.execute(query.sql, params).fetchall()


async def _aexecute(conn: Any, library: str, query: Query, params: dict[str, Any]) -> Rows:
    if library == "sqlalchemy":
        from sqlalchemy import text

        return _tuples(await conn.execute(text(query.sql), params))
    if library == "asyncpg":
        return _tuples(await conn.fetch(_as_text(query), *params.values()))
    return await _psycopg().aexecute(conn, query, list(params.values()))  # type: ignore[no-any-return]


def open_cursor(conn: Any, query: Query, params: Mapping[str, Any]) -> Any:
    """Run a statement on a psycopg or sqlite3 connection, with its parameters as they are, and return the cursor."""
    return conn.execute(query.sql if _library(conn.__class__)[0] == "sqlite3" else _pyformat(query), params)


def execute(db: Database, plan: Plan[T], conn: Any) -> T:
    library, is_async = _library(conn.__class__)
    if is_async:
        raise InvalidInputError("conn= is asynchronous. Use await app.aenqueue(...) or await app.asend(...).")
    _check(db, conn, library)
    try:
        batch = next(plan)
        while True:
            batch = plan.send([_execute(conn, library, query, db.bind(query, p)) for query, p in batch])
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except Exception as error:
        _explain_schema_error(db, error)
        raise


async def aexecute(db: Database, plan: Plan[T], conn: Any) -> T:
    library, is_async = _library(conn.__class__)
    if not is_async:
        return execute(db, plan, conn)  # in this thread, which is the one that owns the transaction
    _check(db, conn, library)
    try:
        batch = next(plan)
        while True:
            batch = plan.send(
                [await _aexecute(conn, library, query, db.bind(query, p)) for query, p in batch]
            )
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except Exception as error:
        _explain_schema_error(db, error)
        raise
