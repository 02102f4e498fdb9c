"""How new work reaches a database: on our own connection, or inside the caller's transaction."""

import asyncio
from typing import Any, TypeVar

from seqctl.db import adapters, notifications
from seqctl.db.database import Database, Plan

T = TypeVar("T")


class Producer:
    """For one `kind` of work: "jobs" or "messages".

    `conn` is the caller's connection, or None. A database in memory cannot be joined, and ignores it.
    """

    def __init__(self, db: Database, kind: str, *, joinable: bool = True, notify: bool = True) -> None:
        self.queries = db.queries(kind)
        self._db = db
        self._joinable = joinable
        # The parameter :notify_lock of a statement that stores work, by whether there is a `conn`. None sends nothing.
        own, callers = notifications.LOCK_CLASSES[kind] if notify else (None, None)
        self.notify_locks = {False: own, True: callers}

    def joins(self, conn: Any) -> bool:
        return conn is not None and self._joinable

    def execute(self, plan: Plan[T], conn: Any) -> T:
        return adapters.execute(self._db, plan, conn) if self.joins(conn) else self._db.execute(plan)

    def prepare(self, plan: Plan[Any], kind: type) -> adapters.PreparedInsert | None:
        return adapters.prepare(self._db, plan, kind) if self._joinable else None

    async def aexecute(self, plan: Plan[T], conn: Any) -> T:
        if self.joins(conn):
            return await adapters.aexecute(self._db, plan, conn)
        return await asyncio.to_thread(self._db.execute, plan)
