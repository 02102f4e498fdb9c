"""Choosing the messages of a queue to look at, without reading them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nsmallest
from itertools import chain, islice
from typing import Any

from seqctl.messages.driver import Driver, Stored
from seqctl.messages.notes import Note

Test = Callable[[Any], bool]

MOST_RETRYING = 20_000  # how many of the latest failures are searched for a payload
_HEAD = 2000
_PAGE = 500


def peek(
    driver: Driver, queue: str, limit: int, tests: Sequence[Test] = (), *, retrying: bool = False
) -> Iterator[tuple[Stored, Note | None]]:
    """Messages that pass every test, with their notes: the next to be read, or else the latest to have failed."""
    pages: Iterable[list[Stored]]
    if retrying:
        ids = [note.id for note in driver.notes.retrying(queue, MOST_RETRYING if tests else limit)]
        pages = _load(driver, ids)
    else:
        pages = (
            _load(driver, _search(driver, queue, limit, tests)) if tests else driver.peek_pages(queue, limit)
        )
    return islice(_with_notes(driver, queue, _passing(pages, tests)), limit)


def _passing(pages: Iterable[list[Stored]], tests: Sequence[Test]) -> Iterator[list[Stored]]:
    for page in pages:
        for test in tests:
            page = list(filter(test, page))
        yield page


def _search(driver: Driver, queue: str, limit: int, tests: Sequence[Test]) -> list[str]:
    """Tries the head of the queue first. The rest comes in no order, so all of it is seen, and only ids are kept."""
    head = chain.from_iterable(_passing(driver.peek_pages(queue, _HEAD), tests))
    if len(ids := [message.id for message in islice(head, limit)]) == limit:
        return ids
    first: list[tuple[int, int, str]] = []
    for page in filter(None, _passing(driver.scan(queue), tests)):
        first = nsmallest(limit, {*first, *((m.visible_at, len(m.id), m.id) for m in page)})
    return list(dict.fromkeys(id for *_, id in first))


def _load(driver: Driver, ids: Sequence[str]) -> Iterator[list[Stored]]:
    return chain.from_iterable(driver.find_pages(ids[at : at + _PAGE]) for at in range(0, len(ids), _PAGE))


def _with_notes(
    driver: Driver, queue: str, pages: Iterable[list[Stored]]
) -> Iterator[tuple[Stored, Note | None]]:
    for page in filter(None, pages):
        notes = driver.notes.find(queue, [message.id for message in page])
        yield from ((message, notes.get(message.id)) for message in page)
