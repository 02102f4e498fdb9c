"""Building claims, and running those that a type's limits apply to."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from seqctl.db.database import to_json
from seqctl.db.queries import Rows, Statement
from seqctl.job import Job
from seqctl.jobs.partitions import Line
from seqctl.jobs.store import JobStore, limits_of
from seqctl.policy import rate

_LOCK_RETRY_US = 5_000
_FULL_RETRY_US = 200_000  # whoever frees a slot claims it at once, so this only covers their shutting down


class Claim(NamedTuple):
    queue: str
    wanted: int
    lines: Sequence[Line]


def in_order(rows: Rows) -> list[Job]:
    """RETURNING promises no order."""
    jobs = list(starmap(Job, rows))
    jobs.sort(key=lambda job: (job.run_at, int(job.id)))
    return jobs


class Claims:
    def __init__(self, store: JobStore, worker: str, lease_ms: float) -> None:
        self._store = store
        self._fixed = {"worker": worker, "lease": int(lease_ms * 1000)}
        self.allow = store.db.queries("db")("allow_claims")

    def statement(self, claim: Claim, room: Mapping[str, int]) -> Statement:
        """`room` caps the types that have limits."""
        queries = self._store.queries
        capped = [line for line in claim.lines if room.get(line.type, claim.wanted) < claim.wanted]
        free = [line for line in claim.lines if line not in capped] if capped else claim.lines
        # Padding to a power of two keeps the number of prepared statements small.
        shape = tuple(1 << (len(part) - 1).bit_length() if part else 0 for part in (capped, free))

        def slots() -> dict[str, object]:
            if sum(shape) == 1:
                return {"picked": queries.text("only_line", i=0)}
            names = ["capped_line"] * shape[0] + ["line"] * shape[1]
            lines = " union all ".join(queries.text(name, i=i) for i, name in enumerate(names))
            return {"picked": queries.text("merged", lines=lines)}

        params: dict[str, Any] = {"queue": claim.queue, "count": claim.wanted, **self._fixed}
        for start, size, part in ((0, shape[0], capped), (shape[0], shape[1], free)):
            for i, line in enumerate([*part, *[Line("", 0, 0)] * (size - len(part))], start):
                params[f"type_{i}"], params[f"network_{i}"] = line.type, line.network
                params[f"priority_{i}"] = line.priority
                params[f"room_{i}"] = min(room.get(line.type, claim.wanted), claim.wanted)
                params[f"run_at_{i}"], params[f"id_{i}"] = line.cursor
        return queries.compose(("claim", shape), "claim", slots), params

    def within_limits(
        self, claims: Sequence[Claim], limited: Mapping[str, int | None]
    ) -> tuple[list[list[Job]], dict[str, int]]:
        """Claim with the limited types' rows locked. Also returns when each type that ran out reopens."""
        queries = self._store.queries
        types = sorted({line.type for claim in claims for line in claim.lines} & limited.keys())
        counted = [(type, int(limited[type] is not None)) for type in types]
        with self._store.db.transaction() as run:
            _, locked, active = run(
                self.allow, queries("lock_limits", types=types), queries("count_active", types=counted)
            )
            now, running = active[0][0], {type: count for _, type, count in active}
            limits = {type: limits_of("", *rest) for type, *rest in locked}
            room = dict.fromkeys(types, 0)
            for type, limit in limits.items():
                by_concurrency = limit.concurrency - running[type] if limit.concurrency else 2**31
                by_rate = rate.room(limit.starts, limit.rate, now) if limit.rate else 2**31
                room[type] = max(0, min(by_concurrency, by_rate))
            rated = {type: limit.rate for type, limit in limits.items() if limit.rate}
            statements = [self.statement(claim, room) for claim in claims]
            jobs = [in_order(rows) for rows in run(*statements, commit=not rated)]
            taken = Counter(job.type for batch in jobs for job in batch)
            starts = {type: limits[type].starts for type in rated}
            if rated:
                used = rated.keys() & taken.keys()
                starts |= {type: rate.record(starts[type], rated[type], now, taken[type]) for type in used}
                logs = (queries("record_starts", type=t, starts=to_json(starts[t]).decode()) for t in used)
                run(*logs, commit=True)
        spent = [type for type in types if taken[type] >= room[type]]
        reopens = {type: rate.reopens_at(starts[type], rated[type], now) for type in spent if type in rated}
        return jobs, {type: _blocked_until(type, now, limits, reopens) for type in spent}


def _blocked_until(type: str, now: int, locked: Collection[str], reopens: Mapping[str, int]) -> int:
    if type not in locked:
        return now + _LOCK_RETRY_US
    return reopens[type] if reopens.get(type, now) > now else now + _FULL_RETRY_US
