"""Notices that a SQLite database's files were deleted, replaced or overwritten.

SQLite does not: it goes on committing to the files that it opened, though nobody will read them again.
The layout of the -shm file is published at https://sqlite.org/walformat.html
"""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

Inodes = tuple[int | None, ...]

RESTORE = "Stop what uses it, and restore a backup as docs/sqlite.md shows."

_INDEX = struct.Struct("=14xHI12xQ56xI28xI")  # page size, frames, salt, frames checkpointed, frames attempted
_FRAME_HEADER_BYTES = 24
_CHECKPOINT_IS_NEAR = 900  # frames in the log: SQLite runs a checkpoint at 1,000
_TIMESTAMP_STEP_NS = 20_000_000  # two changes this close together can get the same timestamp


class FilesChangedError(Exception):
    """The files are not the ones that were opened. The text goes after the store's name."""


class Paths(NamedTuple):
    database: str
    log: str
    shm: str
    journal: str
    suspect: str  # ours: exists from an overwrite until an integrity check passes
    folder: str

    @classmethod
    def of(cls, path: Path) -> Self:
        real = path.resolve()  # SQLite puts the log beside a symbolic link's target
        others = (f"{real}-{suffix}" for suffix in ("wal", "shm", "journal", "suspect"))
        return cls._make((str(path), *others, str(real.parent)))

    def inodes(self) -> Inodes:
        """Of the database, its log and -shm. None for one that is missing."""
        return _inode(self.database), _inode(self.log), _inode(self.shm)


class OpenFiles:
    """Descriptors of the database, and of its log and -shm if it has them, to compare with the paths.

    A check takes several system calls. One that passes is trusted for `trust_s`, unless a checkpoint is near, which
    could hide an overwrite.
    """

    def __init__(self, paths: Paths, fds: list[int], trust_s: float = 0) -> None:
        self._paths = paths
        self._trust_s = trust_s
        self._trusted_until = 0.0
        self._skipped = False  # whether the last call of `check` relied on an earlier one
        self._fds = fds
        self.inodes: Inodes = tuple(os.fstat(fd).st_ino for fd in fds)
        self._folder_changed_at: int | None = None
        self._last_seen: tuple[object, ...] = (None,)

    def _moved(self) -> bool:
        return self._paths.inodes()[: len(self.inodes)] != self.inodes

    def log_is_stranded(self) -> bool:
        """Whether the next process to open the database would not find our log, and no other log competes."""
        database, log, _ = self._paths.inodes()
        if len(self.inodes) == 1 or (database, log) == self.inodes[:2]:
            return False
        return database != self.inodes[0] or not self._has_rival_log()

    def _has_rival_log(self) -> bool:
        try:
            log = os.stat(self._paths.log)
        except OSError:
            return False
        return len(self.inodes) > 1 and log.st_ino != self.inodes[1] and log.st_size > 0

    def has_unfinished_checkpoint(self) -> bool:
        *_, done, attempted = _INDEX.unpack(self._read_index())
        return bool(done != attempted)

    def check(self) -> bytes:
        """Raise `FilesChangedError` if a commit could be lost. Returns the start of -shm, if there is one."""
        if len(self._fds) == 1:
            if self._moved():
                raise self._moved_error()
            return b""
        index = self._read_index()
        page_size, frames, salt, done, attempted = _INDEX.unpack(index)
        self._skipped = frames < _CHECKPOINT_IS_NEAR and not done and time.monotonic() < self._trusted_until
        if self._skipped:
            return index
        try:
            database, folder = os.stat(self._paths.database), os.stat(self._paths.folder)
        except (FileNotFoundError, NotADirectoryError):
            raise self._moved_error() from None
        # A stat of the log makes its next sync slower, so look at it only when its folder has changed.
        if folder.st_ctime_ns != self._folder_changed_at or database.st_ino != self.inodes[0]:
            self._check_names(folder.st_ctime_ns)

        # SQLite changes the database only in a checkpoint, and records each in -shm before it starts.
        seen = (salt, done) if done == attempted else None, database.st_mtime_ns, database.st_size
        if (
            (seen != self._last_seen and seen[0] and seen[0] == self._last_seen[0])
            or not database.st_size
            or os.lseek(self._fds[1], 0, os.SEEK_END) < frames * (page_size + _FRAME_HEADER_BYTES)
        ):
            if _INDEX.unpack(self._read_index())[2:] == (salt, done, attempted):  # no checkpoint meanwhile
                raise self._overwritten_error()
        else:
            self._last_seen, self._trusted_until = seen, time.monotonic() + self._trust_s
        return index

    def note_commit(self) -> None:
        """A commit may run a checkpoint or start the log again. Look at once, or that could hide an overwrite."""
        try:
            if not self._skipped and _INDEX.unpack(self._read_index())[2:4] != self._last_seen[0]:
                self._trusted_until = 0.0
                self.check()
        except FilesChangedError:
            pass  # the commit stands, and the next check raises

    def _read_index(self) -> bytes:
        index = os.pread(self._fds[2], _INDEX.size, 0)
        if len(index) < _INDEX.size:
            raise self._overwritten_error()
        return index

    def _check_names(self, folder_changed_at: int) -> None:
        settled = time.time_ns() - folder_changed_at > _TIMESTAMP_STEP_NS
        if self._moved():
            raise self._moved_error()
        if settled and folder_changed_at % _TIMESTAMP_STEP_NS:  # some file systems keep only whole seconds
            self._folder_changed_at = folder_changed_at

    def _overwritten_error(self) -> FilesChangedError:
        with suppress(OSError):
            Path(self._paths.suspect).touch(0o600)
        return FilesChangedError(f"was overwritten or truncated while in use, so work may be lost. {RESTORE}")

    def _moved_error(self) -> FilesChangedError:
        now = _inode(self._paths.database)
        if now == self.inodes[0]:
            if self._has_rival_log():
                return self._overwritten_error()
            what = "had its -wal or -shm file deleted or replaced while in use. Restart what uses it."
        elif os.fstat(self._fds[0]).st_nlink:
            what = "was moved while in use, with the work in it. Stop what uses it, then move it back."
        elif now is None:
            what = f"was deleted while in use, with the work in it. {RESTORE}"
        else:
            what = "was replaced while in use, and the old file's work is gone. Restart what uses it."
        return FilesChangedError(what)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
