"""Batches kept in a private temporary file, so that a large input can be checked whole without filling memory."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Generic, TypeVar

from seqctl.errors import SeqctlError

T = TypeVar("T")


class Spool(Generic[T]):
    """Iterating gives the batches from the start, each time."""

    def __init__(self, file: IO[bytes]) -> None:
        self.total = 0  # items, in all batches
        self._file = file
        self._batches = 0

    def append(self, batch: list[T]) -> None:
        try:
            pickle.dump(batch, self._file)
        except OSError as error:
            raise SeqctlError(
                f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with room."
            ) from None
        self.total += len(batch)
        self._batches += 1

    def __iter__(self) -> Iterator[list[T]]:
        self._file.seek(0)
        for _ in range(self._batches):
            yield pickle.load(self._file)


@contextmanager
def spooled(batches: Iterable[list[T]]) -> Iterator[Spool[T]]:
    with tempfile.TemporaryFile() as file:
        spool: Spool[T] = Spool(file)
        for batch in batches:
            spool.append(batch)
        yield spool
