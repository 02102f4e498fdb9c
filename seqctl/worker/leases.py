"""Renewing leases from a thread of their own, so that no handler can hold it up."""

import threading
from contextlib import suppress
from time import monotonic

from seqctl.errors import StoreError
from seqctl.worker.poller import Poller
from seqctl.worker.runner import Runner

UNSETTLED_AFTER_S = 60  # a worker that cannot write outcomes for this long lets others have that work


def keep_leases(poller: Poller, runner: Runner, ended: threading.Event) -> None:
    source = poller.source
    intervals = {
        handler: min(handler.lease_ms / 4000, handler.kind.renew_every_s) for handler in source.handlers
    }
    while not ended.wait(min(intervals.values()) / 2):
        began = monotonic()
        due = [
            a for a in poller.held.attempts.copy().values() if began - a.renewed_at >= intervals[a.handler]
        ]
        if began - poller.succeeded_at > UNSETTLED_AFTER_S:
            due = list(filter(runner.has, due))
        if due:
            # The poller reports an outage, and the watchdog notices if it lasts a whole lease.
            with suppress(StoreError):
                lost = set(source.renew(due))
                for attempt in due:
                    # A detached job that is no longer ours has been answered, and its handler may finish.
                    if attempt not in lost or attempt.outcome.kind == "detached":
                        attempt.renewed_at = began
                    else:
                        runner.abort(attempt)
