"""Noticing lost leases, hung code, and a worker that is stuck in a way that only a new process mends."""

from collections import Counter
from collections.abc import Sequence

from seqctl.errors import SeqctlError, WorkerStuckError
from seqctl.policy.units import format_duration
from seqctl.work.attempt import Attempt
from seqctl.work.handler import JOBS
from seqctl.work.source import POLL_S
from seqctl.worker.executors import CANDIDATE
from seqctl.worker.executors.process import ProcessExecutor
from seqctl.worker.log import Log
from seqctl.worker.maintenance import MaintenanceLoop
from seqctl.worker.poller import Poller
from seqctl.worker.process import green_threads_error
from seqctl.worker.runner import Abandoned, Runner

HUNG_AFTER_TIMEOUTS = 10
STUCK_AFTER_S = 30  # and no code counts as hung sooner than this
WEDGED_AFTER_S = 900  # for one poll or maintenance pass; every call to a store gives up sooner
_MAX_ABANDONED = 1000  # beyond one for each slot
_LOG_OVERRUN_AFTER_S = 1  # most code that is told to stop has done so by then
_CATCH_UP_S = 1  # for renewals, after the whole process stood still


class Watchdog:
    def __init__(
        self, pollers: Sequence[Poller], maintenance: Sequence[MaintenanceLoop], runner: Runner, log: Log
    ) -> None:
        self._pollers = pollers
        self._maintenance = maintenance
        self._runner = runner
        self._log = log
        self._poller_of = {handler: poller for poller in pollers for handler in poller.source.handlers}
        self._awake_since = self._checked_at = 0.0

    def check(self, now: float) -> SeqctlError | None:
        """Call at least every POLL_S. Returns the reason to end this process, if there is one."""
        # SIGSTOP, or a C call that holds the GIL, stalls renewal too. Let it catch up and ask the store.
        if now - self._checked_at > 1.5 * POLL_S:
            self._awake_since = now
        self._checked_at = now
        if now - self._awake_since > _CATCH_UP_S:
            self._abort_unrenewed(now)
        self._log_stall()
        if self._runner.abandoned and (stuck := self._check_abandoned(now)):
            return WorkerStuckError(
                f"The handler of {stuck.handler.name} ignores its timeout, and only a new process frees it. "
                f"{hung_advice(stuck.handler.kind.name)}, and use --processes to have workers restarted."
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
                self._runner.interrupt(attempt)

    def _log_stall(self) -> None:
        if (stall := self._runner.stalls.named) and not stall.is_logged:
            stall.is_logged = True
            text = f"blocks the event loop at {stall.place}, so other async handlers wait"
            if stall.attempt:
                self._log.about(stall.attempt, "blocking", f"{text}. Make it a plain def")
            else:
                self._log.warn("blocking", f"a task {text}")

    def _check_abandoned(self, now: float) -> Attempt | None:
        """Let the retries of hung code go ahead. Returns an attempt that needs a restart of the process, or None."""
        abandoned = self._runner.abandoned.copy()
        if len(abandoned) > _MAX_ABANDONED + sum(sum(poller.held.slots.values()) for poller in self._pollers):
            return next(iter(abandoned))
        hung: Counter[object] = Counter()
        stuck = None
        for attempt, entry in abandoned.items():
            self._follow(attempt, entry, now)
            if not entry.is_hung:
                continue
            executor = self._runner.executor(attempt)
            if attempt.executor == CANDIDATE and isinstance(executor, ProcessExecutor):
                executor.kill(attempt)  # its work moves on once the child is dead
                continue
            poller, queue = self._poller_of[attempt.handler], attempt.row.queue
            hung[poller, queue] += 1
            # With --drain or --burst the process ends soon anyway, and nothing would start another.
            fills_queue = hung[poller, queue] >= poller.held.slots[queue] and not poller.ends_when_idle
            is_exclusive = entry.withheld and attempt.exclusive
            if is_exclusive or fills_queue or executor.can_cancel:
                stuck = stuck or attempt
            if not is_exclusive:
                self._runner.let_go(attempt)
        return stuck

    def _follow(self, attempt: Attempt, entry: Abandoned, now: float) -> None:
        """Say once that code is overrunning, and once that it is hung."""
        if not entry.is_hung and now > _hung_at(attempt, entry):
            entry.is_hung = entry.is_logged = True
            age = format_duration((now - (attempt.started_at or entry.since)) * 1000)
            self._log.about(
                attempt, "hung", f"is still running after {age}. {hung_advice(attempt.handler.kind.name)}"
            )
        elif entry.withheld and not entry.is_logged and now > entry.since + _LOG_OVERRUN_AFTER_S:
            entry.is_logged = True
            self._log.about(attempt, "overrun", "is still running, so it cannot start again yet")


def _hung_at(attempt: Attempt, entry: Abandoned) -> float:
    """Code whose work is still ours gets its ten timeouts, even if an outage of the store is what told it to stop."""
    if not (entry.timed_out or entry.withheld):
        return entry.since + STUCK_AFTER_S
    allowed_s = max(HUNG_AFTER_TIMEOUTS * attempt.timeout_ms / 1000, STUCK_AFTER_S)
    return entry.since + allowed_s - entry.timed_out * attempt.timeout_ms / 1000


def hung_advice(kind: str) -> str:
    """Only a job type can be isolated."""
    how = "Set isolate=True" if kind == JOBS.name else "Move that work to a job type with isolate=True"
    return f"{how}, so that the timeout can kill it"
