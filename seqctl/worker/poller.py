"""The loop between one source and the executors: settle what has ended, and claim for the free slots."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic

from seqctl.errors import RejectedValueError, StoreError
from seqctl.policy.outcomes import COMPLETED
from seqctl.work.attempt import Attempt
from seqctl.work.source import POLL_S, Source
from seqctl.worker.completions import Completions
from seqctl.worker.dispatcher import Dispatcher
from seqctl.worker.held import HeldWork
from seqctl.worker.idle import IdleCheck
from seqctl.worker.log import Log
from seqctl.worker.outage import Outage
from seqctl.worker.overruns import REFUSED, OverrunSettler

# The figures behind these two are in docs/performance.md, under "The hand-made parts".
# With this many slots, claim half at a time, so that Postgres and the handlers work at once. It gains a tenth at
# 300 slots, and nothing from 500.
_SPLIT_FROM = 200
# After a small claim, wait this long at most for its handlers. It gains a half or more at concurrency 3 to 10.
_MAX_LINGER_S = 0.001


class Poller:
    def __init__(
        self,
        source: Source,
        held: HeldWork,
        completions: Completions,
        dispatcher: Dispatcher,
        outage: Outage,
        idle_check: IdleCheck | None,
        log: Log,
    ) -> None:
        self.source = source
        self.held = held
        self.outage = outage
        self.tried_at = self.succeeded_at = monotonic()  # when a poll last ended, and when one last worked
        self.has_unlogged = False  # it may have let go of work whose outcome is not in the log yet
        self.ends_when_idle = idle_check is not None
        self._completions = completions
        self._overruns = OverrunSettler(source, held, completions, log)
        self._dispatcher = dispatcher
        self._idle_check = idle_check
        self._log = log
        self._half_lease_s = min(handler.lease_ms for handler in source.handlers) / 2000
        self._closed = False

    def run(self) -> None:
        """Until `close`."""
        while not self._closed:
            try:
                wait_s = self.poll()
            except StoreError as error:
                # One error text that the store cannot hold would otherwise block its whole batch.
                if isinstance(error, RejectedValueError):
                    for attempt in (*self.held.unsettled, *self._overruns.unsettled):
                        attempt.escape_error()
                self._completions.pipe.sleep(self.outage.failed(error))
            else:
                self._completions.sleep(self.source.wait, POLL_S if wait_s is None else min(wait_s, POLL_S))
            self.tried_at = monotonic()

    def close(self) -> None:
        self._closed = True
        self._completions.pipe.wake()

    def poll(self) -> float | None:
        """One round trip. Returns the seconds until more work may be due, or None if nothing is known."""
        held, dispatcher, idle_check = self.held, self._dispatcher, self._idle_check
        for attempt in held.end(self._completions.take()):
            self._log.about(attempt, "refused", REFUSED)
        if idle_check:
            idle_check.before_poll()
        self.has_unlogged = bool(held.attempts)
        overran = self._overruns.settle()
        finished, began = held.unsettled, monotonic()
        is_retry = bool(self.outage.failures and finished)
        # Set before the dispatcher is asked, so that a shutdown waits for this claim.
        held.claiming = True
        try:
            # After a failure the outcomes go alone, or a claim that keeps failing would hold them up.
            wanted = {} if is_retry else dispatcher.allow(self._wanted())
            poll = self.source.settle_and_claim(finished, wanted)
            if superseded := held.replace_settled(poll.claimed, began):
                dispatcher.abort(superseded)
        finally:
            held.claiming = False
        self.succeeded_at = monotonic()
        took_s = self.succeeded_at - began
        if poll.claimed and took_s > self._half_lease_s and not self._renew(poll.claimed):
            dispatcher.hand_back(poll.claimed)
        elif wanted:
            dispatcher.dispatch(poll.claimed, poll.poison_candidates)
        if finished:
            self._log_settled(finished, poll.refused, retried_at=began if is_retry else None)
        self.has_unlogged = False
        self.outage.succeeded()
        again = dispatcher.after_poll() or is_retry
        if idle_check:
            found_nothing = bool(wanted) and not held.attempts and poll.wait_s != 0
            again |= idle_check.after_poll(
                was_active=bool(finished or poll.claimed or overran), found_nothing=found_nothing
            )
        if again:
            return 0
        if 0 < len(poll.claimed) < _SPLIT_FROM // 2 and not (poll.wait_s == 0 and any(held.free.values())):
            self._linger(len(poll.claimed), took_s)
        return poll.wait_s

    def _wanted(self) -> Mapping[str, int]:
        slots = self.held.slots
        return {
            queue: free if slots[queue] < _SPLIT_FROM else min(free, (slots[queue] + 1) // 2)
            for queue, free in self.held.free.items()
            if free
        }

    def _linger(self, started: int, round_trip_s: float) -> None:
        """Give quick handlers a moment to end together, or each straggler would cost a round trip."""
        count = min(len(self.held.attempts), len(self._completions) + started)
        self._completions.linger(count, min(round_trip_s, _MAX_LINGER_S))

    def _renew(self, claimed: Sequence[Attempt]) -> bool:
        """A claim that took half a lease to arrive may have run out on the way. Returns whether it is all ours."""
        began = monotonic()
        with suppress(StoreError):
            if not self.source.renew(claimed):
                for attempt in claimed:
                    attempt.renewed_at = began
                return True
        return False

    def _log_settled(
        self, finished: Sequence[Attempt], refused: Sequence[Attempt], retried_at: float | None
    ) -> None:
        written = finished
        if refused and (late := {a for a in refused if not _was_written_before(a, retried_at)}):
            for attempt in late:
                self._log.about(attempt, "refused", REFUSED)
            written = [attempt for attempt in finished if attempt not in late]
        self._log.settled(written)
        for attempt in finished:
            if attempt.outcome is not COMPLETED:
                attempt.drop_exception()


def _was_written_before(attempt: Attempt, retried_at: float | None) -> bool:
    """Whether an outcome that the store refused should count as a success all the same."""
    if attempt.outcome.kind == "detached":  # the outside system answered before the handler returned
        return True
    # The last settle may have committed before its reply was lost. While our lease is valid no other worker can own
    # the work, so that is the only way for the token to have changed.
    return retried_at is not None and retried_at < attempt.renewed_at + attempt.handler.lease_ms / 1000
