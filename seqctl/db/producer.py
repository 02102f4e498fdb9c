"""How new work reaches a database: on our own connection, or inside the caller's transaction."""

import asyncio
from typing import Any, TypeVar

from seqctl.db import adapters, notifications
from seqctl.db.database import Database, Plan

T = TypeVar("T")


class Producer:
    """`conn` is the caller's connection, or None. A database in memory cannot be joined, and ignores it."""

    def __init__(self, db: Database, *, joinable: bool = True, notify: bool = True) -> None:
        self._db = db
        self._joinable = joinable
        self._notify = notify

    def joins(self, conn: Any) -> bool:
        return conn is not None and self._joinable

    def notify_lock(self, channel: str, conn: Any) -> int | None:
        """The parameter :notify_lock of a statement that stores work. None sends no notification."""
        return (
            notifications.lock_class(channel, in_callers_transaction=conn is not None)
            if self._notify
            else None
        )

    def execute(self, plan: Plan[T], conn: Any) -> T:
        return adapters.execute(self._db, plan, conn) if self.joins(conn) else self._db.execute(plan)

    async def aexecute(self, plan: Plan[T], conn: Any) -> T:
        if self.joins(conn):
            return await adapters.aexecute(self._db, plan, conn)
        return await asyncio.to_thread(self._db.execute, plan)
