"""Renewing leases from a thread of their own, so that no handler can hold it up."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

from seqctl.errors import StoreError
from seqctl.work import Handler, Work
from seqctl.worker.poller import Poller
from seqctl.worker.runner import Runner

UNSETTLED_AFTER_S = 60  # a worker that cannot write outcomes for this long lets others have that work
_JOB_CHECK_S = 0.5  # renewal is also how a job's progress is saved, and how it learns that it was removed


def _interval_s(handler: Handler) -> float:
    return min(handler.lease_ms / 4000, _JOB_CHECK_S if handler.kind == "jobs" else 30)


def keep_leases(poller: Poller, runner: Runner, ended: threading.Event) -> None:
    intervals = {handler: _interval_s(handler) for handler in poller.source.handlers}
    while not ended.wait(min(intervals.values()) / 2):
        began = monotonic()
        due = [w for w in poller.held.copy().values() if began - w.renewed_at >= intervals[w.handler]]
        if began - poller.exchanged_at > UNSETTLED_AFTER_S:
            due = list(filter(runner.has, due))
        if due:
            with suppress(StoreError):  # the poller reports it, and `overdue` notices if it lasts
                lost = set(poller.source.renew(due))
                for work in due:
                    if work not in lost or work.outcome.kind == "detached":  # that one has been answered
                        work.renewed_at = began
                    else:
                        runner.abort(work)


def overdue(running: Iterable[Work]) -> list[Work]:
    """Work whose renewal has failed for a whole lease: another worker may have it by now."""
    now = monotonic()
    return [work for work in running if now - work.renewed_at > work.handler.lease_ms / 1000]
