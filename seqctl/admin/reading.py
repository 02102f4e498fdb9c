"""Reading many messages as a consumer would, without holding all their payloads at once."""

from collections.abc import Iterator

from seqctl.message import Message
from seqctl.messages.driver import Driver

_AT_ONCE = 16  # each may have 1 MiB


def read_in_batches(driver: Driver, queue: str, visibility_ms: float, count: int) -> Iterator[Message]:
    # Count them first, or a short visibility would let later batches read the same ones again.
    if count > _AT_ONCE:
        count = sum(message.due_in_us <= 0 for page in driver.peek_pages(queue, count) for message in page)
    while count > 0 and (batch := driver.read(queue, visibility_ms, min(count, _AT_ONCE))):
        count -= len(batch)
        yield from batch
