"""The eight events of a job's life, and their listeners."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, NamedTuple

from seqctl.errors import InvalidInputError, suggestion
from seqctl.job import Job
from seqctl.policy import payloads
from seqctl.policy.outcomes import describe
from seqctl.work.context import NoAttempt
from seqctl.work.row import Settlement

NAMES = ("enqueued", "started", "completed", "retry", "failed", "expired", "removed", "requeued")


class Event(NamedTuple):
    name: str
    job: Job
    error: BaseException | None = None
    duration_ms: float | None = None
    result: Any = None  # what the handler returned


def _report(name: str, error: BaseException) -> None:
    logging.getLogger("seqctl").warning("A listener for %r raised %r", name, describe(error))


class Events:
    """Listeners run where the event happens, so they should be quick. Coroutines are not waited for."""

    def __init__(self) -> None:
        self.listeners: dict[str, tuple[Callable[[Event], Any], ...]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pending: set[Any] = set()

    def add(self, name: str, listener: Callable[[Event], Any]) -> None:
        if name not in NAMES:
            advice = suggestion(str(name), NAMES) or f" The events are {', '.join(NAMES)}."
            raise InvalidInputError(f"There is no event {name!r}.{advice}")
        self.listeners[name] = (*self.listeners.get(name, ()), listener)

    @contextmanager
    def on_loop(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """While a worker runs, async listeners run on its event loop."""
        self._loop = loop
        try:
            yield
        finally:
            self._loop = None

    @property
    def busy(self) -> bool:
        """Whether an async listener is still running."""
        return bool(self._pending)

    def emit(self, event: Event) -> None:
        """In a copy of the context, so that a context variable that a listener sets does not reach the next job's."""
        copy_context().run(self.emit_here, event)

    def emit_here(self, event: Event) -> None:
        for listener in self.listeners.get(event.name, ()):
            try:
                if (result := listener(event)) is not None and inspect.isawaitable(result):
                    self._await(event.name, result)
            except BaseException as error:  # even sys.exit() in a listener must not end a worker's thread
                if isinstance(error, KeyboardInterrupt) and self._loop is None:
                    raise
                _report(event.name, error)

    def _await(self, name: str, result: Awaitable[Any]) -> None:
        async def guarded() -> None:
            try:
                await result
            except BaseException as error:
                _report(name, error)

        try:
            loop = self._loop or asyncio.get_running_loop()
        except RuntimeError:
            asyncio.run(guarded())
            return
        future = asyncio.run_coroutine_threadsafe(guarded(), loop)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)

    def emit_settled(self, settlements: Iterable[Settlement]) -> None:
        for settled in settlements if self.listeners else ():
            offline = settled.outcome.kind == "offline"
            if (name := "requeued" if offline else settled.outcome.kind) in self.listeners:
                started = bool(settled.started_at)
                payload = payloads.readable(settled.row.raw) if settled.payload is None else settled.payload
                error = None if offline else settled.outcome.exception
                duration_ms = settled.duration_s * 1000 if started else None
                self.emit(
                    Event(name, Job(NoAttempt(settled.row), payload), error, duration_ms, settled.result)
                )
