"""Deciding what to claim next, from what a worker last learnt about its queues. It does no I/O."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from seqctl.db.database import Clock
from seqctl.jobs.attempt import JobAttempt
from seqctl.jobs.depths import Depths, Reach
from seqctl.jobs.heads import LOCKED_RETRY_S, HeadScan
from seqctl.jobs.partitions import LOWEST, Head, Partition, Partitions, Position, Route, catch_all, parse_hint
from seqctl.jobs.row import JobRow
from seqctl.policy.outcomes import COMPLETED
from seqctl.policy.pacing import ScanSchedule

_NOT_LOCKED = -1
_MISSES_BEFORE_SWEEP = 10
_TYPE = attrgetter("type")


class Merge(NamedTuple):
    """How a claim that is more than one partition of priority 0 reads. See `claim_merged` in claim.sql."""

    reach: Reach
    rooms: Mapping[str, int]  # for the types that have limits, until those are locked
    online: bool = True
    looks_above: bool = True
    is_strict: bool = True
    is_plain: bool = False  # its level is 0, and nothing is expected above
    is_sweep: bool = False  # it names every type, and reads past any number of locked jobs


class Claim(NamedTuple):
    queue: str
    wanted: int
    partitions: Sequence[Partition]  # of one priority
    merge: Merge | None = None

    @property
    def level(self) -> int:
        """The lowest priority that it takes."""
        return self.partitions[0].priority

    @property
    def is_sweep(self) -> bool:
        return self.merge is not None and self.merge.is_sweep


class Planner:
    """Heads are scanned now and then. In between, each claim goes on from where the last one stopped.

    What it remembers may be out of date. That costs only time, because a claim checks all its conditions again, and
    passes over no job of a higher priority.

    A job that an open transaction has locked is seen by scans, but cannot be claimed, and claims may stop at it. So
    when scans keep finding jobs that the next claim misses, a slower claim, the sweep, takes the jobs behind them.
    """

    def __init__(self, routes: Collection[Route], clock: Clock | None = None) -> None:
        self.schedule = ScanSchedule()
        self.scan = HeadScan()
        self._blocked: dict[str, int] = {}  # type -> when its limits allow another start
        self._urgent: set[str] = set()  # the queues that probably have a due job above priority 0
        self._depths: dict[tuple[str, bool], Depths] = defaultdict(Depths)
        self._has_just_scanned = False
        # Queue -> after how many scans in a row its claim got nothing, and the job that it should have got.
        self._misses: dict[str, tuple[int, Position]] = {}
        self._to_sweep: set[str] = set()
        self._swept_in_vain = False  # the last claims were all sweeps, and got nothing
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
        self._has_just_scanned = named = False
        unnamed = bool(self.scan.wakes_at) and min(self.scan.wakes_at.values()) <= self._now()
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
        self.scan, self._urgent, self._has_just_scanned = scan, set(scan.urgent), True
        self._partitions.replace(scan.heads, scan.now)
        self.schedule.scanned(began)
        self.schedule.outdated = bool(scan.new_keyed)
        if scan.has_more:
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
            if queue in self._to_sweep and (sweep := self._sweep(queue, count, now, online)):
                claims.append(sweep)
            elif due := [p for p in self._claimable(queue, online) if self._due_at(p) <= now]:
                if len(due) > 1:
                    level = max(p.priority for p in due)
                    due = [p for p in due if p.priority == level]
                is_plain = len(due) == 1 and due[0].priority == 0 and queue not in self._urgent
                merge = (
                    None
                    if is_plain and not self.scan.many_dead_ranked
                    else self._merge(queue, count, due, now, online)
                )
                claims.append(Claim(queue, count, due, merge))
        self._swept_in_vain = bool(self._misses and claims) and all(claim.is_sweep for claim in claims)
        return claims

    def _sweep(self, queue: str, wanted: int, now: int, online: bool) -> Claim | None:
        self._to_sweep.remove(queue)
        types = [type for q, type in self._routes if q == queue and self._blocked.get(type, 0) <= now]
        if not (every := [Partition(type, n, LOWEST) for type in types for n in range(online + 1)]):
            return None
        return Claim(
            queue, wanted, every, self._merge(queue, wanted, every, now, online)._replace(is_sweep=True)
        )

    def _merge(self, queue: str, wanted: int, due: Sequence[Partition], now: int, online: bool) -> Merge:
        """To look above its level, a claim reads past the dead index entries there.

        When an old Postgres snapshot keeps very many, that is left to the head scans, which are paced.
        """
        scan, level = self.scan, due[0].priority
        if level > 0 and not scan.many_dead_ranked:
            self._urgent.add(queue)
        is_slow = scan.many_dead if level < 0 else scan.many_dead_ranked
        looks_above = not is_slow or level == LOWEST or (level == 0 and queue in self._urgent)
        rooms = {type: 0 if self._blocked.get(type, 0) > now else _NOT_LOCKED for type in scan.limited}
        reach = self._depths_for(queue, level).plan(wanted, len(due))
        is_plain = level == 0 and queue not in self._urgent and not scan.many_dead
        return Merge(reach, rooms, online, looks_above, is_strict=not scan.many_dead, is_plain=is_plain)

    def _depths_for(self, queue: str, level: int) -> Depths:
        """A claim of one rare priority says nothing about the claims that take many."""
        return self._depths[queue, level == catch_all(level)]

    def is_limited(self, claims: Iterable[Claim]) -> bool:
        """Whether any of these claims includes a type that has limits."""
        limited = self.scan.limited
        return bool(limited) and any(p.type in limited for claim in claims for p in claim.partitions)

    def claimed(self, claim: Claim, rows: Sequence[JobRow]) -> None:
        queue, level = claim.queue, claim.level
        if claim.is_sweep:
            self._swept_in_vain &= not rows and not self.scan.new_keyed
            if len(rows) == claim.wanted and not self._has_just_scanned:
                self._to_sweep.add(queue)
            return
        if self._has_just_scanned:
            self._count_miss(claim, rows)
        self._partitions.advance(queue, rows if claim.merge else rows[-1:], level)
        reached_level = bool(rows) and rows[-1].priority == level
        if claim.merge:
            if self.scan.many_dead_ranked and level == 0 and (reached_level or len(rows) < claim.wanted):
                self._urgent.discard(queue)
            if self._depths_for(queue, level).claimed(
                claim.wanted, claim.merge.reach, Counter(map(_TYPE, rows))
            ):
                return
        elif (
            not rows and self.scan.many_dead
        ):  # an urgent job may have stopped it, and the next scan is far off
            self._urgent.add(queue)
            return
        if len(rows) < claim.wanted:
            self._used_up(claim)
            if not reached_level and not self._has_just_scanned:  # it may have stopped at an urgent job
                self.schedule.hurry()

    def _count_miss(self, claim: Claim, rows: Sequence[JobRow]) -> None:
        """A sweep makes other workers skip the jobs that it locks, so losing a few races must not lead to one."""
        scan, queue = self.scan, claim.queue
        if rows:
            self._misses.pop(queue, None)
        elif not scan.has_more and any(self._blocked.get(p.type, 0) <= scan.now for p in claim.partitions):
            first = min(p.cursor for p in claim.partitions)
            count, before = self._misses.get(queue, (0, first))
            count = count + 1 if first == before or count >= _MISSES_BEFORE_SWEEP else 1
            self._misses[queue] = count, first
            if count >= _MISSES_BEFORE_SWEEP:
                self._to_sweep.add(queue)
            elif count > 1:
                self.schedule.reset()

    def _used_up(self, claim: Claim) -> None:
        now = self._now()
        for partition in claim.partitions:
            if self._blocked.get(partition.type, 0) <= now:
                partition.due_at = None
        if claim.level and not self.scan.many_dead:
            self._partitions.fold(claim.queue, claim.level, now)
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

    def next_due_at(self, queues: Collection[str], *, online: bool) -> int | None:
        return min([*self._due_times(queues, online), *self._wake_times(queues)], default=None)

    def wait_s(self, wanted: Mapping[str, int], *, online: bool) -> float | None:
        """How long the worker may sleep before it has something to claim or to scan for."""
        if self._swept_in_vain:
            return LOCKED_RETRY_S
        if not self._to_sweep.isdisjoint(wanted):
            return 0
        now = self._now()
        waits = [(at - now) / 1e6 for at in self._due_times(wanted, online)]
        if wanted and self.schedule.outdated:
            waits.append(self.schedule.next_at() - time.monotonic())
        elif self.scan.wakes_at:  # a sleeping job needs a scan, which is outdated from then on
            waits += [(at - now) / 1e6 for at in self._wake_times(wanted)]
        return max(0.0, min(waits)) if waits else None

    def _due_times(self, queues: Iterable[str], online: bool) -> list[int]:
        return [self._due_at(p) for queue in queues for p in self._claimable(queue, online)]

    def _wake_times(self, queues: Collection[str]) -> list[int]:
        scan = self.scan
        return [
            at for (queue, _), at in scan.wakes_at.items() if queue in queues and queue not in scan.paused
        ]

    def _claimable(self, queue: str, online: bool) -> list[Partition]:
        if queue in self.scan.paused:
            return []
        return [
            partition for partition in self._partitions.not_empty(queue) if online or not partition.network
        ]

    def _due_at(self, partition: Partition) -> int:
        return max(partition.due_at or 0, self._blocked.get(partition.type, 0))
