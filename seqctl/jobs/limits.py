"""Claiming within the concurrency and rate limits of types, across all workers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.db.parameters import to_json
from seqctl.jobs.claims import Claims, in_order
from seqctl.jobs.declarations import Limits, count_running, read_limits
from seqctl.jobs.planner import Claim
from seqctl.jobs.row import JobRow
from seqctl.policy import rate

_LOCKED_RETRY_US = 5_000
# A worker that frees a slot claims it again in the same transaction. Others need to look only in case it has stopped.
_FULL_RETRY_US = 200_000
_UNLIMITED = 2**31


class LimitedClaim(NamedTuple):
    rows: list[list[JobRow]]  # for each claim
    blocked: dict[str, int]  # type -> when to try again, for each type that has reached a limit


def claim_within_limits(
    db: Database, claims: Claims, planned: Sequence[Claim], limited: Mapping[str, int | None]
) -> LimitedClaim:
    """One transaction, with the rows of the limited types locked: count, claim, and record the starts."""
    queries = db.queries("jobs")
    types = sorted({partition.type for claim in planned for partition in claim.partitions} & limited.keys())
    with db.transaction() as run:
        _, locked, active, [(now,)] = run(
            claims.lock,
            queries("lock_limits", types=types, worker=claims.worker),
            queries("count_active", types=[type for type in types if limited[type] is not None]),
            db.queries("db")("now"),
        )
        limits = {type: read_limits(*columns) for type, _, *columns in locked}
        apps = {type: app for type, app, *_ in locked}
        running = count_running(active, apps)
        room = {type: _room(limits[type], running[type], now) if type in limits else 0 for type in types}
        has_rates = any(limit.rate for limit in limits.values())
        statements = list(map(claims.statement, planned, _shares(planned, room)))
        rows = [in_order(result) for result in run(*statements, commit=not has_rates)]
        taken = Counter(row.type for batch in rows for row in batch)
        if has_rates:
            records = []
            for type, limit in limits.items():
                if limit.rate and taken[type]:
                    limits[type] = limit._replace(
                        starts=rate.record(limit.starts, limit.rate, now, taken[type])
                    )
                    starts = to_json(limits[type].starts).decode()
                    records.append(queries("record_starts", type=type, app=apps[type], starts=starts))
            run(*records, commit=True)
    return LimitedClaim(rows, {t: _blocked_until(limits.get(t), now) for t in types if taken[t] >= room[t]})


def _shares(planned: Sequence[Claim], room: Mapping[str, int]) -> list[dict[str, int]]:
    """Each claim's part of each type's room. A worker may serve a type in several queues: the oldest job goes first."""
    shares: list[dict[str, int]] = [{} for _ in planned]
    left = dict(room)
    waiting = [(p.cursor, place, p.type) for place, claim in enumerate(planned) for p in claim.partitions]
    for _, place, type in sorted(waiting):
        if type in left and type not in shares[place]:
            shares[place][type] = min(left[type], planned[place].wanted)
            left[type] -= shares[place][type]
    return shares


def _room(limits: Limits, running: int, now: int) -> int:
    by_concurrency = limits.concurrency - running if limits.concurrency else _UNLIMITED
    by_rate = rate.room(limits.starts, limits.rate, now) if limits.rate else _UNLIMITED
    return max(0, min(by_concurrency, by_rate))


def _blocked_until(limits: Limits | None, now: int) -> int:
    if limits is None:  # another worker had the type's row locked
        return now + _LOCKED_RETRY_US
    reopens_at = rate.reopens_at(limits.starts, limits.rate, now) if limits.rate else now
    return reopens_at if reopens_at > now else now + _FULL_RETRY_US
