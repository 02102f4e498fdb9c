"""Deciding what to claim next, from what a worker last learnt about its queues. It does no I/O."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from seqctl.db.database import Clock
from seqctl.jobs.attempt import JobAttempt
from seqctl.jobs.partitions import Head, Partition, Partitions, Route, choose, parse_hint
from seqctl.jobs.row import JobRow
from seqctl.policy.outcomes import COMPLETED
from seqctl.policy.pacing import ScanSchedule


class Claim(NamedTuple):
    queue: str
    wanted: int
    partitions: Sequence[Partition]


class HeadScan(NamedTuple):
    """One reading of the store."""

    now: int
    heads: Sequence[Head]
    paused: set[str]
    limited: dict[str, int | None]  # the types that have limits -> their concurrency, if it is one of them
    new_keyed: dict[str, dict[int, str]]  # queue -> id -> order key, of jobs that no worker has seen yet
    more_keyed: bool  # there are more of those than one scan reads


class Planner:
    """Heads are scanned now and then. In between, each claim goes on from where the last one stopped.

    What it remembers may be out of date. A claim checks all its conditions again, so that costs only time.
    """

    def __init__(self, routes: Collection[Route], clock: Clock | None = None) -> None:
        self.schedule = ScanSchedule()
        self.scan = HeadScan(0, (), set(), {}, {}, False)
        self._blocked: dict[str, int] = {}  # type -> when its limits allow another start
        self._routes = frozenset(routes)
        self._clock = clock
        self._partitions = Partitions({route.queue for route in routes})

    def _now(self) -> int:
        """The store's time, as near as we know it."""
        if self._clock:
            return self._clock()
        return self.scan.now + int((time.monotonic() - self.schedule.scanned_at) * 1e6)

    def needs_scan(self, hints: Iterable[str], *, idle: bool) -> bool:
        """Take in notifications, and say whether to scan the heads before the next claim."""
        named = unnamed = False
        for hint in hints:
            if (partition := parse_hint(hint)) is None:
                unnamed = True
            elif partition[:2] in self._routes:
                self._partitions.expect(*partition)
                named = True
        if named or unnamed:
            self.schedule.outdated = True
        if unnamed:  # it may be an urgent job
            self.schedule.hurry()
        return self.schedule.is_due(woken=named and not unnamed and idle)

    def scanned(self, scan: HeadScan, began: float) -> None:
        self.scan = scan
        self._partitions.replace(scan.heads, scan.now)
        self.schedule.scanned(began)
        self.schedule.outdated = bool(scan.new_keyed)
        if scan.more_keyed:
            self.schedule.reset()

    def forget(self) -> None:
        self._blocked.clear()
        self.schedule.reset()

    def settling(self, finished: Sequence[JobAttempt]) -> None:
        """Prepare for outcomes that are written in the same transaction as the next claim.

        A retry, or the next job of an order key, may land behind the cursor, and a type's slot comes free.
        """
        for attempt in finished:
            if (row := attempt.row).order_key is not None or attempt.outcome is not COMPLETED:
                self._partitions.expect(row.queue, row.type, row.requires_network, row.priority, row.position)
                self.schedule.outdated = True
        if self._blocked:
            for type in self._blocked.keys() & {attempt.row.type for attempt in finished}:
                if self.scan.limited.get(type):
                    del self._blocked[type]

    def plan(self, wanted: Mapping[str, int], *, online: bool) -> list[Claim]:
        now, claims = self._now(), []
        for queue, count in wanted.items():
            if due := [p for p in self._claimable(queue, online) if self._due_at(p) <= now]:
                claims.append(Claim(queue, count, choose(due, self.scan.limited.__contains__)))
        return claims

    def is_limited(self, claims: Iterable[Claim]) -> bool:
        """Whether any of these claims includes a type that has limits."""
        limited = self.scan.limited
        return bool(limited) and any(p.type in limited for claim in claims for p in claim.partitions)

    def claimed(self, claim: Claim, rows: Sequence[JobRow]) -> None:
        self._partitions.advance(claim.queue, rows if len(claim.partitions) > 1 else rows[-1:])
        if len(rows) < claim.wanted:
            now = self._now()
            for partition in claim.partitions:
                if self._blocked.get(partition.type, 0) <= now:
                    partition.due_at = None
            self.schedule.outdated = True

    def block(self, until: Mapping[str, int]) -> None:
        """These types are at their limits until these times."""
        self._blocked |= until

    def elected(self, holders: Iterable[Head], claimed: Iterable[JobRow] = ()) -> None:
        """These jobs now hold their order keys. Call it after `claimed`, which may have moved a cursor past one."""
        taken = {row.id for row in claimed}
        for job in holders:
            if str(job.id) not in taken and (job.queue, job.type) in self._routes:
                self._partitions.expect(job.queue, job.type, job.network, job.priority, (job.run_at, job.id))

    def next_due_at(self, queues: Iterable[str], *, online: bool) -> int | None:
        return min(
            (self._due_at(p) for queue in queues for p in self._claimable(queue, online)), default=None
        )

    def wait_s(self, wanted: Mapping[str, int], *, online: bool) -> float | None:
        """How long the worker may sleep before it has something to claim or to scan for."""
        due_at = self.next_due_at(wanted, online=online)
        waits = [] if due_at is None else [(due_at - self._now()) / 1e6]
        if wanted and self.schedule.outdated:
            waits.append(self.schedule.next_at() - time.monotonic())
        return max(0.0, min(waits)) if waits else None

    def _claimable(self, queue: str, online: bool) -> list[Partition]:
        if queue in self.scan.paused:
            return []
        return [
            partition for partition in self._partitions.not_empty(queue) if online or not partition.network
        ]

    def _due_at(self, partition: Partition) -> int:
        return max(partition.due_at or 0, self._blocked.get(partition.type, 0))
