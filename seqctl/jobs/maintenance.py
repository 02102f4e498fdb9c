"""What every worker does for its job queues besides claiming: recovery, expiry, routing and retention."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from seqctl.db.batches import in_batches
from seqctl.errors import LockedError
from seqctl.jobs.store import JobStore, OrderKey
from seqctl.policy.crashes import after_job_lost
from seqctl.policy.options import Options
from seqctl.policy.outcomes import Outcome
from seqctl.policy.text import plural
from seqctl.work.row import Settlement
from seqctl.work.source import MaintenanceTask

_OFTEN_S = 0.5
_SELDOM_S = 5


def route_jobs(store: JobStore, routes: Mapping[str, str], *, thorough: bool = False) -> int:
    """Move pending jobs to their type's queue. Unless `thorough`, it misses those parked behind an order key."""
    moved, queries = 0, store.queries
    for type, queue, wrong_queue in set(
        store.db.rows(queries("unrouted", types=list(routes), thorough=thorough))
    ):
        after = 0
        while queue == routes[type] and (
            rows := store.db.rows(queries("unrouted_jobs", type=type, queue=wrong_queue, after=after))
        ):
            keys = {OrderKey(wrong_queue, key) for _, key in rows if key is not None}
            ids = [id for id, _ in rows]
            # A caller's open transaction may have one of their dedupe keys. The next pass then tries again.
            with suppress(LockedError):
                moved += len(store.change(keys, queries("route", ids=ids, queue=queue), wait=False))
            after = ids[-1]
    return moved


class JobMaintenance:
    """`routes` gives the queue of each type that the worker handles, and `queues` the settings of those queues."""

    def __init__(
        self,
        store: JobStore,
        routes: Mapping[str, str],
        queues: Mapping[str, Options],
        warn: Callable[[str, str], None],  # takes an event and a text for the log
    ) -> None:
        self._store = store
        self._routes = routes
        self._queues = queues
        self._warn = warn

    def tasks(self, lease_ms: float) -> list[MaintenanceTask]:
        return [
            MaintenanceTask("expiry", self.expire, _OFTEN_S),
            # Nobody can renew a lease while the store is away, so afterwards they get a whole lease to do it.
            MaintenanceTask("recovery", self.recover, _OFTEN_S, wait_after_outage_s=lease_ms / 1000),
            MaintenanceTask("routing", self.route, _SELDOM_S),
            MaintenanceTask("retention", self.drop_old_failures, _SELDOM_S, frees_work=False),
        ]

    def expire(self) -> bool:
        """Delete pending jobs whose ttl has ended, for a short while, so that the other tasks get their turn."""
        store, dropped, until = self._store, 0, time.monotonic() + _OFTEN_S
        while time.monotonic() < until:
            ids = [id for (id,) in store.db.rows(store.queries("expired_jobs", queues=list(self._queues)))]
            if not (deleted := store.expire(ids)):
                break
            dropped += deleted
        if dropped:
            self._warn("expired", f"dropped {plural(dropped, 'job')} whose ttl had ended")
        return bool(dropped)

    def recover(self) -> bool:
        """Take back jobs whose lease has ended. No attempt is used, but a job that keeps being lost fails."""
        store = self._store
        found = store.db.rows(store.queries("lost_jobs", queues=list(self._queues), types=list(self._routes)))
        lost = {id: (token, was_stopping) for id, token, was_stopping in found}
        recovered: Counter[str] = Counter()
        for rows in store.rows_to_end(list(lost), ["active"], "failed"):
            tokens, settlements = {}, []
            for row in rows:
                tokens[row.id], was_stopping = lost[int(row.id)]
                interruptions = row.interruptions + (not was_stopping)  # a shutdown is not the job's fault
                detached = row.external_id is not None and Outcome("detached", external_id=row.external_id)
                taken = msgspec.structs.replace(row, token=-tokens[row.id], interruptions=interruptions)
                settlements.append(Settlement(taken, detached or after_job_lost(interruptions)))
            take_over = store.queries("take_over", ids=tokens.keys(), tokens=tokens)
            recovered.update(
                written.outcome.kind for written in store.settle_and_wake(settlements, take_over)
            )
        if recovered:
            failed = recovered["failed"]
            of_those = f"; {failed:,} failed for having been lost too often" if failed else ""
            self._warn("recovered", f"took back {recovered.total():,} of a lost worker's jobs{of_those}")
        return bool(recovered)

    def route(self) -> bool:
        return bool(route_jobs(self._store, self._routes))

    def drop_old_failures(self) -> bool:
        store = self._store
        for queue, given in self._queues.items():
            if given.keys() & {"max_failed", "failed_ttl_ms"}:
                ttl = int(given["failed_ttl_ms"] * 1000) if "failed_ttl_ms" in given else None
                old = store.queries(
                    "past_retention", queue=queue, max_failed=given.get("max_failed"), ttl=ttl
                )
                ids = [id for (id,) in store.db.rows(old)]
                sum(in_batches(ids, lambda batch: store.remove(batch, ["failed"])))
        return False
