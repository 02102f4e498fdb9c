"""Noticing that code blocks the event loop, so that the coroutines that wait behind it do not pay for that."""

import asyncio
import inspect
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from seqctl.work.attempt import Attempt
from seqctl.work.source import POLL_S
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.frames import other_threads
from seqctl.worker.registry import BlockedLoop

_ANSWER_S = 0.05  # a loop that stays in one task for this long is blocked
_NAME_AFTER_S = 0.5
_EXCUSE_FOR_S = 1  # after a stall, in which the network timeouts that it caused are raised
# A blocker that no attempt is known for may be a task that one of them started, so their time cannot stop for ever.
_MOST_UNEXPLAINED_S = 60
_REPORT_FOR_S = 600


@dataclass(slots=True)
class Stall:
    task: object
    attempt: Attempt | None  # whose task that is
    began_at: float
    seen_at: float
    place: str = ""  # set once it has lasted long enough to be named
    is_logged: bool = False


class Stalls:
    """Samples the loop from the worker's main thread, so it costs a handler nothing."""

    def __init__(self, loop: HandlerLoop) -> None:
        self.named: Stall | None = None  # the latest that lasted
        self._loop = loop
        self._current: Stall | None = None
        self._looked_at = 0.0

    def look(self, *groups: Collection[Attempt]) -> None:
        """If the loop is blocked, move the deadlines of the other coroutines by the time since the last look."""
        on_loop = [attempt for group in groups for attempt in group if _is_on_loop(attempt)]
        loop, since = self._loop.loop, max(self._looked_at, monotonic() - 2 * POLL_S)
        task = asyncio.current_task(loop) if on_loop else None
        is_blocked = bool(on_loop) and not _answers(loop) and asyncio.current_task(loop) is task
        now = self._looked_at = monotonic()
        if not is_blocked:
            self._current = None
            return
        if not (stall := self._current) or stall.task is not task:
            blocker = next((attempt for attempt in on_loop if task and attempt.task is task), None)
            stall = self._current = Stall(task, blocker, now - _ANSWER_S, now)
        stall.seen_at = now
        if task and not stall.place and now - stall.began_at >= _NAME_AFTER_S:
            stall.place, self.named = _place(task), stall
        if stall.attempt or now - stall.began_at < _MOST_UNEXPLAINED_S:
            for attempt in on_loop:
                if attempt is not stall.attempt and not attempt.aborted:
                    attempt.deadline += now - since

    def excuses(self, attempt: Attempt, error: BaseException) -> bool:
        """Whether this error is a timeout inside a coroutine, raised because another handler blocked the loop."""
        stall = self.named
        if not stall or stall.attempt in (None, attempt) or monotonic() > stall.seen_at + _EXCUSE_FOR_S:
            return False
        # Libraries' timeouts share no base class.
        is_timeout = any("Timeout" in kind.__name__ for kind in type(error).__mro__)
        return is_timeout and attempt.started_at < stall.began_at + POLL_S and _is_on_loop(attempt)

    def report(self) -> BlockedLoop | None:
        if not (stall := self.named) or (ago_s := monotonic() - stall.seen_at) > _REPORT_FOR_S:
            return None
        name = stall.attempt.handler.name if stall.attempt else None
        return BlockedLoop(name, stall.place, int((stall.seen_at - stall.began_at) * 1000), int(ago_s * 1000))


def _is_on_loop(attempt: Attempt) -> bool:
    return attempt.task is not None or (attempt.executor or attempt.handler.executor) == "coroutine"


def _answers(loop: asyncio.AbstractEventLoop) -> bool:
    answered = threading.Event()
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(answered.set)
    return answered.wait(_ANSWER_S)


def _place(task: "asyncio.Task[object]") -> str:
    """The line in the innermost coroutine of a running task: the one that makes the blocking call."""
    with other_threads() as threads:
        outermost = getattr(task.get_coro(), "cr_frame", None)
        for frames in threads:
            if outermost in frames:
                frame = next(f for f in reversed(frames) if f.f_code.co_flags & inspect.CO_COROUTINE)
                return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} in {frame.f_code.co_name}"
    return "an unknown line"
