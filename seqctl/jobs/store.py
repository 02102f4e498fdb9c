"""A job's changes of state, for Postgres and SQLite alike. Policy has decided before these are called."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, starmap
from typing import Any, NamedTuple

import msgspec

from seqctl.db.database import Database
from seqctl.db.queries import Rows, Statement
from seqctl.errors import LockedError
from seqctl.jobs.declarations import JobTypes
from seqctl.jobs.endings import Endings
from seqctl.jobs.events import Events
from seqctl.jobs.history import extend_history
from seqctl.jobs.partitions import Head
from seqctl.jobs.record import FINISHED
from seqctl.jobs.row import PENDING, JobRow
from seqctl.policy.crashes import WorkerLostError, stays_candidate
from seqctl.policy.outcomes import Outcome
from seqctl.work.row import Settlement

EXPIRED = Outcome("expired")
REMOVED = Outcome("removed")

_ROWS_WITH_PAYLOADS = 32  # read at once, since each may have 1 MiB
_SEIZED = -1  # the token that the statement `seize` gives a job
_LOCKED_WAIT_S = 8
_LOCKED_RETRY_S = 0.6


class OrderKey(msgspec.Struct, frozen=True, order=True, gc=False):
    queue: str
    key: str


class Settled(NamedTuple):
    refused: Sequence[Settlement]  # their token no longer held, so nothing was written
    elected: list[Head]  # the jobs that now hold the order keys that came free
    rows_after: list[Rows]  # of the statements that were given as `after`


def order_keys_of(rows: Iterable[JobRow]) -> set[OrderKey]:
    return {OrderKey(row.queue, row.order_key) for row in rows if row.order_key is not None}


def _change(row: JobRow, outcome: Outcome) -> dict[str, Any]:
    """One job's fields for the statement `settle`."""
    kind = outcome.kind
    is_failure = kind in ("retry", "failed")
    before, after = extend_history(row.history, row.attempt, outcome) if is_failure else (None, None)
    pending = "ready" if row.order_key is None else "parked"  # a keyed job stands for election again
    return {
        "token": row.token,
        "state": kind if kind in ("failed", "detached") else pending,
        "attempts_used": int(is_failure and not isinstance(outcome.exception, WorkerLostError)),
        "delay": int(outcome.delay_ms * 1000) if kind in ("retry", "detached") or outcome.delay_ms else None,
        "error": outcome.error,
        "history_before": before,
        "history_after": after,
        "external_id": outcome.external_id,
        "interruptions": row.interruptions if stays_candidate(outcome) else 0,
    }


class JobStore:
    def __init__(self, db: Database, events: Events) -> None:
        self.db = db
        self.events = events
        self.queries = db.queries("jobs")
        self.types = JobTypes(db)
        self._endings = Endings(self.queries, self.types)

    def settle(
        self,
        settlements: Sequence[Settlement],
        *,
        before: Sequence[Statement] = (),
        after: Sequence[Statement] = (),
    ) -> Settled:
        """Write outcomes and receipts, pass on the order keys, and tell listeners: the one step by which a job ends.

        Handlers' outcomes, recovery, expiry and removal all come through here. It is one transaction and one round
        trip, which `before` and `after` join. Order keys are locked first, and rows only then, or it could deadlock.
        """
        ending: list[Settlement] = []
        changing: dict[str, dict[str, Any]] = {}
        keys = set()
        for settlement in settlements:
            row: JobRow = settlement.row  # type: ignore[assignment]  # cast() would be a call for each job
            if settlement.outcome.kind in FINISHED:
                ending.append(settlement)
            else:
                changing[row.id] = _change(row, settlement.outcome)
            if row.order_key is not None:
                keys.add(OrderKey(row.queue, row.order_key))
        writes = self._endings.statements(ending) if ending else []
        if changing:
            writes.append(self.queries("settle", ids=changing.keys(), changes=changing))
            if any(change["state"] == "failed" for change in changing.values()):
                before = [*before, self.queries("wake_waiters")]
        lock, elect = (self._for_keys(keys, "lock_keys"), self._for_keys(keys, "elect")) if keys else ((), ())
        _, _, written, elected, rows_after = self.db.run_groups(lock, before, writes, elect, after)
        refused: list[Settlement] = []
        ids = ",".join(chain.from_iterable(chain.from_iterable(written)))  # a row may hold several
        if ids.count(",") + bool(ids) < len(settlements):
            changed = set(ids.split(","))
            refused = [settlement for settlement in settlements if settlement.row.id not in changed]
            settlements = [settlement for settlement in settlements if settlement.row.id in changed]
        self.events.emit_settled(settlements)
        return Settled(refused, [Head(*row) for rows in elected for row in rows], rows_after)

    def settle_and_wake(self, settlements: Sequence[Settlement], *before: Statement) -> list[Settlement]:
        """Settle from outside a worker's poller, and wake the workers. Returns the settlements that were written."""
        if not settlements:
            return []
        refused = set(self.settle(settlements, before=before, after=[self.queries("wake_workers")]).refused)
        return [settlement for settlement in settlements if settlement not in refused]

    def expire(self, ids: Sequence[int]) -> int:
        """Delete these pending jobs, whose ttl has ended. Returns how many."""
        timeout = self.queries("short_lock_timeout")
        return sum(
            len(self.settle_and_wake([Settlement(row, EXPIRED) for row in rows], timeout))
            for rows in self.rows_to_end(ids, PENDING, EXPIRED.kind)
        )

    def remove(self, ids: Sequence[int], states: Sequence[str]) -> int:
        """Delete those of these jobs that are in one of these states. Returns how many."""
        removed = 0
        for rows in self.rows_to_end(ids, states, REMOVED.kind):
            gone = {done.row.id for done in self.settle_and_wake([Settlement(row, REMOVED) for row in rows])}
            changed = [int(row.id) for row in rows if row.id not in gone]
            removed += len(gone) + self._remove_by_force(changed, states)
        return removed

    def _remove_by_force(self, ids: Sequence[int], states: Sequence[str]) -> int:
        """For jobs whose token changed after it was read. One that fails and retries quickly could do so every time."""
        removed = 0
        for rows in self.rows_to_end(ids, states, REMOVED.kind):
            seize = self.queries("seize", ids=[int(row.id) for row in rows], states=states, token=_SEIZED)
            seized = [Settlement(msgspec.structs.replace(row, token=_SEIZED), REMOVED) for row in rows]
            removed += len(self.settle_and_wake(seized, seize))
        return removed

    def rows_to_end(self, ids: Sequence[int], states: Sequence[str], event: str) -> Iterator[list[JobRow]]:
        """Rows to settle, in batches that fit in memory. They have payloads only if a listener will see them."""
        is_heard = event in self.events.listeners
        size = _ROWS_WITH_PAYLOADS if is_heard else max(1, len(ids))
        for start in range(0, len(ids), size):
            yield self.rows(
                ids[start : start + size], states, payload=is_heard, history=event not in FINISHED
            )

    def rows(
        self, ids: Sequence[int], states: Sequence[str], *, payload: bool = True, history: bool = True
    ) -> list[JobRow]:
        """Those of these jobs that are in one of these states, with or without their two large columns."""
        statement = self.queries(
            "job_rows", ids=list(ids), states=states, with_payload=payload, with_history=history
        )
        return list(starmap(JobRow, self.db.rows(statement)))

    def change(
        self,
        keys: Collection[OrderKey],
        statement: Statement,
        *,
        wait: bool = True,
        before: Sequence[Statement] = (),
    ) -> Rows:
        """Run a statement that makes jobs pending or moves them, and wake the workers. Returns its rows.

        `keys` are the order keys of those jobs: each is locked first, and gets the right holder afterwards. A caller's
        open transaction may have one of the rows, or its dedupe key. Workers need the key locks, so we let go of them
        while we wait for that. Without `wait`, it raises `LockedError` after the first short try.
        """
        timeout = [self.queries("short_lock_timeout")] if keys or not wait else []
        election = [*self._for_keys(keys, "demote", "elect"), self.queries("wake_workers")]

        def run() -> Rows:
            _, (rows,), _ = self.db.run_groups(
                self._for_keys(keys, "lock_keys") + timeout + [*before], [statement], election
            )
            return rows

        give_up_at = time.monotonic() + _LOCKED_WAIT_S
        while keys and wait and time.monotonic() < give_up_at:
            with suppress(LockedError):
                return run()
            time.sleep(_LOCKED_RETRY_S)
        return run()

    def admit(self, new_keyed: Mapping[str, Mapping[int, str]]) -> list[Head]:
        """Park new keyed jobs (queue -> id -> key), and hold an election for their keys. Returns the elected."""
        keys = {OrderKey(queue, key) for queue, jobs in new_keyed.items() for key in jobs.values()}
        park = [self.queries("park", queue=queue, ids=list(jobs)) for queue, jobs in new_keyed.items()]
        lock, election = self._for_keys(keys, "lock_keys"), self._for_keys(keys, "demote", "elect")
        _, _, (_, elected) = self.db.run_groups(lock, park, election)
        return list(starmap(Head, elected))

    def _for_keys(self, keys: Collection[OrderKey], *names: str) -> list[Statement]:
        ordered = sorted(keys)  # so that neighbours in the indexes are visited together
        return [self.queries(name, keys=ordered) for name in names] if ordered else []

    def renew(self, tokens: Mapping[str, int], progress: Mapping[str, float], lease_ms: float) -> set[str]:
        """Extend leases and save progress, by id. Returns the ids whose token still holds."""
        held = {"ids": tokens.keys(), "tokens": tokens}
        renew = self.queries("renew", **held, progress=progress or None, lease=int(lease_ms * 1000))
        _, kept = self.db.run(renew, self.queries("still_held", **held))
        return {id for (id,) in kept}

    def save_external_id(self, row: JobRow, external_id: str) -> None:
        self.db.run(
            self.queries("save_external_id", id=int(row.id), token=row.token, external_id=external_id)
        )

    def give_up_dedupe_key(self, row: JobRow) -> bool:
        """Free a running job's dedupe key at once. False if the job is no longer ours, and on SQLite: see the SQL."""
        return bool(self.db.rows(self.queries("give_up_dedupe_key", id=int(row.id), token=row.token)))
