"""Between a claim and its start: work is started, handed back, or made to run alone."""

import threading
from collections.abc import Mapping, Sequence

from seqctl.work.attempt import Attempt
from seqctl.worker.held import HeldWork
from seqctl.worker.log import Log
from seqctl.worker.runner import Runner
from seqctl.worker.state import WakePipe, WorkerState


class RunAlone:
    """The right to run a poison candidate with nothing else in the worker. One dispatcher has it at a time."""

    def __init__(self, everything_held: Sequence[HeldWork]) -> None:
        # Held while the candidate waits for the worker to empty, and while it runs.
        self.lock = threading.Lock()
        self._everything_held = everything_held

    def nothing_else_is_held(self) -> bool:
        # `claiming` first: a claim that began before the lock was taken adds to `attempts` before it clears that.
        claiming = any(held.claiming for held in self._everything_held)
        return not claiming and sum(len(held.attempts) for held in self._everything_held) == 1


class Dispatcher:
    """One for each poller, and called only on its thread."""

    def __init__(
        self, held: HeldWork, pipe: WakePipe, runner: Runner, alone: RunAlone, state: WorkerState, log: Log
    ) -> None:
        self._held = held
        self._pipe = pipe
        self._runner = runner
        self._alone = alone
        self._state = state
        self._log = log
        self._candidate: Attempt | None = None  # until it is settled
        self._candidate_waits = False
        # The queue of the last candidate: the next claim may be one too.
        self._one_at_a_time: str | None = None

    def allow(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        """How much of `wanted` may be claimed now."""
        if self._state.stopping or self._alone.lock.locked():
            return {}
        if queue := self._one_at_a_time:
            return {queue: 1} if queue in wanted else {}
        return wanted

    def dispatch(self, claimed: Sequence[Attempt], poison_candidates: Sequence[Attempt]) -> None:
        """Start the result of a claim. If it has a poison candidate, keep only that, and hand the rest back."""
        self._one_at_a_time = None
        if not poison_candidates:
            self._start(claimed)
            return
        if self._alone.lock.acquire(blocking=False):
            self._candidate, self._candidate_waits = poison_candidates[0], True
            self._one_at_a_time = self._candidate.row.queue
        self._runner.hand_back([attempt for attempt in claimed if attempt is not self._candidate])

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

    def after_poll(self, *, settled_some: bool) -> bool:
        """Start a waiting candidate if the worker has emptied. Returns whether claims have become possible again."""
        if self._state.stopping and not self._held.attempts:
            self._state.wake_main()  # which waits for everything to be settled
        if not self._alone.lock.locked():
            return False
        candidate = self._candidate
        if candidate is None:
            if settled_some:  # another poller's candidate may have been waiting for that
                self._state.wake_pollers(but=self._pipe)
        elif candidate.row.id not in self._held.attempts:
            self._candidate = None
            self._alone.lock.release()
            self._state.wake_pollers(but=self._pipe)
            return True
        elif self._candidate_waits and (self._state.stopping or self._alone.nothing_else_is_held()):
            self._candidate_waits = False
            if not self._state.stopping:
                self._log.about(candidate, "alone", "was lost with a worker before, so it runs alone")
            self._start([candidate])
        return False
