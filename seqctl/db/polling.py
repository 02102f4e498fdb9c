"""Waiting on a socket in any process that enqueues, including one where eventlet has removed `select.poll`."""

import select
from collections.abc import Sequence
from typing import Protocol

READ, WRITE = 1, 4  # POLLIN and POLLOUT, which eventlet removes too


class Poll(Protocol):
    def register(self, descriptor: int, events: int, /) -> None: ...

    def poll(self, timeout_ms: float, /) -> Sequence[object]: ...


class _SelectPoll:
    """The same calls on `select.select`, which eventlet makes cooperative."""

    def __init__(self) -> None:
        self._readers: list[int] = []
        self._writers: list[int] = []

    def register(self, descriptor: int, events: int) -> None:
        if events & READ:
            self._readers.append(descriptor)
        if events & WRITE:
            self._writers.append(descriptor)

    def poll(self, timeout_ms: float) -> Sequence[object]:
        readable, writable, _ = select.select(self._readers, self._writers, [], timeout_ms / 1000)
        return readable + writable


def new_poll() -> Poll:
    return select.poll() if hasattr(select, "poll") else _SelectPoll()
