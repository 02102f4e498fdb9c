"""Executing handlers: coroutines on the event loop, plain functions on threads."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from seqctl.errors import NonRetryableError
from seqctl.job import Job
from seqctl.jobs.events import Event, Events
from seqctl.policy import payloads
from seqctl.policy.outcomes import RELEASED, AttemptTimeoutError, Outcome, PlainError, describe
from seqctl.policy.text import storable
from seqctl.work import Work
from seqctl.worker.process import end_forked_child
from seqctl.worker.threads import Threads

_HOOK_TRIES = 3  # reads past a message's limit, after which its hook is what kills the workers


class Abandoned(NamedTuple):
    """An attempt that was told to stop, and whose code is still running."""

    since: float
    verdict: Outcome | None  # set while the work is kept, so that its next attempt cannot overlap this one


class Runner:
    """Calls `finish` once for each piece of work, from any thread. Whoever takes it out of `running` decides."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, events: Events, finish: Callable[[Work], None]
    ) -> None:
        self.running: set[Work] = set()
        self.abandoned: dict[Work, Abandoned] = {}
        self.exhausting: dict[Work, float] = {}  # in their on_exhausted hook -> its deadline
        self.stopping = self.has_aborted = False
        self._forked = False
        self._loop = loop
        self._events = events
        self._finish = finish
        self._threads = Threads(self._call)
        self._hook_threads = Threads(self._exhaust)
        self._lock = threading.Lock()

    def start(self, works: Sequence[Work]) -> float:
        """Returns the earliest of their deadlines."""
        now, earliest = monotonic(), float("inf")
        coroutines, functions = [], []
        for work in works:
            if work.outcome.kind == "failed":  # its source gave up on it without running it
                self._conclude(work)
                continue
            work.runner = self
            work.deadline = deadline = now + work.timeout_ms / 1000
            if deadline < earliest:
                earliest = deadline
            if work.handler.is_async:
                coroutines.append(work)
            else:
                functions.append(work)
        if coroutines:
            self.running.update(coroutines)
            self._loop.call_soon_threadsafe(self._spawn, coroutines)
        if functions:
            self.running.update(functions)
            self._threads.submit(functions)
        return earliest

    def has(self, work: Work) -> bool:
        return work in self.running or work in self.abandoned or work in self.exhausting

    def note_forked(self) -> None:
        self._forked = True

    def _spawn(self, works: Sequence[Work]) -> None:
        create_task, run = self._loop.create_task, self._await
        for work in works:
            work.task = create_task(run(work))

    def _begin(self, work: Any) -> Any:
        """Decode the payload and call the handler."""
        work.started_at = monotonic()  # first: `abort` sets and reads these two in the other order
        if work.aborted:
            return None
        handler = work.handler
        try:
            work.payload = handler.decode(work.raw)
        except (ValueError, RecursionError) as error:
            work.payload = payloads.readable(work.raw)
            what = (
                "The payload does not fit"
                if isinstance(error, msgspec.ValidationError)
                else "corrupt payload"
            )
            raise _UnusablePayloadError(f"{what}: {error}") from None
        if self._events.listeners and isinstance(work, Job):
            self._events.emit(Event("started", work))
        return handler.function(work)

    async def _await(self, work: Work, awaitable: Awaitable[Any] | None = None) -> None:
        try:
            awaitable = awaitable or self._begin(work)
            result = None if awaitable is None else await awaitable
        except GeneratorExit as error:
            if self._loop.is_running():
                self._end(work, None, error)
        except asyncio.CancelledError as error:
            if not work.aborted:
                await self._release_if_stopping(work)
            self._end(work, None, error)
        except BaseException as error:  # SystemExit too: it would escape the event loop
            self._end(work, None, error)
        else:
            self._end(work, result, None)

    async def _release_if_stopping(self, work: Work) -> None:
        """A program that ends cancels all its tasks at once: the handlers, and the one that runs the worker."""
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        if self.stopping:
            self.abort(work)

    def _call(self, work: Work) -> None:
        try:
            result = self._begin(work)
        except BaseException as error:
            self._end(work, None, error)
        else:
            self._end(work, result, None)

    def _end(self, work: Work, result: Any, error: BaseException | None) -> None:
        if self._forked:
            end_forked_child(error)
        outcome = None
        # While the work still counts as running: errors and results are the user's code too, and can hang.
        if result is not None:
            try:
                if inspect.isawaitable(result):  # from a lambda, or a decorator that hides an async function
                    self._loop.call_soon_threadsafe(self._resume, work, result)
                    return
                if inspect.isgenerator(result) or inspect.isasyncgen(result):
                    error = NonRetryableError("The handler returned a generator, so its code did not run.")
                elif isinstance(result, Outcome):
                    outcome, result = result, None
            except Exception:  # a lazy proxy can raise when asked for its class; the handler did return
                pass
        if error is not None and not work.aborted:
            outcome = _judge(work, error)
        work.task = None
        try:
            self.running.remove(work)
        except KeyError:
            self._end_late(work)
            return
        work.duration_s = monotonic() - work.started_at
        work.result = result
        if outcome is None:
            self._finish(work)
        else:
            work.outcome = outcome
            self._conclude(work)

    def _resume(self, work: Work, awaitable: Awaitable[Any]) -> None:
        work.task = self._loop.create_task(self._await(work, awaitable))
        if work.aborted:
            self._cancel(work)

    def abort(self, work: Work, error: BaseException | None = None) -> None:
        """Tell an attempt to stop, and ignore its result. It fails with `error`, or else is handed back."""
        with self._lock:
            try:
                self.running.remove(work)
            except KeyError:
                return
            work.aborted = self.has_aborted = True
            began = bool(work.started_at)  # it may have been waiting behind a handler that blocks the loop
            verdict = work.judge(error) if error and began else RELEASED
            keep = work.exclusive and began
            self.abandoned[work] = Abandoned(monotonic(), verdict if keep else None)
        work.duration_s = monotonic() - work.started_at if began else 0
        work.signal.set()
        if (task := work.task) is not None and not isinstance(task, asyncio.Task):
            task.cancel()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._cancel, work)
        if not keep:
            work.outcome = verdict
            self._conclude(work)

    def _cancel(self, work: Work) -> None:
        if isinstance(work.task, asyncio.Task):
            self._loop.call_soon(work.task.cancel)  # after its first step, so that `_await` always ends it

    def _end_late(self, work: Work) -> None:
        with self._lock:
            verdict = self.abandoned.pop(work).verdict
        if verdict:
            work.outcome = verdict
            self._conclude(work)

    def time_out(self) -> float:
        """Abort what is past its deadline. Returns the next deadline."""
        now, earliest = monotonic(), float("inf")
        for work in self.running.copy():
            if work.deadline <= now:
                self.abort(
                    work,
                    AttemptTimeoutError(f"{type(work).__name__} timed out after {work.timeout_ms:.0f}ms"),
                )
            elif work.deadline < earliest:
                earliest = work.deadline
            if not work.started_at and isinstance(task := work.task, asyncio.Task) and task.cancelled():
                work.task = None  # someone cancelled every task, and this one had not begun
                self._loop.call_soon_threadsafe(self._spawn, [work])
        for work, deadline in self.exhausting.copy().items():
            if deadline <= now:
                self._end_hook(work, "on_exhausted timed out")
        return earliest

    def let_go(self, delay_ms: float) -> None:
        """The process is about to end: give up what is still kept, due again once it has gone."""
        for work in self.abandoned.copy():
            with self._lock:
                if not (entry := self.abandoned.get(work)) or not entry.verdict:
                    continue
                self.abandoned[work] = entry._replace(verdict=None)
            work.outcome = entry.verdict._replace(delay_ms=max(delay_ms, entry.verdict.delay_ms))
            self._finish(work)
        for work in self.exhausting.copy():
            self._end_hook(work, "on_exhausted was cut short by a shutdown")

    def _conclude(self, work: Work) -> None:
        if work.outcome.kind == "failed" and work.handler.on_exhausted:
            self.exhausting[work] = monotonic() + max(work.timeout_ms / 1000, 30)
            if (
                getattr(work, "was_lost", 0)
                and work.attempt > work.handler.backoff.max_attempts + _HOOK_TRIES
            ):
                self._end_hook(work, "on_exhausted was skipped, since workers kept dying in it")
            else:
                self._hook_threads.submit([work])
        else:
            self._finish(work)

    def _exhaust(self, work: Any) -> None:
        try:
            if work.payload is None:
                work.payload = payloads.readable(work.raw)
                with suppress(Exception):
                    work.payload = work.handler.decode(work.raw)
            while work in self.exhausting:
                result = work.handler.on_exhausted(work, work.outcome.exception)
                if inspect.iscoroutine(result):
                    asyncio.run_coroutine_threadsafe(_contained(result), self._loop).result()
                if not (isinstance(result, Outcome) and result.kind == "busy"):
                    break
                time.sleep(0.1)  # someone else has the row
        except BaseException as error:
            if self._forked:
                end_forked_child(error)
            self._end_hook(work, f"on_exhausted raised {describe(error)}")
        else:
            self._end_hook(work, None)

    def _end_hook(self, work: Work, trouble: str | None) -> None:
        if self.exhausting.pop(work, None) is not None:
            if trouble:
                work.outcome = work.outcome._replace(error=storable(f"{work.outcome.error} ({trouble})"))
            self._finish(work)

    def close(self) -> None:
        self._threads.close()
        self._hook_threads.close()


class _UnusablePayloadError(NonRetryableError, PlainError):
    """No attempt could make sense of it."""


def _judge(work: Work, error: BaseException) -> Outcome:
    try:
        return work.judge(error)
    except BaseException:  # any attribute of an exception can raise
        return work.judge(PlainError("The handler raised an error that cannot be described"))


async def _contained(awaitable: Awaitable[Any]) -> None:
    try:
        await awaitable
    except (SystemExit, KeyboardInterrupt) as error:
        raise PlainError(describe(error)) from None
