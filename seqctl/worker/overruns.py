"""Settling an attempt whose code outlasts it. That takes two steps, with the lease and the token kept in between.

At the deadline the slot is freed and the timeout is recorded. When the code ends, the work is let go: for its retry,
or as done.
"""

from collections.abc import Sequence

from seqctl.policy.outcomes import seconds_later
from seqctl.work.attempt import Attempt
from seqctl.work.judging import timed_out_for_good
from seqctl.work.source import Source
from seqctl.worker.completions import Completions
from seqctl.worker.held import HeldWork
from seqctl.worker.log import Log

REFUSED = "was removed or taken over, so this answer changed nothing"


class OverrunSettler:
    """One for each poller, and called only on its thread."""

    def __init__(self, source: Source, held: HeldWork, completions: Completions, log: Log) -> None:
        self.unsettled: list[Attempt] = []  # their code has ended, and the store has not taken that yet
        self._unrecorded: list[Attempt] = []
        self._source = source
        self._held = held
        self._completions = completions
        self._log = log

    def settle(self) -> bool:
        """Returns whether there was anything to write. After a store error, the next call writes it."""
        completions = self._completions
        if not (completions.has_overruns or self._unrecorded or self.unsettled):
            return False
        began, ended = completions.take_overruns()
        for attempt in began:
            self._held.free_slot(attempt)
            if attempt.recorded_timeout:
                self._unrecorded.append(attempt)
            elif attempt.outcome.kind == "failed":
                self._log.about(attempt, "overrun", f"gives up unless it finishes: {attempt.outcome.error}")
        self.unsettled += ended
        if self._unrecorded:
            refused = set(self._source.record_timeouts(self._unrecorded))
            self._log.settled([attempt for attempt in self._unrecorded if attempt not in refused])
            self._unrecorded = []
        if self.unsettled:
            self._end(self.unsettled)
            self.unsettled = []
        return True

    def _end(self, ended: Sequence[Attempt]) -> None:
        # Work that has given up is told of a late finish even after it was let go, so that nobody retries it.
        ours = [a for a in ended if self._held.holds(a) or (a.outcome.is_done and timed_out_for_good(a))]
        finished = {attempt for attempt in ours if attempt.outcome.is_done}
        written = set(ours).difference(self._source.end_overruns(ours) if ours else ())
        for attempt in ended:
            self._held.let_go(attempt)
            # The outside system may have answered a detached job before its handler returned.
            if attempt not in written and attempt.outcome.kind != "detached":
                self._log.about(attempt, "refused", REFUSED)
            elif attempt in finished and attempt.recorded_timeout:
                result = "is not run again" if attempt.outcome.is_done else "stays failed"
                late = seconds_later(attempt.late_s)
                self._log.about(attempt, "late", f"timed out, but finished {late}, and {result}")
        # A timeout that was counted at the deadline is not counted again.
        self._log.settled(
            [a for a in ended if a in written and (a.outcome.is_done or not a.recorded_timeout)]
        )
