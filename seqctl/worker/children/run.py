"""One attempt, or one call of its on_exhausted hook, on its way through a child."""

import threading
from collections.abc import Callable
from time import monotonic
from traceback import StackSummary
from typing import NamedTuple

from seqctl.policy.outcomes import RELEASED, Outcome, PlainError
from seqctl.policy.text import MAX_TRACEBACK_CHARS, storable
from seqctl.work.attempt import Attempt
from seqctl.worker.children import wire
from seqctl.worker.children.child import Child
from seqctl.worker.children.origin import NoChildError, missing_handler
from seqctl.worker.children.pool import Pool
from seqctl.worker.executors.base import OnEnd
from seqctl.worker.log import Log


class Rules(NamedTuple):
    """What differs between an isolated type and a poison candidate, and what both need of their worker."""

    after_death: Callable[[Attempt, str], Outcome]  # takes how the child ended
    without_child: Callable[[Attempt, NoChildError], Outcome]
    kills_at_timeout: bool  # otherwise code may run on, as it would in a thread, until it counts as hung
    wake_main_by: Callable[[float], None]
    log: Log


class Run:
    """Calls `on_end` once. An outcome that the child has judged is passed as the result."""

    def __init__(self, attempt: Attempt, on_end: OnEnd, pool: Pool, rules: Rules) -> None:
        self.child: Child | None = None  # while it runs
        self._attempt = attempt
        self._on_end = on_end
        self._pool = pool
        self._rules = rules
        self._lock = threading.Lock()
        self._cancelled = False

    def cancel(self, *, kill: bool = True) -> None:
        with self._lock:
            self._cancelled, child = True, self.child
        if child:
            child.interrupt(kill=kill)
        elif self._pool.withdraw(self):
            self._end_unstarted(RELEASED)

    def refuse(self, error: NoChildError) -> None:
        self._end_unstarted(self._rules.without_child(self._attempt, error))

    def run(self, child: Child, on_slow: Callable[[], None]) -> bool:
        if error := missing_handler([self._attempt.handler], child.handlers):
            self.refuse(error)
            return True
        with self._lock:
            self.child = child if not self._cancelled and self._begin() else None
        if self.child is None:
            self._end_unstarted(RELEASED)
            return True
        started = self._send(child)
        ending = child.wait(self._attempt, on_slow) if started else None
        with self._lock:
            self.child, cancelled = None, self._cancelled
        if ending and not cancelled:
            is_usable = self._within_memory_limit(ending.memory_mb)
            self._finish(ending)
            if not is_usable:
                child.close()
            return is_usable
        # The end is reported only once the child is dead, so that no retry can overlap it.
        stack, how = child.last_stack(), child.close(at_once=cancelled)
        if ending:
            self._finish(ending)
        elif cancelled:
            self._on_end(self._attempt, None, PlainError("Its child process was killed"))
        elif not started:  # the child had died while idle, which is not this attempt's fault
            self._attempt.started_at, self._attempt.deadline = 0, float("inf")
            self._pool.submit([self], first=True)
        else:
            self._died(how, stack)
        return False

    def _begin(self) -> bool:
        """Start the clock. False if the attempt is no longer wanted."""
        attempt = self._attempt
        attempt.started_at = now = monotonic()  # before `aborted` is read, as in Attempt.call
        if attempt.aborted or attempt.handler.is_stopping():
            return False
        attempt.deadline = now + attempt.timeout_ms / 1000
        self._rules.wake_main_by(attempt.deadline)
        return True

    def _send(self, child: Child) -> bool:
        return child.start(self._attempt, None)

    def _within_memory_limit(self, memory_mb: float) -> bool:
        if not memory_mb or memory_mb <= (limit := self._attempt.handler.options["max_memory_mb"]):
            return True
        text = (
            f"left its child with {memory_mb:,.0f} MB, past max_memory_mb={limit}, so the child is replaced"
        )
        self._rules.log.about(self._attempt, "memory", text)
        return False

    def _finish(self, ending: wire.Ending) -> None:
        attempt = self._attempt
        for name, value in ending.fields.items():
            setattr(attempt, name, value)
        attempt.payload = wire.unpack_value(ending.payload)
        outcome = ending.outcome and wire.unpack_outcome(*ending.outcome)
        if outcome and outcome.exception and self._cancelled:
            self._on_end(attempt, None, outcome.exception)
        else:
            self._on_end(attempt, outcome or wire.unpack_value(ending.result, wire.UNSENT), None)

    def _died(self, how: str, stack: StackSummary | None) -> None:
        outcome = self._rules.after_death(self._attempt, how)
        if stack:
            text = f"Traceback (most recent call last):\n{''.join(stack.format())}{outcome.error}\n"
            outcome = outcome._replace(traceback=storable(text, MAX_TRACEBACK_CHARS))
        self._on_end(self._attempt, outcome, None)

    def _end_unstarted(self, outcome: Outcome) -> None:
        self._attempt.started_at = self._attempt.started_at or monotonic()
        self._on_end(self._attempt, outcome, None)


class HookRun(Run):
    """It ends with no result if the hook returned, with an outcome if it raised, and with an error if it could not."""

    def __init__(
        self,
        attempt: Attempt,
        on_end: OnEnd,
        pool: Pool,
        rules: Rules,
        cause: BaseException,
        on_begin: Callable[[], None],
    ) -> None:
        super().__init__(attempt, on_end, pool, rules)
        self._on_begin = on_begin
        self._cause = cause

    def refuse(self, error: NoChildError) -> None:
        self._on_end(self._attempt, None, error)

    def _begin(self) -> bool:
        self._attempt.deadline = monotonic() + self._attempt.timeout_ms / 1000
        self._on_begin()
        return True

    def _send(self, child: Child) -> bool:
        return child.start(self._attempt, self._cause)

    def _died(self, how: str, stack: StackSummary | None) -> None:
        self._on_end(self._attempt, None, PlainError(f"its child process {how}"))
