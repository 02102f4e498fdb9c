"""Running a statement on a caller's psycopg connection, about as cheaply as the caller's own inserts.

Two things would each cost more than the insert itself. One is planning it every time, so psycopg may prepare it, by
the connection's own `prepare_threshold`. Behind a pooler that can fail, so there it is never prepared. The other is
setting up a cursor, so each connection's is kept for its next enqueue.
"""

import weakref
from typing import Any, NamedTuple, cast

from psycopg import AsyncRawCursor, RawCursor
from psycopg.rows import tuple_row

from seqctl.db.queries import Query, Rows

_BACKEND_PID = "select pg_backend_pid()"


class _Kept(NamedTuple):
    cursor: Any  # it refers to its connection weakly, or neither could ever be collected
    prepare: bool | None


# A cursor is taken out while it is in use, because threads and tasks may share a connection but not a cursor.
_kept: "weakref.WeakKeyDictionary[Any, _Kept]" = weakref.WeakKeyDictionary()


def _keep(cursor: Any, conn: Any, backend_pid: Rows) -> _Kept:
    """A pooler is known by the process id that it invents for its clients."""
    return _Kept(cursor, None if backend_pid == [(conn.info.backend_pid,)] else False)


def execute(conn: Any, query: Query, values: list[Any]) -> Rows:
    if (kept := _kept.pop(conn, None)) is None:
        cursor = RawCursor(cast(Any, weakref.proxy(conn)), row_factory=tuple_row)
        kept = _keep(cursor, conn, cursor.execute(_BACKEND_PID, prepare=False).fetchall())
    rows: Rows = kept.cursor.execute(query.numbered, values, prepare=kept.prepare).fetchall()
    _kept[conn] = kept
    return rows


async def aexecute(conn: Any, query: Query, values: list[Any]) -> Rows:
    if (kept := _kept.pop(conn, None)) is None:
        cursor = AsyncRawCursor(cast(Any, weakref.proxy(conn)), row_factory=tuple_row)
        kept = _keep(cursor, conn, await (await cursor.execute(_BACKEND_PID, prepare=False)).fetchall())
    rows: Rows = await (await kept.cursor.execute(query.numbered, values, prepare=kept.prepare)).fetchall()
    _kept[conn] = kept
    return rows
