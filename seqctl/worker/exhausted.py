"""Running a consumer's on_exhausted hook, before its message becomes a dead letter."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from seqctl.policy import payloads
from seqctl.policy.outcomes import Outcome, PlainError, describe
from seqctl.policy.text import storable
from seqctl.work.attempt import Attempt
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.executors.thread_pool import ThreadPool
from seqctl.worker.process import ForkGuard

_SHORTEST_TIMEOUT_S = 30
_BUSY_RETRY_S = 0.1


class _Hook(NamedTuple):
    outcome: Outcome
    deadline: float


class ExhaustedHooks:
    """Whatever a hook does, its attempt is completed once, with any problem added to the error."""

    def __init__(
        self,
        complete: Callable[[Attempt, Outcome], None],
        loop: HandlerLoop,
        fork_guard: ForkGuard,
        executors: object = None,
    ) -> None:
        self.running: dict[Attempt, _Hook] = {}
        self._complete = complete
        self._loop = loop
        self._fork_guard = fork_guard
        self._pool = ThreadPool(self._run)

    def start(self, attempt: Attempt, outcome: Outcome) -> None:
        self.running[attempt] = _Hook(
            outcome, monotonic() + max(attempt.timeout_ms / 1000, _SHORTEST_TIMEOUT_S)
        )
        if attempt.hook_kills_workers:
            self._end(attempt, "on_exhausted was skipped, since workers kept dying in it")
        else:
            self._pool.submit([attempt])

    def time_out(self, now: float) -> None:
        for attempt, hook in self.running.copy().items():
            if hook.deadline <= now:
                self._end(attempt, "on_exhausted timed out")

    def cut_short(self) -> None:
        for attempt in self.running.copy():
            self._end(attempt, "on_exhausted was cut short by a shutdown")

    def close(self) -> None:
        self._pool.close()

    def _run(self, attempt: Attempt) -> None:
        try:
            self._call(attempt)
        except BaseException as error:
            if self._fork_guard.in_child:
                self._fork_guard.exit_child(error)
            self._end(attempt, f"on_exhausted raised {describe(error)}")
        else:
            self._end(attempt, None)

    def _call(self, attempt: Attempt) -> None:
        if attempt.payload is None:  # its handler never ran
            attempt.payload = payloads.readable(attempt.row.raw)
            with suppress(Exception):
                attempt.payload = attempt.handler.decode(attempt.row.raw)
        while (hook := self.running.get(attempt)) and (function := attempt.handler.on_exhausted):
            result = function(attempt.context(), hook.outcome.exception or PlainError(hook.outcome.error))
            if inspect.iscoroutine(result):
                self._loop.wait_for(result)
            if not (isinstance(result, Outcome) and result.kind == "busy"):
                return
            time.sleep(_BUSY_RETRY_S)  # someone else has the message's row locked

    def _end(self, attempt: Attempt, problem: str | None) -> None:
        if hook := self.running.pop(attempt, None):
            outcome = hook.outcome
            self._complete(
                attempt,
                outcome._replace(error=storable(f"{outcome.error} ({problem})")) if problem else outcome,
            )
