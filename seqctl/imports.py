"""The ledger of a SQL store, which makes an import safe to repeat."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from seqctl.db import schema
from seqctl.db.database import Database
from seqctl.db.identity import read_identity
from seqctl.db.queries import Statement
from seqctl.errors import MissingTablesError, StoreError
from seqctl.records import LedgerEntry, Origin

_TABLES = {"job": "seqctl.jobs", "dead": "seq.queue_messages"}  # whose sequence gives out the ids


class SqlLedger:
    def __init__(self, db: Database, kind: Literal["job", "dead"]) -> None:
        self._db = db
        self._kind = kind
        self._queries = db.queries("db")

    def exists(self) -> bool:
        """Not in open-sequence's database before `seqctl init`, nor for a role that may not read schema seqctl."""
        return schema.inspect(self._db, partly=True).version >= schema.VERSION

    def require(self, purpose: str) -> None:
        if schema.inspect(self._db, partly=True).forbidden:
            raise StoreError(f"{purpose} are recorded in schema seqctl, which this role may not read.")
        if not self.exists():
            raise MissingTablesError(
                f"{self._db.label} has no tables to record {purpose.lower()} in. Run on it: seqctl init"
            )

    def store_id(self) -> str:
        return read_identity(self._db).id if self.exists() else ""

    def highest_id(self) -> int | None:
        rows = self._db.rows(self._queries("highest_id", table=_TABLES[self._kind]))
        return int(rows[0][0]) if rows else None

    def entries(self, origins: Sequence[Origin]) -> list[LedgerEntry]:
        wanted = {(origin.number, origin.stored_at_ms) for origin in origins}
        found = self._queries("ledger_entries", kind=self._kind, numbers=[number for number, _ in wanted])
        return [
            LedgerEntry(Origin(store, number, at_ms), event, copy)
            for store, number, at_ms, event, copy in (self._db.rows(found) if wanted else ())
            if (number, at_ms) in wanted
        ]

    def origins_of(self, copies: Sequence[int]) -> dict[int, list[Origin]]:
        origins: dict[int, list[Origin]] = {}
        found = self._queries("ledger_origins", kind=self._kind, copies=list(copies))
        for copy, *origin in self._db.rows(found) if copies else ():
            origins.setdefault(copy, []).append(Origin(*origin))
        return origins

    def mark_imported(self, origins: Sequence[Origin]) -> None:
        self._db.run(self.entering("imported", dict.fromkeys(origins), overwrite=False))

    def entering(self, event: str, copies: Mapping[Origin, int | None], *, overwrite: bool) -> Statement:
        """Rows go in one order, so that two imports at once do not deadlock."""
        entries = [(*origin, copies[origin]) for origin in sorted(copies)]
        return self._queries(
            "enter_in_ledger", kind=self._kind, event=event, entries=entries, overwrite=overwrite
        )

    def import_once(
        self,
        copies: Mapping[Origin, int | None],
        storing: Callable[[list[Origin]], Iterable[Statement]],
        *,
        again: bool,
    ) -> int:
        """In one transaction, enter these records and store those that are new, or with `again` all of them."""
        with self._db.transaction() as run:
            entered = set(run(self.entering("imported", copies, overwrite=again))[0])
            new = [origin for origin in copies if origin in entered]
            run(*storing(new), commit=True)
        return len(new)
