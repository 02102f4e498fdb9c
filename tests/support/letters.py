"""Making and reading dead letters."""

from itertools import chain

from seqctl.messages.driver import Changes, Read
from seqctl.policy.payloads import readable
from seqctl.records import Scope


def bury(driver, queue, payloads, reason="boom"):
    """Send, read and archive, in order."""
    ids = driver.send_many(queue, payloads)
    driver.read(queue, 30_000, len(ids))
    for id in ids if len(ids) <= 50 else ():
        driver.archive(id, reason)
    driver.archive_many(ids, reason)  # many at once have no order


def letters(driver, queue=None):
    return list(chain.from_iterable(driver.dead.scan(Scope(queue=queue))))


def dead_payloads(driver, queue=None):
    return [readable(letter.raw) for letter in letters(driver, queue)]


def live_payloads(driver, queue):
    return [readable(message.raw) for message in driver.peek(queue, 100_000)]


def scope_of(chosen):
    return Scope([letter.number for letter in chosen])


def read_rows(driver, queue, visibility_ms=30_000, count=1):
    """Like `driver.read`, but returns the rows, which have the tokens."""
    return driver.settle_and_read(Changes(), [Read(queue, count, visibility_ms * 1000)])[1]
