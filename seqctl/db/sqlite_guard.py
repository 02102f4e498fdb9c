"""Keeps a SQLite connection from losing commits when something else touches its files.

SQLite relies on POSIX locks, which a handler drops just by copying the files. So each connection holds OFD locks
as well, on the bytes listed at https://sqlite.org/walformat.html, and checks its files before each use.
"""

import fcntl
import os
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from seqctl.db.file_locks import HAS_OFD_LOCKS, descriptors, first_locked_byte, set_lock
from seqctl.db.sqlite_files import RESTORE, FilesChangedError, Inodes, OpenFiles, Paths

_SHARED_RANGE = 0x40000002, 510  # of the database: while it is locked, nobody deletes the log
_IN_USE_BYTE = 128  # of -shm: while it is locked, nobody resets that file
_WRITE_BYTE = 120  # of -shm: the write lock
_HEADER_BYTES = 96  # of -shm: every commit changes them
# An offset far past SQLite's own locks. A lock here identifies the database, -wal and -shm files that its
# holder has open.
_MARKS_FROM = 1 << 40


class LockBusyError(sqlite3.OperationalError):
    """Another connection got a lock first. Try again, as for SQLite's own error of this name."""

    sqlite_errorname = "SQLITE_BUSY"


class FileGuard:
    """Opens one connection, and guards it until `close`."""

    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection], trust_s: float = 0) -> None:
        self._paths = Paths.of(path)
        self._trust_s = trust_s  # see OpenFiles
        self._pid = os.getpid()
        self._fds: list[int] = []  # the database, then its log and -shm if it has them
        self._writing = False
        connection = None
        try:
            self._fds.append(descriptors.borrow(self._paths.database))
            if HAS_OFD_LOCKS:
                self._refuse_mixed_files()
            if not os.path.exists(self._paths.journal):  # rolling that back needs the database to itself
                _share(self._fds[0], *_SHARED_RANGE)
            self.connection = connection = connect()
            self._files = self._lock_files()
            self._check_integrity_if_suspect()
            if len(self._fds) > 1 and self._files.has_unfinished_checkpoint():
                # Finish a checkpoint that a crash interrupted, or a later overwrite would be mistaken for it.
                with suppress(sqlite3.OperationalError):
                    connection.execute("pragma wal_checkpoint(passive)").fetchall()
            self.check()
        except BaseException:
            if connection:
                connection.close()
            self._unlock()
            self._give_back()
            raise

    def _refuse_mixed_files(self) -> None:
        """Opening a database with another's log, or with a second log, would corrupt it."""
        for path in (self._paths.log, self._paths.shm):
            with suppress(FileNotFoundError):
                self._fds.append(descriptors.borrow(path))
        for fd in self._fds:
            mark = first_locked_byte(fd, _MARKS_FROM)
            # Look twice, as the holder may have closed properly in between.
            if mark and mark != _mark(self._paths.inodes()) and mark == first_locked_byte(fd, _MARKS_FROM):
                raise FilesChangedError(
                    "had a file deleted or replaced, and a process still has the old one open. "
                    "Restart every worker and application that uses it."
                )
        self._give_back(keep=1)

    def _lock_files(self) -> OpenFiles:
        """Repeat SQLite's long-lived locks as OFD locks."""
        self._give_back(keep=1)
        self.connection.execute("pragma schema_version").fetchall()  # the first read opens the log
        if self.connection.execute("pragma journal_mode").fetchall() != [("wal",)]:
            self._unlock()  # without a log, a shared lock would block every commit
            return OpenFiles(self._paths, self._fds[:])
        _share(self._fds[0], *_SHARED_RANGE)
        for path in (self._paths.log, self._paths.shm):
            self._fds.append(descriptors.borrow(path))
        _share(self._fds[2], _IN_USE_BYTE)
        files = OpenFiles(self._paths, self._fds[:], self._trust_s)
        for fd in self._fds:
            _share(fd, _mark(files.inodes))
        return files

    def _check_integrity_if_suspect(self) -> None:
        if os.path.exists(self._paths.suspect):
            if self.connection.execute("pragma integrity_check(1)").fetchall() != [("ok",)]:
                raise FilesChangedError(f"was overwritten or truncated, and is corrupt. {RESTORE}")
            with suppress(OSError):
                os.unlink(self._paths.suspect)

    def check(self) -> bytes:
        """Raise `FilesChangedError` if a commit could be lost. Returns the start of -shm, if there is one."""
        index = self._files.check()
        if not index and os.path.exists(self._paths.shm):  # it has been given a log since
            self._files = self._lock_files()
            return self._files.check()
        return index

    def begin(self, *, keep_lock: bool = True) -> None:
        """Start a write transaction, and swap SQLite's write lock for an OFD lock. Call `end` after it.

        The two locks exclude each other, so there is a gap between them. If another writer used it, give up.
        Without `keep_lock` there is no swap: for a transaction during which no other code can close a file.
        """
        index = self.check()
        self.connection.execute("begin immediate")
        if not (keep_lock and index and HAS_OFD_LOCKS):
            return
        shm = self._fds[2]
        try:
            self._writing = True
            fcntl.lockf(shm, fcntl.LOCK_UN, 1, _WRITE_BYTE)
            if not (
                set_lock(shm, fcntl.F_WRLCK, _WRITE_BYTE)
                and index.startswith(os.pread(shm, _HEADER_BYTES, 0))
            ):
                raise LockBusyError
        except BaseException:
            self.connection.commit()  # writes nothing, while a rollback would edit -shm without the lock
            self.end()
            raise

    def commit(self) -> None:
        self.connection.execute("commit")  # unlike commit(), this reuses a prepared statement
        self.end()
        if len(self._fds) > 1:
            self._files.note_commit()

    def end(self) -> None:
        """Release the write lock, after the commit or rollback."""
        if self._writing and self._pid == os.getpid():
            set_lock(self._fds[2], fcntl.F_UNLCK, _WRITE_BYTE)
            self._writing = False

    def close(self) -> None:
        if self._pid != os.getpid() or not self._fds:
            return  # a forked child must not touch its parent's transaction or locks
        with suppress(sqlite3.Error):
            self.connection.rollback()
            self.end()
            if self._files.log_is_stranded():
                # Save the log's commits into the database that they belong to. Emptying the log also keeps
                # them out of any other database that now has this name.
                self.connection.execute("pragma busy_timeout = 2000")
                self.connection.execute("pragma wal_checkpoint(truncate)").fetchall()
        try:
            self._files.check()
        except (FilesChangedError, OSError):
            self.connection.close()  # our locks keep SQLite from writing to, or deleting, the wrong files
        self._unlock()
        self.connection.close()  # the last connection folds the log into the database
        self._give_back()

    def _unlock(self) -> None:
        for fd in self._fds if HAS_OFD_LOCKS else ():
            set_lock(fd, fcntl.F_UNLCK, 0, 0)

    def _give_back(self, keep: int = 0) -> None:
        while len(self._fds) > keep:
            descriptors.give_back(self._fds.pop(), self._paths.shm)


def _share(fd: int, start: int, length: int = 1) -> None:
    if HAS_OFD_LOCKS and not set_lock(fd, fcntl.F_RDLCK, start, length):
        raise LockBusyError


def _mark(inodes: Inodes) -> int:
    return _MARKS_FROM + zlib.crc32(repr(inodes).encode())


class Unguarded:
    """The same for a database in memory, which has no files."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def check(self) -> None:
        pass

    def begin(self, *, keep_lock: bool = True) -> None:
        self.connection.execute("begin immediate")

    def commit(self) -> None:
        self.connection.commit()

    def end(self) -> None:
        pass

    def close(self) -> None:
        self.connection.close()


Guard = FileGuard | Unguarded
