"""Renewing leases from a thread of their own, so that no handler can hold it up."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from seqctl.errors import StoreError
from seqctl.work import Handler, Work
from seqctl.worker.pump import Pump

_JOB_CHECK_S = 0.5  # renewal is also how a job's progress is saved, and how it learns that it was removed


def _interval_s(handler: Handler) -> float:
    return min(handler.lease_ms / 4000, _JOB_CHECK_S if handler.kind == "jobs" else 30)


def keep_leases(pump: Pump, on_lost: Callable[[Work], None], ended: threading.Event) -> None:
    intervals = {handler: _interval_s(handler) for handler in pump.source.handlers}
    while not ended.wait(min(intervals.values()) / 2):
        began = monotonic()
        if due := [work for work in tuple(pump.held) if began - work.renewed_at >= intervals[work.handler]]:
            with suppress(StoreError):  # the pump reports it, and `overdue` notices if it lasts
                lost = set(pump.source.renew(due))
                for work in due:
                    if work not in lost:
                        work.renewed_at = began
                    elif work.outcome.kind != "detached":
                        on_lost(work)


def overdue(running: tuple[Work, ...]) -> list[Work]:
    """Work whose renewal has failed for a whole lease: another worker may have it by now."""
    now = monotonic()
    return [work for work in running if now - work.renewed_at > work.handler.lease_ms / 1000]
