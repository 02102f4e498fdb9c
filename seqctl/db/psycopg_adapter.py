"""Running a statement on a caller's psycopg connection, about as cheaply as the caller's own inserts.

Two things would each cost more than the insert itself. One is planning it every time, so psycopg may prepare it, by
the connection's own `prepare_threshold`. Behind a pooler that can fail, so there it is never prepared. The other is
setting up a cursor, so each connection's is kept for its next enqueue.
"""

import weakref
from typing import Any, NamedTuple

from psycopg import AsyncRawCursor, RawCursor
from psycopg.rows import tuple_row

from seqctl.db.queries import Query, Rows

_BACKEND_PID = "select pg_backend_pid()"


class _Kept(NamedTuple):
    prepare: bool | None
    idle: list[Any]  # cursors that are not in use: threads and tasks may share a connection, but not a cursor


_kept: dict[int, _Kept] = {}  # by the id of the connection, which is much quicker than a WeakKeyDictionary


def _cursor(kind: Any, conn: Any) -> Any:
    """It refers to its connection weakly, or neither could ever be collected."""
    return kind(weakref.proxy(conn), row_factory=tuple_row)


def _keep(conn: Any, backend_pid: Rows) -> _Kept:
    """A pooler is known by the process id that it invents for its clients."""
    weakref.finalize(conn, _kept.pop, id(conn), None)
    return _kept.setdefault(id(conn), _Kept(None if backend_pid == [(conn.info.backend_pid,)] else False, []))


def _take(kept: _Kept, kind: Any, conn: Any) -> Any:
    try:
        return kept.idle.pop()
    except IndexError:
        return _cursor(kind, conn)


def execute(conn: Any, query: Query, values: list[Any]) -> Rows:
    if (kept := _kept.get(id(conn))) is None:
        kept = _keep(conn, _cursor(RawCursor, conn).execute(_BACKEND_PID, prepare=False).fetchall())
    cursor = _take(kept, RawCursor, conn)
    rows: Rows = cursor.execute(query.numbered, values, prepare=kept.prepare).fetchall()
    kept.idle.append(cursor)
    return rows


async def aexecute(conn: Any, query: Query, values: list[Any]) -> Rows:
    if (kept := _kept.get(id(conn))) is None:
        asked = await _cursor(AsyncRawCursor, conn).execute(_BACKEND_PID, prepare=False)
        kept = _keep(conn, await asked.fetchall())
    cursor = _take(kept, AsyncRawCursor, conn)
    rows: Rows = await (await cursor.execute(query.numbered, values, prepare=kept.prepare)).fetchall()
    kept.idle.append(cursor)
    return rows
