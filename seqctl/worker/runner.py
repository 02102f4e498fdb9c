"""Attempts from their start to their outcome: handing them to executors, timing them out, and judging them."""

import asyncio
import inspect
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

from seqctl.errors import NonRetryableError
from seqctl.policy.outcomes import RELEASED, Outcome, PlainError
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.worker.completions import Completions
from seqctl.worker.executors.base import Executor, OnEnd
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.exhausted import ExhaustedHooks
from seqctl.worker.process import ForkGuard


class Abandoned(NamedTuple):
    """An attempt that was told to stop, and whose code is still running."""

    since: float
    # Written only once that code has ended, so that the next attempt cannot overlap it.
    withheld: Outcome | None


class Runner:
    """Gives each attempt its outcome and puts it in its poller's completions, exactly once.

    Several threads can end an attempt: its executor's, the timeout, a lost lease, a shutdown. The one that takes it
    out of `running` decides its outcome.
    """

    def __init__(
        self,
        completions: Mapping[Handler, Completions],
        make_executors: Callable[[OnEnd], Mapping[str, Executor]],
        loop: HandlerLoop,
        fork_guard: ForkGuard,
    ) -> None:
        self.running: set[Attempt] = set()
        self.abandoned: dict[Attempt, Abandoned] = {}
        self.has_aborted = False
        self.hooks = ExhaustedHooks(self._complete, loop, fork_guard)
        self._completions = completions
        self._executors = make_executors(self._on_end)
        self._fork_guard = fork_guard
        self._lock = threading.Lock()

    def start(self, attempts: Sequence[Attempt]) -> float:
        """Returns the earliest of their deadlines."""
        now, earliest = monotonic(), math.inf
        batches: defaultdict[str, list[Attempt]] = defaultdict(list)
        for attempt in attempts:
            if attempt.outcome.kind == "failed":  # its source gave up on it without running it
                self._conclude(attempt, attempt.outcome)
                continue
            attempt.deadline = deadline = now + attempt.timeout_ms / 1000
            if deadline < earliest:
                earliest = deadline
            batches[attempt.executor or attempt.handler.executor].append(attempt)
        for name, batch in batches.items():
            self.running.update(batch)
            self._executors[name].submit(batch)
        return earliest

    def hand_back(self, attempts: Sequence[Attempt]) -> None:
        """Release attempts that were claimed, and will not be started."""
        for attempt in attempts:
            self._conclude(attempt, RELEASED)

    def has(self, attempt: Attempt) -> bool:
        """Whether any code of this attempt is still running."""
        return attempt in self.running or attempt in self.abandoned or attempt in self.hooks.running

    def can_cancel(self, attempt: Attempt) -> bool:
        return self._executor(attempt).can_cancel

    def _executor(self, attempt: Attempt) -> Executor:
        return self._executors[attempt.executor or attempt.handler.executor]

    def _on_end(self, attempt: Attempt, result: Any, error: BaseException | None) -> None:
        if self._fork_guard.in_child:
            self._fork_guard.exit_child(error)
        # Judged while it still counts as running, because errors and results are the user's code too, and can hang.
        outcome = None
        if error is not None:
            outcome = None if attempt.aborted else _after_error(attempt, error)
        elif result is not None:
            outcome = _after_result(attempt, result)
        try:
            self.running.remove(attempt)
        except KeyError:
            self._on_abandoned_end(attempt)
            return
        attempt.duration_s = monotonic() - attempt.started_at
        if outcome is None:
            attempt.result = result
            self._completions[attempt.handler].put(attempt)
        else:
            self._conclude(attempt, outcome)

    def abort(self, attempt: Attempt, error: BaseException | None = None) -> None:
        """Tell an attempt to stop, and ignore its result. It fails with `error`, or else is handed back."""
        with self._lock:
            try:
                self.running.remove(attempt)
            except KeyError:
                return
            attempt.aborted = self.has_aborted = True
            began = bool(attempt.started_at)  # it may have been waiting behind a handler that blocks the loop
            outcome = attempt.judge(error) if error and began else RELEASED
            withhold = began and attempt.exclusive
            attempt.duration_s = monotonic() - attempt.started_at if began else 0
            self.abandoned[attempt] = Abandoned(monotonic(), outcome if withhold else None)
        attempt.signal.set()
        if on_abort := attempt.on_abort:
            on_abort()
        self._executor(attempt).cancel(attempt)
        if not withhold:
            self._conclude(attempt, outcome)

    def _on_abandoned_end(self, attempt: Attempt) -> None:
        with self._lock:
            withheld = self.abandoned.pop(attempt).withheld
        if withheld:
            self._conclude(attempt, withheld)

    def time_out(self) -> float:
        """Abort what is past its deadline. Returns the next deadline."""
        now, earliest = monotonic(), math.inf
        for attempt in self.running.copy():
            if attempt.deadline <= now:
                self.abort(attempt, attempt.timeout_error())
            elif attempt.deadline < earliest:
                earliest = attempt.deadline
        self.hooks.time_out(now)
        return earliest

    def release_withheld(self, delay_ms: float) -> None:
        """The process is about to end. Settle the withheld outcomes, delayed until their code has gone with it."""
        for attempt in self.abandoned.copy():
            with self._lock:
                if not (entry := self.abandoned.get(attempt)) or not entry.withheld:
                    continue
                self.abandoned[attempt] = entry._replace(withheld=None)
            self._complete(attempt, entry.withheld._replace(delay_ms=max(delay_ms, entry.withheld.delay_ms)))
        self.hooks.cut_short()

    def _conclude(self, attempt: Attempt, outcome: Outcome) -> None:
        if outcome.kind == "failed" and attempt.handler.on_exhausted:
            self.hooks.start(attempt, outcome)
        else:
            self._complete(attempt, outcome)

    def _complete(self, attempt: Attempt, outcome: Outcome) -> None:
        attempt.outcome = outcome
        self._completions[attempt.handler].put(attempt)

    def close(self) -> None:
        for executor in self._executors.values():
            executor.close()
        self.hooks.close()


def _after_error(attempt: Attempt, error: BaseException) -> Outcome:
    try:
        if isinstance(error, asyncio.CancelledError) and attempt.stopping:  # its program is ending
            return RELEASED
        return attempt.judge(error)
    except BaseException:  # any attribute of an exception can raise
        return attempt.judge(PlainError("The handler raised an error that cannot be described"))


def _after_result(attempt: Attempt, result: Any) -> Outcome | None:
    """The outcome that a handler's result stands for, or None for an ordinary result."""
    try:
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            return attempt.judge(
                NonRetryableError("The handler returned a generator, so its code did not run.")
            )
        return result if isinstance(result, Outcome) else None
    except Exception:  # a lazy proxy can raise when asked for its class; the handler did return
        return None
