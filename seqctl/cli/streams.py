"""Standard streams that turn a closed or full destination into a known error, wherever the write is made."""

import errno
import io
import os
import select
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

NO_READER = (errno.EPIPE, errno.EBADF)  # `| head` and `>&-`: the user does not want the rest


class StdoutError(OSError):
    """Stdout is closed or full."""


class StandardFile(io.FileIO):
    """After one failed write it discards the rest. Only stdout raises: a lost hint must not fail a command."""

    error: OSError | None = None

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            while (written := super().write(data)) is None:  # the parent process made it non-blocking
                select.select([], [self], [])
            return written
        except OSError as error:
            self.error = error
            discard(self.fileno())
            if self.fileno() == 1:
                raise StdoutError(error.errno, error.strerror) from None
            return super().write(data)


def discard(descriptor: int) -> None:
    """Send what is written to this descriptor from now on to /dev/null."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, descriptor)
    os.close(nowhere)


def install() -> StandardFile:
    """Replace the standard streams. Returns stdout's file, which knows whether a write to it has failed."""
    # Fill each closed descriptor, or the next file or socket to be opened would take its number and our output.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or open(0, closefd=False)  # noqa: SIM115
    files = [StandardFile(descriptor, "w", closefd=False) for descriptor in (1, 2)]
    for name, file in zip(("stdout", "stderr"), files, strict=True):
        encoding = getattr(getattr(sys, name), "encoding", None)
        by_line = name == "stderr" or file.isatty() or bool(os.environ.get("PYTHONUNBUFFERED"))
        stream = io.TextIOWrapper(
            io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=by_line
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return files[0]
