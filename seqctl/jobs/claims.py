"""Turning the planner's claims into statements."""

from collections.abc import Collection, Mapping, Sequence
from itertools import starmap
from operator import attrgetter, neg
from typing import Any

from seqctl.db.database import Database, to_json
from seqctl.db.queries import Rows, Statement
from seqctl.jobs.heads import WOKEN_PER_SCAN, HeadScanner
from seqctl.jobs.partitions import Partition, Route
from seqctl.jobs.planner import Claim
from seqctl.jobs.row import JobRow

_RUN_AT, _ID, _PRIORITY = attrgetter("run_at"), attrgetter("id"), attrgetter("priority")


def in_order(rows: Rows) -> list[JobRow]:
    """The rows of a claim, by priority and then oldest first. RETURNING promises no order."""
    jobs = list(starmap(JobRow, rows))
    # Sorted without a key function, which would cost a Python call for each job.
    ranks = map(neg, map(_PRIORITY, jobs))
    positions = zip(ranks, map(_RUN_AT, jobs), map(int, map(_ID, jobs)), jobs, strict=True)
    return [job for _, _, _, job in sorted(positions)]


def _range(partition: Partition) -> dict[str, Any]:
    run_at, id = partition.cursor
    return {
        "type": partition.type,
        "network": partition.network,
        "priority": partition.priority,
        "run_at": run_at,
        "id": id,
    }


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
        self._claim = self._queries.variant("claim", optional=with_times)
        self._claim_merged = self._queries.variant("claim_merged", optional=with_times)
        self._claim_partitions = self._queries.variant("claim_partitions", optional=with_times)
        self._claim_sweep = self._queries.variant("claim_sweep", optional=with_times)
        self._fixed = {"worker": worker, "lease": int(lease_ms * 1000), "batch": WOKEN_PER_SCAN}
        self._types: dict[str, list[str]] = {}
        for queue, type in routes:
            self._types.setdefault(queue, []).append(type)
        self._types_json = {queue: to_json(types).decode() for queue, types in self._types.items()}
        self.scan_heads = HeadScanner(db, routes, worker).scan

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
        """`room` is how many more may start, for each type whose limits are locked."""
        params: dict[str, Any] = {"queue": claim.queue, "count": claim.wanted, **self._fixed}
        if (merge := claim.merge) is None:
            [partition] = claim.partitions
            params["count"] = min(room.get(partition.type, claim.wanted), claim.wanted)
            return self._claim, params | _range(partition)
        partitions, bands = list(claim.partitions), [1] if merge.looks_above else []
        locked = {p.type: room[p.type] for p in partitions if p.type in room}
        params["rooms"] = {**merge.rooms, **locked}
        if merge.is_sweep and self._claim_sweep.sql:
            return self._claim_sweep, params | {"partitions": list(map(_range, partitions))}
        if merge.looks_above and claim.level < 0:
            bands.append(-1)
            networks = range(merge.online + 1)
            partitions += [Partition(type, n, 0) for type in self._types[claim.queue] for n in networks]
        reads_all = claim.level >= 0 and len(partitions) <= merge.reach.breadth
        is_plain = merge.is_plain and reads_all and not locked and self._claim_partitions.sql
        return self._claim_partitions if is_plain else self._claim_merged, params | {
            "partitions": list(map(_range, partitions)),
            "types": self._types_json[claim.queue],
            "bands": bands,
            "level": claim.level,
            "online": merge.online,
            "strict": merge.is_strict,
            "reads_all": reads_all,
            **merge.reach._asdict(),
        }
