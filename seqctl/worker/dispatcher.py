"""Between a claim and its start: work is started, sent to a child as a poison candidate, or handed back."""

import threading
from collections.abc import Callable, Mapping, Sequence
from time import monotonic

from seqctl.policy.crashes import CRASH_LIMIT, past_crash_limit
from seqctl.work.attempt import Attempt
from seqctl.worker.executors import CANDIDATE, runs_in_worker
from seqctl.worker.held import HeldWork
from seqctl.worker.log import Log
from seqctl.worker.runner import Runner
from seqctl.worker.state import WorkerState

# For candidates that take turns. Those that wait are at the head of their queue, so that queue is not claimed from for
# the first moment of a turn. If the turn lasts, they are claimed and put off, and the work behind them goes on.
_QUICK_TURN_S = 0.1
_PUT_OFF_MS = 1000


class Dispatcher:
    """One for each poller, and called only on its thread.

    Where no child can be made, candidates take turns in the worker, beside normal work. The worker's dispatchers
    share `turn`. A candidate that waits is never held, or the crash of another would count against it.
    """

    def __init__(
        self,
        held: HeldWork,
        runner: Runner,
        can_use_child: Callable[[], bool],
        turn: threading.Lock,
        state: WorkerState,
        log: Log,
    ) -> None:
        self._held = held
        self._runner = runner
        self._can_use_child = can_use_child
        self._turn = turn
        self._state = state
        self._log = log
        self._candidate: Attempt | None = None  # the one whose turn it is, until it is settled
        self._started_at: float | None = None
        self._handed_back: Sequence[Attempt] = ()  # it starts once the store has taken these

    def allow(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        """How much of `wanted` may be claimed now."""
        if self._state.stopping:
            return {}
        if (candidate := self._candidate) and not (
            self._started_at and monotonic() - self._started_at > _QUICK_TURN_S
        ):
            return {queue: count for queue, count in wanted.items() if queue != candidate.row.queue}
        return wanted

    def dispatch(self, claimed: Sequence[Attempt], poison_candidates: Sequence[Attempt]) -> None:
        """Start the result of a claim."""
        if poison_candidates and (candidates := [a for a in poison_candidates if runs_in_worker(a.handler)]):
            if self._can_use_child():
                for attempt in candidates:
                    attempt.executor = CANDIDATE
                    self._log.about(
                        attempt, "candidate", "was lost with a worker, so it runs in a child process"
                    )
            else:
                kept_back = self._take_turns(candidates)
                claimed = [attempt for attempt in claimed if attempt not in kept_back]
        self._start(claimed)

    def _take_turns(self, candidates: Sequence[Attempt]) -> set[Attempt]:
        """Returns those that must not start now."""
        for attempt in candidates:
            if attempt.outcome.kind != "failed" and getattr(attempt.row, "interruptions", 0) >= CRASH_LIMIT:
                attempt.outcome = past_crash_limit(attempt.handler.kind.noun)
        waiting = [a for a in candidates if a.outcome.kind != "failed" or a.handler.on_exhausted]
        if waiting and self._turn.acquire(blocking=False):
            self._candidate, *self._handed_back = waiting
            self._runner.hand_back(self._handed_back)
        else:
            self._runner.hand_back(waiting, _PUT_OFF_MS)
        return set(waiting)

    def hand_back(self, claimed: Sequence[Attempt]) -> None:
        self._runner.hand_back(claimed)

    def abort(self, superseded: Sequence[Attempt]) -> None:
        for attempt in superseded:
            self._runner.abort(attempt)

    def _start(self, attempts: Sequence[Attempt]) -> None:
        with self._state.starting:
            if self._state.stopping:
                self._runner.hand_back(attempts)
            elif attempts:
                self._state.wake_main_by(self._runner.start(attempts))

    def after_poll(self) -> bool:
        """Start or end a candidate's turn. Returns whether claims have become possible again."""
        held = self._held.attempts
        if self._state.stopping and not held:
            self._state.wake_main()  # which waits for everything to be settled
        if (candidate := self._candidate) is None:
            return False
        if held.get(candidate.row.id) is not candidate and self._started_at:
            self._candidate = self._started_at = None
            self._turn.release()
            return True
        if not self._started_at and not any(held.get(a.row.id) is a for a in self._handed_back):
            self._started_at, self._handed_back = monotonic(), ()
            self._log.about(
                candidate, "candidate", "was lost with a worker, so no other such work runs beside it"
            )
            self._start([candidate])
        return False
