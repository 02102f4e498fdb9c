"""Paused queues, in a SQL database."""

from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.policy.units import format_age


class Pause(NamedTuple):
    reason: str | None
    until: int | None = None

    def describe(self, queue: str, now: int = 0) -> str:
        length = f" for another {format_age((self.until - now) / 1000)}" if self.until else ""
        return f"{queue} is paused{length}: {self.reason or 'no reason given'}"


class Pauses:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._queries = db.queries("db")

    def pause(self, queue: str, for_ms: float | None, reason: str | None) -> None:
        """Returns once every claim that began before it has ended."""
        length = None if for_ms is None else int(for_ms * 1000)
        self._db.run(
            self._queries("lock_out_claims"),
            self._queries("pause", queue=queue, length=length, reason=reason),
        )

    def resume(self, queue: str) -> bool:
        resumed, _ = self._db.run(self._queries("resume", queue=queue), self._queries("wake_all_workers"))
        return any(was_in_force for (was_in_force,) in resumed)

    def all(self) -> dict[str, Pause]:
        return {queue: Pause(*rest) for queue, *rest in self._db.rows(self._queries("pauses"))}
