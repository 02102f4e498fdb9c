"""Transactions in which a consumer holds one row."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from seqctl.db.database import BusyError, Database
from seqctl.db.file_locks import set_lock
from seqctl.policy.ids import digest


class RowLocks:
    """A bounded pool of connections, each handed out with a transaction in which to lock one row."""

    def __init__(self, db: Database, size: int) -> None:
        self.db = db
        self._pool = db.pool(size)
        self._file = db.path and Path(f"{db.path.resolve()}-rows")

    @contextmanager
    def transaction(self, row: str) -> Iterator[Any]:
        """Commits when the block ends, and rolls back when it raises. The row is held until then."""
        file_lock = nullcontext() if self.db.has_row_locks else _bytes.hold(self._file, digest(row) >> 2)
        with file_lock, self._pool.transaction() as conn:
            yield conn

    def close(self) -> None:
        self._pool.close()


class _ByteLocks:
    """SQLite has no row locks, so lock one byte of a file beside it. The system frees it if its holder dies.

    Threads share one descriptor of the file, and so its locks. `_held` keeps them from taking the same byte.
    """

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}
        self.reset()

    def reset(self) -> None:
        """A forked child closes its copies, or it would keep its parent's rows locked after the parent died."""
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        self._guard = threading.Lock()
        self._held: set[tuple[Path | None, int]] = set()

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
                self._held.discard((file, place))
                if file in self._descriptors:
                    set_lock(self._descriptors[file], fcntl.F_UNLCK, place)
                    if not any(other == file for other, _ in self._held):
                        os.close(self._descriptors.pop(file))

    def _lock(self, file: Path, place: int) -> None:
        with self._guard:
            if file not in self._descriptors:
                self._descriptors[file] = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
            if not set_lock(self._descriptors[file], fcntl.F_WRLCK, place):
                raise BusyError


_bytes = _ByteLocks()
os.register_at_fork(after_in_child=_bytes.reset)
