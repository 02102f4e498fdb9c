"""Noticing that a worker has lost its leases, or is stuck in a way that only a new process mends."""

from collections import Counter
from collections.abc import Sequence

from seqctl.errors import SeqctlError, WorkerStuckError
from seqctl.work.attempt import Attempt
from seqctl.work.source import POLL_S
from seqctl.worker.log import Log
from seqctl.worker.maintenance import MaintenanceLoop
from seqctl.worker.poller import Poller
from seqctl.worker.process import green_threads_error
from seqctl.worker.runner import Runner

STUCK_AFTER_S = 30  # for a handler that goes on after it was told to stop
WEDGED_AFTER_S = 900  # for one poll or maintenance pass; every call to a store gives up sooner
_MAX_ABANDONED = 1000  # beyond one for each slot
_CATCH_UP_S = 1  # for renewals, after the whole process stood still


class Watchdog:
    def __init__(
        self, pollers: Sequence[Poller], maintenance: Sequence[MaintenanceLoop], runner: Runner, log: Log
    ) -> None:
        self._pollers = pollers
        self._maintenance = maintenance
        self._runner = runner
        self._log = log
        self._slots = {h: poller.held.slots[h.queue] for poller in pollers for h in poller.source.handlers}
        self._awake_since = self._checked_at = 0.0

    def check(self, now: float) -> SeqctlError | None:
        """Call at least every POLL_S. Returns the reason to end this process, if there is one."""
        # SIGSTOP, or a C call that holds the GIL, stalls renewal too. Let it catch up and ask the store.
        if now - self._checked_at > 1.5 * POLL_S:
            self._awake_since = now
        self._checked_at = now
        if now - self._awake_since > _CATCH_UP_S:
            self._abort_unrenewed(now)
        if self._runner.abandoned and (stuck := self._stuck(now)):
            return WorkerStuckError(
                f"The handler of {stuck.handler.name} ignores its timeout, and only a new process frees it. "
                "Make it heed job.signal, and use --processes to have workers restarted."
            )
        loops = [
            *(poller.tried_at for poller in self._pollers),
            *(loop.passed_at for loop in self._maintenance),
        ]
        if now - max(self._awake_since, min(loops)) > WEDGED_AFTER_S:
            return WorkerStuckError("An event listener has not returned. Keep listeners quick.")
        return green_threads_error()  # a handler may patch threading in mid-run

    def _abort_unrenewed(self, now: float) -> None:
        """Work whose renewal has failed for a whole lease may be another worker's by now."""
        for attempt in self._runner.running.copy():
            if now - attempt.renewed_at > attempt.handler.lease_ms / 1000:
                self._log.about(
                    attempt, "lost", "could not be renewed for a whole lease, so it is told to stop"
                )
                self._runner.abort(attempt)

    def _stuck(self, now: float) -> Attempt | None:
        """Return a timed-out attempt that is still running and needs a restart of the process, or None."""
        abandoned = self._runner.abandoned.copy()
        if len(abandoned) > _MAX_ABANDONED + sum(sum(poller.held.slots.values()) for poller in self._pollers):
            return next(iter(abandoned))
        counts: Counter[object] = Counter()
        for attempt, (since, withheld) in abandoned.items():
            if now - since > STUCK_AFTER_S:
                counts[queue := (attempt.handler.kind, attempt.row.queue)] += 1
                if (
                    withheld
                    or self._runner.can_cancel(attempt)
                    or counts[queue] >= self._slots[attempt.handler]
                ):
                    return attempt
        return None
