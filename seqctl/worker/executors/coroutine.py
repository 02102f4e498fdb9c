"""Running async handlers, each as a task on the event loop."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any

from seqctl.work.attempt import Attempt
from seqctl.worker.executors.base import OnEnd
from seqctl.worker.executors.loop import HandlerLoop, is_awaitable


class CoroutineExecutor:
    can_cancel = True

    def __init__(self, on_end: OnEnd, loop: HandlerLoop) -> None:
        self._on_end = on_end
        self._loop = loop

    def submit(self, attempts: Sequence[Attempt]) -> None:
        # Each task gets a copy of the context that this callback runs in.
        self._loop.loop.call_soon_threadsafe(self._spawn, attempts, context=Context())

    def resume(self, attempt: Attempt, awaitable: Awaitable[Any]) -> None:
        """Finish an attempt whose plain function returned an awaitable, in a copy of the calling context."""
        self._loop.loop.call_soon_threadsafe(self._spawn_resumed, attempt, awaitable)

    def cancel(self, attempt: Attempt) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.loop.call_soon_threadsafe(self._cancel, attempt)

    def close(self) -> None:
        """The loop is not ours to close."""

    def _spawn(self, attempts: Sequence[Attempt]) -> None:
        loop, run = self._loop.loop, self._run
        for attempt in attempts:
            attempt.task = loop.create_task(run(attempt))
        loop.call_soon(self._respawn_cancelled, attempts)  # runs after the first step of each of those tasks

    def _respawn_cancelled(self, attempts: Sequence[Attempt]) -> None:
        """Code that cancels every task on the loop also cancels those that had not begun, and these never end."""
        if not_begun := [a for a in attempts if not a.started_at and a.task.cancelled()]:
            self._spawn(not_begun)

    def _spawn_resumed(self, attempt: Attempt, awaitable: Awaitable[Any]) -> None:
        attempt.task = self._loop.loop.create_task(self._run(attempt, awaitable))
        if attempt.aborted:
            self._cancel(attempt)

    def _cancel(self, attempt: Attempt) -> None:
        if attempt.task is not None:
            # Cancel only after the task's first step, so that `_run` always ends the attempt.
            self._loop.loop.call_soon(attempt.task.cancel)

    async def _run(self, attempt: Attempt, awaitable: Awaitable[Any] | None = None) -> None:
        try:
            awaitable = awaitable or attempt.call()
            result = None if awaitable is None else await awaitable
            while result is not None and is_awaitable(result):
                result = await result
        except GeneratorExit as error:
            if self._loop.loop.is_running():  # otherwise the task is only being collected
                self._end(attempt, error)
        except asyncio.CancelledError as error:
            # A program that ends cancels all its tasks at once. Let the task that runs the worker see that first,
            # so that this cancellation is known to be part of a shutdown.
            if not attempt.aborted:
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0)
            self._end(attempt, error)
        except BaseException as error:  # SystemExit too: it would escape the event loop
            self._end(attempt, error)
        else:
            attempt.task = None
            self._on_end(attempt, result, None)

    def _end(self, attempt: Attempt, error: BaseException) -> None:
        attempt.task = None
        self._on_end(attempt, None, error)
