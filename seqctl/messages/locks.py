"""Transactions in which a consumer holds one row."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from seqctl.db.database import BusyError, Database
from seqctl.policy.ids import digest


class RowLocks:
    """A bounded pool of connections, each lent with a transaction in which to lock one row."""

    def __init__(self, db: Database, size: int) -> None:
        self.db = db
        self._pool = db.pool(size)
        self._file = db.path and Path(f"{db.path.resolve()}-rows")

    @contextmanager
    def transaction(self, row: str) -> Iterator[Any]:
        """Commits when the block ends, and rolls back when it raises. The row is held until then."""
        stand_in = _bytes.hold(self._file, digest(row) >> 2) if self.db.dialect == "sqlite" else nullcontext()
        with stand_in, self._pool.transaction() as conn:
            yield conn

    def close(self) -> None:
        self._pool.close()


class _ByteLocks:
    """SQLite has no row locks. One byte of a file beside it stands in, and is freed if its holder dies.

    Such locks belong to a whole process, and closing the file drops them all, so a process has one of these.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._guard = threading.Lock()
        self._held: set[tuple[Path | None, int]] = set()
        self._descriptors: dict[Path, int] = {}

    @contextmanager
    def hold(self, file: Path | None, place: int) -> Iterator[None]:
        with self._guard:
            if (file, place) in self._held:
                raise BusyError
            self._held.add((file, place))
        try:
            if file:
                self._lock(file, place)
            yield
        finally:
            with self._guard:
                self._held.remove((file, place))
                if file in self._descriptors:
                    fcntl.lockf(self._descriptors[file], fcntl.LOCK_UN, 1, place)
                    if not any(other == file for other, _ in self._held):
                        os.close(self._descriptors.pop(file))

    def _lock(self, file: Path, place: int) -> None:
        with self._guard:
            if file not in self._descriptors:
                self._descriptors[file] = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.lockf(self._descriptors[file], fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
            except (BlockingIOError, PermissionError):
                raise BusyError from None


_bytes = _ByteLocks()
os.register_at_fork(after_in_child=_bytes.reset)
