"""Attempts from their start to their outcome: handing them to executors, timing them out, and judging them."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from seqctl.policy.outcomes import COMPLETED, RELEASED, Outcome
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.work.judging import after_error, after_result, proves_done, timed_out_for_good
from seqctl.worker.completions import Completions
from seqctl.worker.executors.base import Executor, OnEnd
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.exhausted import ExhaustedHooks
from seqctl.worker.process import ForkGuard
from seqctl.worker.stalls import Stalls


@dataclass(slots=True)
class Abandoned:
    """Code that was told to stop and is still running. While `withheld` is set, the worker keeps its lease."""

    since: float
    timed_out: bool  # otherwise a shutdown or a lost lease stopped it
    withheld: Outcome | None  # settled when the code ends, unless that has finished the work
    is_logged: bool = False
    is_hung: bool = False


class Runner:
    """Gives each attempt its outcome and puts it in its poller's completions, exactly once.

    Several threads can end an attempt: its executor's, the timeout, a lost lease, a shutdown. The one that takes it
    out of `running` decides its outcome. Code that runs on after that is `abandoned`: see overruns.py.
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
        self.stalls = Stalls(loop)
        self._completions = completions
        self._executors = make_executors(self._on_end)
        self.hooks = ExhaustedHooks(self._complete, loop, fork_guard, self._executors)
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

    def hand_back(self, attempts: Sequence[Attempt], delay_ms: float = 0) -> None:
        """Release attempts that were claimed, and will not be started."""
        for attempt in attempts:
            self._conclude(attempt, RELEASED._replace(delay_ms=delay_ms))

    def has(self, attempt: Attempt) -> bool:
        """Whether any code of this attempt is still running."""
        return attempt in self.running or attempt in self.abandoned or attempt in self.hooks.running

    def worth_waiting_for(self) -> int:
        """How many attempts have code that is running and not hung."""
        overrunning = sum(bool(e.withheld) and not e.is_hung for e in self.abandoned.copy().values())
        return len(self.running) + overrunning + len(self.hooks.running)

    def executor(self, attempt: Attempt) -> Executor:
        return self._executors[attempt.executor or attempt.handler.executor]

    def _on_end(self, attempt: Attempt, result: Any, error: BaseException | None) -> None:
        if self._fork_guard.in_child:
            self._fork_guard.exit_child(error)
        # Judged while it still counts as running, because errors and results are the user's code too, and can hang.
        outcome = None
        if error is not None:
            is_free = attempt.aborted or self.stalls.excuses(attempt, error)
            outcome = RELEASED if is_free else after_error(attempt, error)
        elif result is not None:
            outcome = after_result(attempt, result)
        try:
            self.running.remove(attempt)
        except KeyError:
            self._on_late_end(attempt, result, outcome)
            return
        attempt.duration_s = monotonic() - attempt.started_at
        if outcome is None:
            attempt.result = result
            self._completions[attempt.handler].put(attempt)
        else:
            self._conclude(attempt, outcome)

    def _on_late_end(self, attempt: Attempt, result: Any, outcome: Outcome | None) -> None:
        with self._lock:
            duration_s = monotonic() - attempt.started_at
            if withheld := self.abandoned[attempt].withheld:
                attempt.duration_s = duration_s
                is_done = proves_done(attempt, outcome or attempt.outcome)
                attempt.result = result if is_done and outcome is None else None
                self._conclude(attempt, (outcome or attempt.outcome) if is_done else withheld)
            elif timed_out_for_good(attempt) and proves_done(attempt, outcome or COMPLETED):
                # It was let go as hung, and nothing else will run it. A copy, as the poller may have the original.
                finished = msgspec.structs.replace(attempt, outcome=COMPLETED, duration_s=duration_s)
                self._completions[attempt.handler].put_overran(finished)
            del self.abandoned[attempt]

    def interrupt(self, attempt: Attempt, error: BaseException | None = None, *, keep: bool = True) -> None:
        """Tell an attempt to stop, and free its slot. It fails with `error`, or else is handed back.

        With `keep`, the worker keeps its lease until its code has ended, so that the next attempt cannot overlap it.
        """
        with self._lock:
            try:
                self.running.remove(attempt)
            except KeyError:
                return
            attempt.aborted = self.has_aborted = True
            began = bool(attempt.started_at)  # it may have been waiting behind a handler that blocks the loop
            attempt.overran = keep and began
            attempt.duration_s = monotonic() - attempt.started_at if began else 0
            attempt.signal.set()
            withheld = self._overrun(attempt, error) if attempt.overran else None
            self.abandoned[attempt] = Abandoned(monotonic(), bool(error) and began, withheld)
        if on_abort := attempt.on_abort:
            on_abort()
        self.executor(attempt).cancel(attempt)
        if not withheld:
            self._conclude(attempt, RELEASED)

    def _overrun(self, attempt: Attempt, error: BaseException | None) -> Outcome:
        """Pass the first of an overrun's two steps to the poller. Returns the outcome for the second."""
        outcome = attempt.judge(error) if error else RELEASED
        if error and (outcome.kind != "failed" or attempt.handler.kind.gives_up_at_deadline):
            attempt.recorded_timeout = outcome
        self._completions[attempt.handler].put_overrunning(msgspec.structs.replace(attempt, outcome=outcome))
        return attempt.after_recorded_timeout(outcome) if attempt.recorded_timeout else outcome

    def abort(self, attempt: Attempt) -> None:
        """Tell an attempt to stop, because its work is no longer ours."""
        self.interrupt(attempt, keep=False)
        self.let_go(attempt, lambda withheld: RELEASED)  # whoever has it now decides whether to give up

    def let_go(self, attempt: Attempt, change: Callable[[Outcome], Outcome] = lambda same: same) -> None:
        """Settle an overrun although its code is still running."""
        with self._lock:
            if (entry := self.abandoned.get(attempt)) and entry.withheld:
                self._conclude(attempt, change(entry.withheld))
                entry.withheld = None

    def let_all_go(self, exit_delay_ms: float) -> None:
        """The process is about to end. Settle every overrun, delayed until its code has gone with the process."""
        for attempt, entry in self.abandoned.copy().items():
            delay_ms = exit_delay_ms if entry.timed_out or attempt.exclusive else 0
            self.let_go(attempt, partial(_at_exit, attempt, delay_ms))
        self.hooks.cut_short()

    def time_out(self) -> float:
        """Interrupt what is past its deadline. Returns the next deadline."""
        running = self.running.copy()
        self.stalls.look(running, self.abandoned.copy())
        now, earliest = monotonic(), math.inf
        for attempt in running:
            if attempt.deadline <= now:
                self.interrupt(attempt, attempt.timeout_error())
            elif attempt.deadline < earliest:
                earliest = attempt.deadline
        self.hooks.time_out(now)
        return earliest

    def _conclude(self, attempt: Attempt, outcome: Outcome) -> None:
        if outcome.kind == "failed" and attempt.handler.on_exhausted:
            self.hooks.start(attempt, outcome)
        else:
            self._complete(attempt, outcome)

    def _complete(self, attempt: Attempt, outcome: Outcome) -> None:
        attempt.outcome, completions = outcome, self._completions[attempt.handler]
        (completions.put_overran if attempt.overran else completions.put)(attempt)

    def close(self) -> None:
        for executor in self._executors.values():
            executor.close()
        self.hooks.close()


def _at_exit(attempt: Attempt, delay_ms: float, outcome: Outcome) -> Outcome:
    if outcome.kind == "failed" and attempt.handler.on_exhausted:
        # Its hook has no time left here. The next worker finds it past its limit, and runs the hook.
        outcome = outcome._replace(kind="retry")
    return outcome._replace(delay_ms=max(delay_ms, (attempt.recorded_timeout or outcome).delay_ms))
