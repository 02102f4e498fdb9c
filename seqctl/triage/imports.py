"""The ledger that makes an import safe to repeat."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from seqctl.db.database import Database
from seqctl.db.queries import Statement

T = TypeVar("T")


def store_once(
    db: Database,
    kind: str,
    items: Sequence[T],
    fingerprint: Callable[[T], tuple[int, int]] | None,
    store: Callable[[Sequence[T]], Sequence[Statement]],
) -> int:
    """Store the items whose fingerprint is new, or all of them without one.

    Returns how many were stored: the last statement from `store` returns a row for each.
    """
    with db.transaction() as run:
        if fingerprint:
            unique = {fingerprint(item): item for item in items}
            ledger = db.queries("db")("imported", kind=kind, fingerprints=list(unique))
            new = set(run(ledger)[0])
            items = [item for key, item in unique.items() if key in new]
        return len(run(*store(items), commit=True)[-1])
