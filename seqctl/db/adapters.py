"""Transaction adapters: running statements on the caller's own connection, whichever library it comes from.

They run inside the caller's transaction, and never commit or roll back.
"""

import re
from collections.abc import Mapping
from contextlib import closing
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from seqctl.db.database import Database, Plan
from seqctl.db.queries import Query, Rows
from seqctl.errors import InvalidInputError

T = TypeVar("T")

_LIBRARIES = ("psycopg", "psycopg2", "asyncpg", "sqlalchemy", "django", "sqlite3")
_CONNECTION_CLASSES = (
    "connection",
    "connectionproxy",
    "session",
    "databasewrapper",
)  # not pools, engines or cursors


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
    return import_module("seqctl.db.psycopg_callers")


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
            cursor.row_factory = None
        cursor.execute(query.sql if library == "sqlite3" else _pyformat(query), params)
        return _tuples(cursor.fetchall())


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
