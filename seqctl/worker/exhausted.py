"""Running a consumer's on_exhausted hook, before its message becomes a dead letter."""

import inspect
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from seqctl.policy import payloads
from seqctl.policy.outcomes import Outcome, PlainError, describe
from seqctl.policy.text import storable
from seqctl.work.attempt import Attempt
from seqctl.worker.children.origin import NoChildError
from seqctl.worker.executors.base import Executor
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.executors.process import ProcessExecutor
from seqctl.worker.executors.thread_pool import ThreadPool
from seqctl.worker.process import ForkGuard

_SHORTEST_TIMEOUT_S = 30
_BUSY_RETRY_S = 0.1


@dataclass
class _Hook:
    outcome: Outcome
    timeout_s: float
    deadline: float = math.inf
    cancel: Callable[[], object] = bool

    def start_clock(self) -> None:
        self.deadline = monotonic() + self.timeout_s

    @property
    def cause(self) -> BaseException:
        return self.outcome.exception or PlainError(self.outcome.error)


class ExhaustedHooks:
    """Whatever a hook does, its attempt is completed once, with any problem added to the error.

    The hook of a poison candidate runs in a child process, as its handler did.
    """

    def __init__(
        self,
        complete: Callable[[Attempt, Outcome], None],
        loop: HandlerLoop,
        fork_guard: ForkGuard,
        executors: Mapping[str, Executor],
    ) -> None:
        self.running: dict[Attempt, _Hook] = {}
        self._complete = complete
        self._loop = loop
        self._fork_guard = fork_guard
        self._executors = executors
        self._pool = ThreadPool(self._run)

    def start(self, attempt: Attempt, outcome: Outcome) -> None:
        hook = self.running[attempt] = _Hook(outcome, max(attempt.timeout_ms / 1000, _SHORTEST_TIMEOUT_S))
        if attempt.hook_kills_workers:
            self._end(attempt, "on_exhausted was skipped, since workers kept dying in it")
        elif isinstance(children := self._executors.get(attempt.executor or ""), ProcessExecutor):
            hook.cancel = children.submit_hook(
                attempt, hook.cause, hook.start_clock, self._end_in_child
            ).cancel
        else:
            self._start_here(attempt, hook)

    def _start_here(self, attempt: Attempt, hook: _Hook) -> None:
        hook.start_clock()
        self._pool.submit([attempt])

    def time_out(self, now: float) -> None:
        for attempt, hook in self.running.copy().items():
            if hook.deadline <= now:
                self._end(attempt, "on_exhausted timed out")
                hook.cancel()

    def cut_short(self) -> None:
        for attempt, hook in self.running.copy().items():
            self._end(attempt, "on_exhausted was cut short by a shutdown")
            hook.cancel()

    def close(self) -> None:
        self._pool.close()

    def _run(self, attempt: Attempt) -> None:
        try:
            if hook := self.running.get(attempt):
                call_hook(attempt, hook.cause, self._loop, lambda: attempt in self.running)
        except BaseException as error:
            if self._fork_guard.in_child:
                self._fork_guard.exit_child(error)
            self._end(attempt, f"on_exhausted raised {describe(error)}")
        else:
            self._end(attempt, None)

    def _end_in_child(self, attempt: Attempt, raised: Outcome | None, error: BaseException | None) -> None:
        if isinstance(error, NoChildError) and (hook := self.running.get(attempt)):
            self._start_here(attempt, hook)
        elif error:
            self._end(attempt, f"on_exhausted did not finish: {describe(error)}")
        else:
            self._end(attempt, f"on_exhausted raised {raised.error}" if raised else None)

    def _end(self, attempt: Attempt, problem: str | None) -> None:
        if hook := self.running.pop(attempt, None):
            outcome = hook.outcome
            self._complete(
                attempt,
                outcome._replace(error=storable(f"{outcome.error} ({problem})")) if problem else outcome,
            )


def call_hook(
    attempt: Attempt, cause: BaseException, loop: HandlerLoop, is_wanted: Callable[[], bool]
) -> None:
    if attempt.payload is None:  # its handler never ran
        attempt.payload = payloads.readable(attempt.row.raw)
        with suppress(Exception):
            attempt.payload = attempt.handler.decode(attempt.row.raw)
    while is_wanted() and (function := attempt.handler.on_exhausted):
        result = function(attempt.context(), cause)
        if inspect.iscoroutine(result):
            loop.wait_for(result)
        if not (isinstance(result, Outcome) and result.kind == "busy"):
            return
        time.sleep(_BUSY_RETRY_S)  # someone else has the message's row locked
