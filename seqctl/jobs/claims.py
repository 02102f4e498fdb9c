"""Reading the heads of a worker's queues, and turning the planner's claims into statements."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from operator import attrgetter
from typing import Any

from seqctl.db.database import Database
from seqctl.db.queries import Queries, Query, Rows, Statement
from seqctl.jobs.partitions import Head, Partition, Route
from seqctl.jobs.planner import Claim, HeadScan
from seqctl.jobs.row import JobRow

NEW_KEYED_PER_SCAN = 2000

_EMPTY = Partition("", 0, 0)  # no job has this type
_RUN_AT, _ID = attrgetter("run_at"), attrgetter("id")


def heads_statement(queries: Queries, routes: Collection[Route]) -> Statement:
    return queries("partition_heads", routes=[route._asdict() for route in routes])


def in_order(rows: Rows) -> list[JobRow]:
    """The rows of a claim, oldest first. RETURNING promises no order."""
    jobs = list(starmap(JobRow, rows))
    # Sorted without a key function, which would cost a Python call for each job.
    positions = zip(map(_RUN_AT, jobs), map(int, map(_ID, jobs)), jobs, strict=True)
    return [job for _, _, job in sorted(positions)]


@lru_cache(maxsize=256)
def _merged(queries: Queries, limited: int, unlimited: int, optional: bool) -> Query:
    texts = [queries.text("partition")] * limited
    texts += [queries.text("unlimited_partition") or queries.text("partition")] * unlimited
    numbered = (re.sub(r"_0\b", f"_{index}", text) for index, text in enumerate(texts))
    return queries.build("claim_merged", {"partitions": " union all ".join(numbered)}, optional=optional)


def _padded(partitions: Sequence[Partition]) -> list[Partition]:
    """Filled up to a power of two, which keeps the number of prepared statements small."""
    size = 1 << (len(partitions) - 1).bit_length() if partitions else 0
    return [*partitions, *[_EMPTY] * (size - len(partitions))]


class Claims:
    """For one worker, which takes jobs on these `routes`.

    Without `with_times`, rows lack `created_at` and `edited_at`.
    """

    def __init__(
        self,
        db: Database,
        routes: Collection[Route],
        worker: str,
        lease_ms: float,
        *,
        with_times: bool = True,
    ) -> None:
        self.lock = db.queries("db")("lock_for_claim")  # must precede claims in their transaction
        self.worker = worker
        self._db = db
        self._queries = db.queries("jobs")
        self._routes = routes
        self._with_times = with_times
        self._claim = self._queries.variant("claim", optional=with_times)
        self._queues = list(dict.fromkeys(route.queue for route in routes))
        self._scan = [
            db.queries("db")("now"),
            db.queries("db")("pauses"),
            self._queries("limited_types", worker=worker),
        ]
        self._scan.append(heads_statement(self._queries, routes))
        self._fixed = {"worker": worker, "lease": int(lease_ms * 1000)}

    def scan_heads(self) -> HeadScan:
        keyed = [
            self._queries("new_keyed_jobs", queue=queue, limit=NEW_KEYED_PER_SCAN) for queue in self._queues
        ]
        new, ([(now,)], pauses, limited, heads) = self._db.run_groups(keyed, self._scan)
        return HeadScan(
            now,
            list(starmap(Head, heads)),
            {queue for queue, *_ in pauses},
            dict(limited),
            {queue: dict(rows) for queue, rows in zip(self._queues, new, strict=True) if rows},
            any(len(rows) == NEW_KEYED_PER_SCAN for rows in new),
        )

    def any_left(self, queues: Sequence[str], *, online: bool) -> bool:
        """Whether these queues hold a job that this worker may come to run."""
        routes = [route._asdict() for route in self._routes if route.queue in queues]
        asked = self._queries(
            "any_left",
            queues=queues,
            types=list({route.type for route in self._routes}),
            routes=routes,
            online=online,
        )
        return bool(self._db.rows(asked))

    def statement(self, claim: Claim, room: Mapping[str, int]) -> Statement:
        """`room` is how many more may start, for each type that has limits."""
        partitions, wanted = claim.partitions, claim.wanted
        if len(partitions) == 1:
            query = self._claim
        else:
            limited = _padded([p for p in partitions if room.get(p.type, wanted) < wanted])
            unlimited = _padded([p for p in partitions if room.get(p.type, wanted) >= wanted])
            query = _merged(self._queries, len(limited), len(unlimited), self._with_times)
            partitions = limited + unlimited
        params: dict[str, Any] = {"queue": claim.queue, "count": wanted, **self._fixed}
        for i, partition in enumerate(partitions):
            params[f"type_{i}"], params[f"network_{i}"] = partition.type, partition.network
            params[f"priority_{i}"] = partition.priority
            params[f"count_{i}"] = min(room.get(partition.type, wanted), wanted)
            params[f"run_at_{i}"], params[f"id_{i}"] = partition.cursor
        return query, params
