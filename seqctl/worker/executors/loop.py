"""The event loop on which a worker's async code runs."""

import asyncio
import inspect
from collections.abc import Awaitable
from typing import Any

from seqctl.policy.outcomes import PlainError, describe


def is_awaitable(result: object) -> bool:
    try:
        return inspect.isawaitable(result)
    except Exception:  # a lazy proxy can raise when asked for its class
        return False


class HandlerLoop:
    """A worker is built before it is known whose loop it will run on: its own, or that of `app.arun()`."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        assert self._loop is not None, "the worker is not running"
        return self._loop

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def wait_for(self, awaitable: Awaitable[Any], timeout_s: float | None = None) -> Any:
        """From another thread: run it on the loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(_contained(awaitable), self.loop).result(timeout_s)


async def _contained(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # these would escape the task and stop the loop
        raise PlainError(describe(error)) from None
