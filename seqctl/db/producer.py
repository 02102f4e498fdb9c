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
        self.notify_locks = {
            given: notifications.lock_class(f"seqctl_{kind}", in_callers_transaction=given)
            if notify
            else None
            for given in (False, True)
        }

    def joins(self, conn: Any) -> bool:
        return conn is not None and self._joinable

    def execute(self, plan: Plan[T], conn: Any) -> T:
        return (
            self._db.execute(plan)
            if conn is None or not self._joinable
            else adapters.execute(self._db, plan, conn)
        )

    def prepare(self, plan: Plan[Any], kind: type) -> adapters.PreparedInsert | None:
        return adapters.prepare(self._db, plan, kind) if self._joinable else None

    async def aexecute(self, plan: Plan[T], conn: Any) -> T:
        if self.joins(conn):
            return await adapters.aexecute(self._db, plan, conn)
        return await asyncio.to_thread(self._db.execute, plan)
