"""The ledger that makes an import into a SQL store safe to repeat."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from seqctl.db.database import Database
from seqctl.db.queries import Statement
from seqctl.records import Record

R = TypeVar("R", bound=Record)


def _entering(db: Database, kind: str, fingerprints: list[tuple[int, int]]) -> Statement:
    return db.queries("db")("imported", kind=kind, fingerprints=fingerprints)


def remember(db: Database, kind: str, records: Sequence[Record]) -> None:
    db.run(_entering(db, kind, [record.fingerprint for record in records]))


def store_once(
    db: Database,
    kind: str,
    records: Sequence[R],
    store: Callable[[Sequence[R]], Sequence[Statement]],
    *,
    once: bool,
) -> int:
    """Store the records that the ledger has not seen, or without `once` all of them.

    Returns how many were stored: the last statement from `store` returns a row for each.
    """
    with db.transaction() as run:
        if once:
            unique = {record.fingerprint: record for record in records}
            new = set(run(_entering(db, kind, list(unique)))[0])
            records = [record for key, record in unique.items() if key in new]
        return len(run(*store(records), commit=True)[-1])
