"""Dropping old receipts and results, in slices so short that no claim waits for one."""

import time

from seqctl.db.batches import split_by_size
from seqctl.db.database import Database
from seqctl.work.source import MaintenanceTask

MAX_RECEIPTS = 1_000_000

_SLICE_ROWS = 256
_TURN_S = 0.25
_EVERY_S = 2


class ReceiptRetention:
    def __init__(self, db: Database, most: int = MAX_RECEIPTS) -> None:
        self._db = db
        self._queries = db.queries("jobs")
        self._most = most

    def task(self) -> MaintenanceTask:
        return MaintenanceTask("dropping old receipts", self.run, _EVERY_S, frees_work=False)

    def run(self) -> bool:
        """Drop for a short while, so that the other tasks get their turn. Returns whether more may be left."""
        until = time.monotonic() + _TURN_S
        while (began := time.monotonic()) < until:
            if not self._drop_receipts() + self._drop_results():
                return False
            time.sleep(time.monotonic() - began)  # SQLite has one writer, and a claim may be waiting for it
        return True

    def _drop_receipts(self) -> bool:
        """Returns whether it dropped a whole slice. Both drops read first, so that an idle worker writes nothing."""
        ((last, count),) = self._db.rows(
            self._queries("last_old_receipt", limit=_SLICE_ROWS, most=self._most)
        )
        if count:
            self._db.run(self._queries("drop_receipts", last=last))
        return bool(count == _SLICE_ROWS)

    def _drop_results(self) -> bool:
        old = self._db.rows(self._queries("old_results", limit=_SLICE_ROWS))
        if ids := next(split_by_size(old), []):
            self._db.run(self._queries("drop_results", ids=ids))
        return len(old) == _SLICE_ROWS or len(ids) < len(old)
