"""Telling Postgres workers about new work, without making the application's commits queue up.

A transaction that has called NOTIFY holds one server-wide lock through its commit and its disk sync, so such commits
go one at a time. A producer therefore notifies only if it gets an advisory lock that its queue shares, and skips the
notification when another producer has it. Queues share four locks, so at most four commits wait for each other.

A producer that skipped may commit after the one that notified. So after each notification a worker polls again, at
lengthening intervals, until its regular poll takes over. A caller's transaction that stays open keeps its lock,
and meanwhile the other callers of that lock are served by the regular poll alone.
"""

import math
from collections.abc import Collection
from time import monotonic

from seqctl.db.database import Wakeups

JOBS_CHANNEL = "seqctl_jobs"
MESSAGES_CHANNEL = "seqctl_messages"

# By kind of work: for our own short transactions, and for callers', which can stay open for long.
LOCK_CLASSES = {"jobs": (1936028004, 1936028005), "messages": (1936028006, 1936028007)}
_FIRST_POLL_S = 0.002
_FIRST_POLL_FOR_OTHERS_S = 0.032  # the notification named a queue that is not ours, but may share its lock
_LAST_POLL_S = 0.128


class FollowUps:
    """Wake-ups that are followed by empty hints, which make the worker poll again.

    A notification ends with the name of its queue, after a tab if anything comes before.
    """

    def __init__(self, wakeups: Wakeups, queues: Collection[str]) -> None:
        self._wakeups = wakeups
        self._queues = {"", *queues}
        self._poll_at = self._interval_s = math.inf

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        self._wakeups.wait(wake_fd, max(0.0, min(timeout_s, self._poll_at - monotonic())))

    def take(self) -> set[str]:
        hints, now = self._wakeups.take(), monotonic()
        ours = {hint for hint in hints if hint.rpartition("\t")[2] in self._queues}
        if now >= self._poll_at and not ours:
            ours.add("")
            self._interval_s = 2 * self._interval_s if self._interval_s < _LAST_POLL_S else math.inf
            self._poll_at = now + self._interval_s
        if any(hints):
            first_s = _FIRST_POLL_S if any(ours) else _FIRST_POLL_FOR_OTHERS_S
            self._interval_s = min(self._interval_s, first_s)
            self._poll_at = min(self._poll_at, now + first_s)
        return ours
