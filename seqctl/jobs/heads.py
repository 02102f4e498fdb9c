"""The head scan: one reading of where a worker's due jobs are, and of what keeps them from starting."""

from collections.abc import Collection, Mapping, Sequence
from itertools import starmap
from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.jobs.partitions import Head, Route

NEW_KEYED_PER_SCAN = 2000
WOKEN_PER_SCAN = 2000
LOCKED_RETRY_S = 0.1  # how soon to look again at due jobs that another transaction has locked

_MANY_DEAD = 10_000  # reading this many dead index entries takes a few times as long as a small claim


class HeadScan(NamedTuple):
    now: int = 0
    heads: Sequence[Head] = ()
    paused: Collection[str] = ()
    limited: Mapping[str, int | None] = {}  # the types that have limits -> their concurrency, if any
    new_keyed: Mapping[str, dict[int, str]] = {}  # queue -> id -> order key, of jobs that no worker has seen
    more_keyed: bool = False  # there are more of those than one scan reads
    urgent: Collection[str] = ()  # the queues that have a due job above priority 0, of any type
    wakes_at: Mapping[tuple[str, int], int] = {}  # queue and band -> when its next sleeping job is due
    # An old Postgres snapshot keeps many dead entries: of jobs whose priority is not 0, and of any jobs.
    many_dead_ranked: bool = False
    many_dead: bool = False

    @property
    def has_more(self) -> bool:
        """Whether it has left jobs for the next scan to admit or to wake."""
        return self.more_keyed or any(at <= self.now for at in self.wakes_at.values())


class HeadScanner:
    """For one worker, which takes jobs on these `routes`."""

    def __init__(self, db: Database, routes: Collection[Route], worker: str) -> None:
        self._db = db
        self._queries = queries = db.queries("jobs")
        self._queues = list(dict.fromkeys(route.queue for route in routes))
        self._last = HeadScan()
        self._keyed = [queries("new_keyed_jobs", queue=q, limit=NEW_KEYED_PER_SCAN) for q in self._queues]
        self._statements = [
            db.queries("db")("now"),
            db.queries("db")("pauses"),
            queries("limited_types", worker=worker),
            queries("partition_heads", routes=[route._asdict() for route in routes], queues=self._queues),
            queries("ranked_summary", queues=self._queues),
        ]

    def scan(self) -> HeadScan:
        """It also wakes a batch of the sleeping jobs that are due."""
        scan, last = self._read(), self._last
        due = [name for name, at in scan.wakes_at.items() if at <= scan.now]
        wake = [self._queries("wake", queue=queue, band=band, limit=WOKEN_PER_SCAN) for queue, band in due]
        woken = self._db.run(*wake) if wake else []
        # Postgres marks the dead entries that it passes, unless a snapshot needs them. So only a second reading tells.
        if wake or scan.many_dead > last.many_dead or scan.many_dead_ranked > last.many_dead_ranked:
            scan = self._read()
        retry_at = scan.now + int(LOCKED_RETRY_S * 1e6)
        for name, rows in zip(due, woken, strict=True):
            if (
                not rows and scan.wakes_at.get(name, retry_at) <= scan.now
            ):  # another transaction has them locked
                scan = scan._replace(wakes_at={**scan.wakes_at, name: retry_at})
        if scan.more_keyed:
            for queue, jobs in scan.new_keyed.items():
                jobs.update(
                    self._db.rows(self._queries("urgent_keyed_jobs", queue=queue, limit=NEW_KEYED_PER_SCAN))
                )
        self._last = scan
        return scan

    def _read(self) -> HeadScan:
        gauge = [self._queries("entries_read")]
        [[before]], new, ([(now,)], pauses, limited, heads, bands), [[after]] = self._db.run_groups(
            gauge, self._keyed, self._statements, gauge
        )
        ranked = after[0] - before[0]
        dead = ranked + after[1] - before[1] - len(heads) - sum(map(len, new))
        return HeadScan(
            now,
            list(starmap(Head, heads)),
            {queue for queue, *_ in pauses},
            dict(limited),
            {queue: dict(rows) for queue, rows in zip(self._queues, new, strict=True) if rows},
            any(len(rows) == NEW_KEYED_PER_SCAN for rows in new),
            {queue for queue, band, has_due, _ in bands if band > 0 and has_due},
            {(queue, band): at for queue, band, _, at in bands if at is not None},
            many_dead_ranked=min(ranked, dead) > _MANY_DEAD,
            many_dead=dead > _MANY_DEAD,
        )
