"""Locks on bytes of a file that survive when other code in the process opens and closes that file.

A process loses all its POSIX locks on a file when it closes any descriptor of it, as `shutil.copy` does.
Linux also has open-file-description (OFD) locks, which belong to one descriptor. The two kinds exclude each
other, even within one process.
"""

import fcntl
import os
import struct
import sys
import threading
from functools import lru_cache

HAS_OFD_LOCKS = sys.platform == "linux" and hasattr(fcntl, "F_OFD_SETLK")

_OFD_GETLK, _OFD_SETLK = getattr(fcntl, "F_OFD_GETLK", 0), getattr(fcntl, "F_OFD_SETLK", 0)
_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length, pid
_LOCKF = {
    fcntl.F_RDLCK: fcntl.LOCK_SH | fcntl.LOCK_NB,
    fcntl.F_WRLCK: fcntl.LOCK_EX | fcntl.LOCK_NB,
    fcntl.F_UNLCK: fcntl.LOCK_UN,
}


@lru_cache(64)
def _request(kind: int, start: int, length: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)


def set_lock(fd: int, kind: int, start: int, length: int = 1) -> bool:
    """Take or release an OFD lock, or a POSIX lock on a system without them. False if someone else has it."""
    try:
        if HAS_OFD_LOCKS:
            fcntl.fcntl(fd, _OFD_SETLK, _request(kind, start, length))
        else:
            fcntl.lockf(fd, _LOCKF[kind], length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


def first_locked_byte(fd: int, start: int) -> int | None:
    """Where a lock that someone else holds at or after `start` begins. Needs OFD locks."""
    kind, _, found, _, _ = _FLOCK.unpack(fcntl.fcntl(fd, _OFD_GETLK, _request(fcntl.F_WRLCK, start, 0)))
    return None if kind == fcntl.F_UNLCK else int(found)


class Descriptors:
    """A pool of descriptors of SQLite's files. One that is given back stays open for the next use.

    Closing one would drop the POSIX locks of every SQLite connection in the process, the application's too.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer may give one back at any moment
        self._borrowed: set[int] = set()
        self._spare: dict[int, tuple[os.stat_result, str]] = {}  # with the path of its database's -shm

    def borrow(self, path: str) -> int:
        with self._lock:
            wanted = os.stat(path)
            for fd, (stat, _) in self._spare.copy().items():
                if os.path.samestat(stat, wanted) and self._take(fd):
                    break
            else:
                fd = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
            self._borrowed.add(fd)
            return fd

    def give_back(self, fd: int, shm_path: str) -> None:
        """Also closes those whose database has no -shm file: SQLite deletes it with the last connection."""
        with self._lock:
            self._borrowed.remove(fd)
            self._spare[fd] = os.fstat(fd), shm_path
            for spare, (_, path) in self._spare.copy().items():
                if spare in self._spare and not _in_use(spare, path) and self._take(spare):
                    os.close(spare)

    def _take(self, fd: int) -> bool:
        return self._spare.pop(fd, None) is not None

    def close_inherited(self) -> None:
        """A forked child shares its parent's OFD locks, and would keep them alive after the parent died."""
        for fd in (*self._borrowed, *self._spare):
            os.close(fd)
        self._lock, self._borrowed, self._spare = threading.RLock(), set(), {}


def _in_use(fd: int, shm_path: str) -> bool:
    return os.path.exists(shm_path) and os.fstat(fd).st_nlink > 0


descriptors = Descriptors()
os.register_at_fork(after_in_child=descriptors.close_inherited)
