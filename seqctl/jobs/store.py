"""The job store's changes of state, for Postgres and SQLite alike. Policy has run before they are called."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import starmap
from typing import Any, NamedTuple, cast

from seqctl.db.database import Database
from seqctl.db.queries import Rows, Statement
from seqctl.errors import LockedError
from seqctl.job import Job
from seqctl.jobs.events import Events, job_of
from seqctl.jobs.record import JobRecord, extend_history
from seqctl.policy import payloads
from seqctl.policy.backoff import Backoff
from seqctl.policy.options import backoff_of, check_all
from seqctl.policy.outcomes import COMPLETED, RELEASED, Outcome, PlainError
from seqctl.policy.rate import Rate, Starts

Key = tuple[str, str]  # (queue, order key)

SUSPECT_FROM = 2  # interruptions after which a job runs alone
GUILTY_AT = 5  # so three of these losses were on its own


class TypeLimits(NamedTuple):
    queue: str
    concurrency: int | None = None
    rate: Rate | None = None
    backoff: Backoff = Backoff()
    starts: Starts = []  # noqa: RUF012


def limits_of(
    queue: str,
    concurrency: int | None,
    most: int | None,
    per_ms: int | None,
    starts: str,
    backoff: str = "{}",
) -> TypeLimits:
    rate = Rate(most, per_ms) if most and per_ms else None
    policy = backoff_of(check_all(payloads.decode(backoff), Backoff._fields))
    return TypeLimits(
        queue, concurrency, rate, policy, [(at, count) for at, count in payloads.decode(starts)]
    )


def keys_of(jobs: Iterable[Job]) -> set[Key]:
    return {(job.queue, job.order_key) for job in jobs if job.order_key is not None}


def _change(job: Job) -> list[Any]:
    """One job's values for the settle query."""
    outcome = job.outcome
    kind = outcome.kind
    counted = kind in ("retry", "failed")
    waiting = "ready" if job.order_key is None else "parked"  # it gives up its turn even to retry
    return [
        job.token,
        kind if kind in ("failed", "detached") else waiting,
        int(counted and job.interruptions < GUILTY_AT),
        int(outcome.delay_ms * 1000) if kind in ("retry", "detached") or outcome.delay_ms else None,
        outcome.error,
        *(extend_history(job.history, job.attempt, outcome) if counted else (None, None)),
        outcome.external_id,
        job.interruptions if kind == "released" else 0,
    ]


class JobStore:
    def __init__(self, db: Database, events: Events) -> None:
        self.db = db
        self.events = events
        self.queries = db.queries("jobs")

    def keyed(
        self, keys: Collection[Key], *changes: Statement, only_holders: bool = False
    ) -> list[Statement]:
        """Changes to jobs with these order keys, made safe: lock, change, elect. The last rows are the elected.

        Changes to `only_holders` put no older job behind a holder, and so need not look for one.
        """
        if not keys:
            return list(changes)
        ordered = sorted(keys)  # neighbours in the indexes
        lock, demote, elect = (self.queries(name, keys=ordered) for name in ("lock_keys", "demote", "elect"))
        return [lock, *changes, *([] if only_holders else [demote]), elect]

    def change(self, keys: Collection[Key], *changes: Statement) -> list[Rows]:
        """Run changes made outside a worker's loop, and wake the workers. Returns the changes' own rows."""
        results = self.db.run(*self.keyed(keys, *changes), self.queries("wake"))
        return results[bool(keys) :][: len(changes)]

    def settling(self, jobs: Sequence[Job]) -> list[Statement]:
        """Statements that write these jobs' outcomes, and return the ids of those whose token still held."""
        done = {job.id: job.token for job in jobs if job.outcome is COMPLETED}
        statements = [self.queries("complete", held=done)] if done else []
        if len(done) < len(jobs):
            batch = {job.id: _change(job) for job in jobs if job.outcome is not COMPLETED}
            statements.append(self.queries("settle", batch=batch))
        return statements

    def settle(self, jobs: Sequence[Job], *first: Statement) -> list[Job]:
        """Write outcomes that no handler of ours produced. Returns the jobs that changed."""
        results = self.change(keys_of(jobs), *first, *self.settling(jobs))
        changed = {row[0] for rows in results[len(first) :] for row in rows}
        settled = [job for job in jobs if job.id in changed]
        self.events.emit_settled(settled)
        return settled

    def renew(self, jobs: Sequence[Job], lease_ms: float) -> set[str]:
        held = {job.id: job.token for job in jobs}
        statements = [self.queries("renew", held=held, lease=int(lease_ms * 1000))]
        if progress := {job.id: [job.unsaved_progress] for job in jobs if job.unsaved_progress is not None}:
            statements.append(self.queries("save_progress", batch=progress, held=held))
        return {id for (id,) in self.db.run(*statements, self.queries("still_held", held=held))[-1]}

    def recover(self, queues: Sequence[str], types: Sequence[str] = ()) -> list[Job]:
        """Take back jobs whose lease ran out. No attempt is used, but a job that keeps being lost fails."""
        jobs = []
        for *columns, worker_was_draining in self.db.rows(self.queries("lost", queues=queues, types=types)):
            job = job_of(JobRecord(*columns))
            job.interruptions += not worker_was_draining
            if job.external_id is not None:
                job.outcome = Outcome("detached", external_id=job.external_id)
            elif job.interruptions >= GUILTY_AT:
                error = PlainError(
                    f"worker lost: it died {GUILTY_AT} times while running this job, "
                    f"the last {GUILTY_AT - SUSPECT_FROM} with nothing else running"
                )
                job.outcome = Outcome("failed", error=str(error), exception=error)
            else:
                job.outcome = RELEASED
            jobs.append(job)
        if not jobs:
            return []
        take_over = self.queries("take_over", held={job.id: job.token for job in jobs})
        for job in jobs:
            job.token = -job.token
        return self.settle(jobs, take_over)

    def expire(self, queues: Sequence[str]) -> int:
        if not (rows := self.db.rows(self.queries("overdue", queues=queues))):
            return 0
        keys = {(queue, key) for _, queue, key in rows if key is not None}
        (gone,) = self.change(keys, self.queries("expire", ids=[row[0] for row in rows]))
        self.events.emit_stored("expired", starmap(JobRecord, gone))
        return len(gone)

    def count_active(self, type: str) -> int:
        """Those that hold a slot, which detached jobs do not."""
        return int(self.db.rows(self.queries("count_active", types=[(type, 1)]))[0][2])

    def first_of_key(self, queue: str, order_key: str) -> int | None:
        """The job that holds an order key, or else the one that will next."""
        ((holder, first),) = self.db.rows(self.queries("key_holder", keys=[(queue, order_key)]))
        return cast(int | None, holder or first)

    def count_ahead(self, job: JobRecord, types: Sequence[str], most: int) -> int:
        """The due jobs of these types that start before this one, up to `most`."""
        not_due = (self.db.now() + 1, 0)
        count, lanes = 0, [(job.queue, type, network) for type in types for network in (0, 1)]
        for queue, type, network, priority, *_ in self.db.rows(self.queries("survey", lanes=lanes)):
            if priority >= job.priority and count < most:
                line = {"queue": queue, "type": type, "network": network, "priority": priority}
                run_at, id = min((job.run_at, job.number), not_due) if priority == job.priority else not_due
                ahead = self.queries("ahead", **line, run_at=run_at, id=id, most=most - count)
                count += self.db.rows(ahead)[0][0]
        return count

    def types(self) -> dict[str, TypeLimits]:
        return {type: limits_of(*rest) for type, *rest in self.db.rows(self.queries("types"))}

    def declare(self, type: str, limits: TypeLimits) -> None:
        """Record a type's queue, limits and retry policy, for every worker and producer."""
        most, per_ms = (limits.rate.max, round(limits.rate.per_ms)) if limits.rate else (None, None)
        backoff = limits.backoff._asdict() | {"delays_ms": limits.backoff.delays_ms or None}
        values = {"concurrency": limits.concurrency, "rate_max": most, "rate_per_ms": per_ms}
        self.db.run(self.queries("declare_type", type=type, queue=limits.queue, backoff=backoff, **values))

    def adopt_strays(self, queue_of: Mapping[str, str], *, thorough: bool = False) -> int:
        """Move pending jobs to their type's queue. Unless `thorough`, it misses those parked behind a key."""
        moved, places = 0, self.queries("stray_queues", homes=list(queue_of.items()), thorough=thorough)
        for type, stray in set(self.db.rows(places)):
            after = 0
            while rows := self.db.rows(self.queries("strays", type=type, queue=stray, after=after)):
                keys = {(stray, key) for _, key in rows if key is not None}
                adopt = self.queries("adopt", ids=[id for id, _ in rows], queue=queue_of[type])
                with suppress(LockedError):  # they wait for the next pass
                    moved += len(self.change(keys, self.queries("impatient"), adopt)[1])
                after = rows[-1][0]
        return moved
