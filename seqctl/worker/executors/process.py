"""Running handlers in child processes, which can be killed, and can die, without harm to other work."""

import math
from collections.abc import Callable, Sequence
from time import monotonic
from traceback import StackSummary
from typing import Any

from seqctl.work.attempt import Attempt
from seqctl.worker.children.pool import Pool
from seqctl.worker.children.run import HookRun, Rules, Run
from seqctl.worker.executors.base import OnEnd


class ProcessExecutor:
    """An attempt's timeout starts when a child takes it. A child that was told to stop is never used again."""

    can_cancel = True

    def __init__(self, on_end: OnEnd, pool: Pool, rules: Rules) -> None:
        self._on_end = on_end
        self._pool = pool
        self._rules = rules
        self._runs: dict[Attempt, Run] = {}

    def submit(self, attempts: Sequence[Attempt]) -> None:
        runs = {attempt: Run(attempt, self._end, self._pool, self._rules) for attempt in attempts}
        for attempt in attempts:
            attempt.deadline = math.inf
        self._runs |= runs
        self._pool.submit(runs.values())

    def submit_hook(
        self, attempt: Attempt, cause: BaseException, on_begin: Callable[[], None], on_end: OnEnd
    ) -> Run:
        """Run the attempt's on_exhausted hook, ahead of the attempts that wait."""
        run = HookRun(attempt, on_end, self._pool, self._rules, cause, on_begin)
        self._pool.submit([run], first=True)
        return run

    def cancel(self, attempt: Attempt) -> None:
        if run := self._runs.get(attempt):
            has_timed_out = attempt.overran and attempt.deadline <= monotonic()
            run.cancel(kill=self._rules.kills_at_timeout or not has_timed_out)

    def kill(self, attempt: Attempt) -> None:
        if run := self._runs.get(attempt):
            run.cancel()

    def stack(self, attempt: Attempt) -> StackSummary | None:
        """Where its handler is now, outermost frame first. None unless it is running in a child."""
        run = self._runs.get(attempt)
        return child.stack() if run and (child := run.child) else None

    def close(self) -> None:
        self._pool.close()

    def _end(self, attempt: Attempt, result: Any, error: BaseException | None) -> None:
        del self._runs[attempt]
        self._on_end(attempt, result, error)
