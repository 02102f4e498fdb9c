"""What a worker must close when it ends."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from seqctl.worker.executors.loop import HandlerLoop

_ASYNC_CLOSE_S = 0.5


class Resources:
    def __init__(self) -> None:
        self._closers: list[Callable[[], Any]] = []
        self._async_closers: list[Callable[[], Awaitable[Any]]] = []

    def add(self, close: Callable[[], Any] | None) -> None:
        if close:
            self._closers.append(close)

    def add_first(self, close: Callable[[], Any]) -> None:
        """For what must not wait behind a connection that is stuck."""
        self._closers.insert(0, close)

    def add_async(self, close: Callable[[], Awaitable[Any]]) -> None:
        self._async_closers.append(close)

    def close_async(self, loop: HandlerLoop) -> None:
        for close in self._async_closers:
            with suppress(Exception):  # the loop may be blocked or closed
                loop.wait_for(close(), _ASYNC_CLOSE_S)

    def close(self) -> None:
        for close in self._closers:
            close()
