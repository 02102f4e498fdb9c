"""Deleting every message of a queue."""

from collections.abc import Iterator

from seqctl.db.batches import in_batches
from seqctl.messages.driver import Driver

_SEPARATOR = "\0"


class Purge:
    """The messages that a queue holds when this is made. Those sent later are left alone."""

    def __init__(self, driver: Driver, queue: str) -> None:
        self.count = 0
        self._driver = driver
        self._pages: list[str] = []  # joined ids take a quarter of the memory that a list of them would
        for ids in filter(None, driver.scan_ids(queue)):
            self.count += len(ids)
            self._pages.append(_SEPARATOR.join(ids))
        self.sample = driver.peek(queue, 5)

    def run(self) -> Iterator[int]:
        """Yields how many each batch deleted."""
        for start in range(0, len(self._pages), 32):
            ids = _SEPARATOR.join(self._pages[start : start + 32]).split(_SEPARATOR)
            yield from in_batches(ids, self._driver.delete_many)
