"""Transaction adapters: running statements on the caller's own connection, whichever library it comes from.

They run inside the caller's transaction, and never commit or roll back.
"""

import re
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from seqctl.db.database import Database, Plan
from seqctl.db.parameters import named
from seqctl.db.queries import Query, Rows
from seqctl.errors import InvalidInputError, MissingTablesError

T = TypeVar("T")
# Takes a connection and an encoded payload, and returns the new id, or None if it stored nothing.
PreparedInsert = Callable[[Any, bytes], str | None]

# The classes that hold a transaction. Pools, engines and cursors do not.
_CONNECTION_CLASSES = ("connection", "connectionproxy", "session", "databasewrapper")
# What a statement meets in tables of an older version, or in none: no such schema, table, column or unique index.
_SCHEMA_SQLSTATES = ("3F000", "42P01", "42703", "42P10")
_SQLITE_SCHEMA_ERROR = re.compile(
    r"no such (table|column|index)|has no column named|ON CONFLICT clause does not match"
)


class Adapter(NamedTuple):
    """How to run a statement on one class of connection."""

    run: Callable[[Any, Query, list[Any]], Any]  # returns the rows, or if `is_async`, an awaitable of them
    is_async: bool
    # Asks a connection for its kind of database. None if the library is only for Postgres.
    vendor: Callable[[Any], str] | None


@cache
def _adapter(kind: type) -> Adapter:
    for base in kind.__mro__:
        library, name = base.__module__.partition(".")[0], base.__name__.lower()
        if not name.endswith(_CONNECTION_CLASSES):
            continue
        is_async = name.startswith("async")
        match library:
            case "psycopg":
                from seqctl.db import psycopg_adapter  # only now, which spares a program on SQLite the import

                return Adapter(
                    psycopg_adapter.aexecute if is_async else psycopg_adapter.execute, is_async, None
                )
            case "psycopg2":
                return Adapter(_run_dbapi, False, None)
            case "asyncpg":
                return Adapter(_run_asyncpg, True, None)
            case "sqlalchemy":
                return Adapter(
                    _arun_sqlalchemy if is_async else _run_sqlalchemy, is_async, _sqlalchemy_vendor
                )
            case "django":
                return Adapter(_run_dbapi, False, attrgetter("vendor"))
            case "sqlite3":
                return Adapter(_run_sqlite, False, lambda conn: "sqlite")
    raise InvalidInputError(
        f"conn= cannot use a {kind.__name__}. Pass the connection or session that holds your transaction: "
        "psycopg, asyncpg, SQLAlchemy, django.db.connection or sqlite3."
    )


def _sqlalchemy_vendor(conn: Any) -> str:
    return str((conn if hasattr(conn, "dialect") else conn.get_bind()).dialect.name)


def _check(db: Database, conn: Any, adapter: Adapter) -> None:
    vendor = adapter.vendor(conn) if adapter.vendor else "postgres"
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


def _tuples(rows: Any) -> Rows:
    return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]


def _run_dbapi(conn: Any, query: Query, values: list[Any]) -> Rows:
    with closing(conn.cursor()) as cursor:
        cursor.execute(_pyformat(query), named(query, values))
        return _tuples(cursor.fetchall())


def _run_sqlalchemy(conn: Any, query: Query, values: list[Any]) -> Rows:
    from sqlalchemy import text

    return _tuples(conn.execute(text(query.sql), named(query, values)))


async def _arun_sqlalchemy(conn: Any, query: Query, values: list[Any]) -> Rows:
    from sqlalchemy import text

    return _tuples(await conn.execute(text(query.sql), named(query, values)))


async def _run_asyncpg(conn: Any, query: Query, values: list[Any]) -> Rows:
    return _tuples(await conn.fetch(_as_text(query), *values))


def _run_sqlite(conn: sqlite3.Connection, query: Query, values: list[Any]) -> Rows:
    with closing(conn.cursor()) as cursor:
        cursor.row_factory, params = None, named(query, values)
        try:
            return cursor.execute(query.sql, params).fetchall()
        except sqlite3.OperationalError as error:
            if not _SQLITE_SCHEMA_ERROR.search(str(error)):
                raise
        # A connection that was open during an upgrade keeps the old schema until it next reads the file.
        cursor.execute("select count(*) from sqlite_master").fetchall()
        return cursor.execute(query.sql, params).fetchall()


def open_cursor(conn: Any, query: Query, params: Mapping[str, Any]) -> Any:
    """Run a statement on a psycopg or sqlite3 connection, with its parameters as they are, and return the cursor."""
    return conn.execute(query.sql if isinstance(conn, sqlite3.Connection) else _pyformat(query), params)


def execute(db: Database, plan: Plan[T], conn: Any) -> T:
    run, is_async, _ = adapter = _adapter(conn.__class__)
    if is_async:
        raise InvalidInputError("conn= is asynchronous. Use await app.aenqueue(...) or await app.asend(...).")
    _check(db, conn, adapter)
    try:
        batch = next(plan)
        while True:
            results = []
            for query, params in batch:
                results.append(run(conn, query, db.bind(query, params)))
            batch = plan.send(results)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except Exception as error:
        _explain_schema_error(db, error)
        raise


def prepare(db: Database, plan: Plan[Any], kind: type) -> PreparedInsert | None:
    """The insert that this plan begins with, bound once, to be run again with other payloads on connections of a class.

    None if that is not possible: the class is asynchronous, or the values include a time from our own clock.
    """
    run, is_async, vendor = adapter = _adapter(kind)
    ((query, params),) = next(plan)
    bound = db.bind(query, params)
    if is_async or named(query, bound)["now"] is not None:
        return None
    template = [None if value is None else str(value) for value in bound]  # text is the cheapest to send
    place = query.names.index("payload")

    def insert(conn: Any, raw: bytes) -> str | None:
        if vendor:
            _check(db, conn, adapter)
        values = template.copy()
        values[place] = raw.decode()
        try:
            rows = run(conn, query, values)
        except Exception as error:
            _explain_schema_error(db, error)
            raise
        return rows[0][0] if rows else None

    return insert


async def aexecute(db: Database, plan: Plan[T], conn: Any) -> T:
    run, is_async, _ = adapter = _adapter(conn.__class__)
    if not is_async:
        return execute(db, plan, conn)  # in this thread, which is the one that owns the transaction
    _check(db, conn, adapter)
    try:
        batch = next(plan)
        while True:
            batch = plan.send([await run(conn, query, db.bind(query, params)) for query, params in batch])
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except Exception as error:
        _explain_schema_error(db, error)
        raise
