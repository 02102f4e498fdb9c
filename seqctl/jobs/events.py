"""The eight events of a job's life, and their listeners."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from seqctl.errors import InvalidInputError, suggestion
from seqctl.job import Job
from seqctl.jobs.record import JobRecord
from seqctl.policy import payloads
from seqctl.policy.outcomes import describe

NAMES = ("enqueued", "started", "completed", "retry", "failed", "expired", "removed", "requeued")
_OF_OUTCOME = {"completed": "completed", "retry": "retry", "failed": "failed", "offline": "requeued"}


class Event(NamedTuple):
    name: str
    job: Job
    error: BaseException | None = None
    duration_ms: float | None = None
    result: Any = None  # what the handler returned


def job_of(record: JobRecord) -> Job:
    return Job(
        record.id,
        record.queue,
        record.claims,
        record.raw,
        record.attempts + 1,
        record.type,
        record.priority,
        record.run_at,
        record.requires_network,
        record.order_key,
        record.interruptions,
        record.overrides,
        record.history,
        payloads.readable(record.raw),
        record.external_id,
    )


def _report(name: str, error: BaseException) -> None:
    logging.getLogger("seqctl").warning("A listener for %r raised %r", name, describe(error))


class Events:
    """Listeners run where the event happens, so they should be quick. Coroutines are not waited for."""

    def __init__(self) -> None:
        self.listeners: dict[str, tuple[Callable[[Event], Any], ...]] = {}
        self.loop: asyncio.AbstractEventLoop | None = None  # the worker's, while it runs
        self._pending: set[Any] = set()

    def add(self, name: str, listener: Callable[[Event], Any]) -> None:
        if name not in NAMES:
            advice = suggestion(str(name), NAMES) or f" The events are {', '.join(NAMES)}."
            raise InvalidInputError(f"There is no event {name!r}.{advice}")
        self.listeners[name] = (*self.listeners.get(name, ()), listener)

    def emit(self, event: Event) -> None:
        for listener in self.listeners.get(event.name, ()):
            try:
                if (result := listener(event)) is not None and inspect.isawaitable(result):
                    self._finish(event.name, result)
            except BaseException as error:  # even sys.exit() in a listener must not end a worker's thread
                if isinstance(error, KeyboardInterrupt) and self.loop is None:
                    raise
                _report(event.name, error)

    def _finish(self, name: str, result: Awaitable[Any]) -> None:
        async def guarded() -> None:
            try:
                await result
            except BaseException as error:
                _report(name, error)

        try:
            loop = self.loop or asyncio.get_running_loop()
        except RuntimeError:
            asyncio.run(guarded())
            return
        future = asyncio.run_coroutine_threadsafe(guarded(), loop)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def emit_stored(
        self, name: str, records: Iterable[JobRecord], error: BaseException | None = None
    ) -> None:
        if name in self.listeners:
            for record in records:
                self.emit(Event(name, job_of(record), error))

    def emit_settled(self, jobs: Iterable[Job]) -> None:
        for job in jobs if self.listeners else ():
            if (name := _OF_OUTCOME.get(job.outcome.kind)) in self.listeners:
                duration_ms = job.duration_s * 1000 if job.started_at else None
                error = job.outcome.exception if name != "requeued" else None
                self.emit(Event(name, job, error, duration_ms, job.result))
