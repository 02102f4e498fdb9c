"""What every worker does for its job queues besides claiming: recovery, expiry, routing, retention and the like."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from seqctl.db.batches import in_batches, in_pages
from seqctl.db.queries import Rows
from seqctl.errors import LockedError
from seqctl.jobs.deploys import WorkerTypes
from seqctl.jobs.moving import Move, join_their_keys
from seqctl.jobs.overruns import recover_failed_overruns
from seqctl.jobs.receipt_retention import ReceiptRetention
from seqctl.jobs.store import JobStore
from seqctl.policy.crashes import after_job_lost
from seqctl.policy.options import Options
from seqctl.policy.outcomes import Outcome
from seqctl.policy.text import plural
from seqctl.settings import UNNAMED
from seqctl.work.row import Settlement
from seqctl.work.source import MaintenanceTask

_OFTEN_S = 0.5
_SELDOM_S = 5
_KEYS_PER_RUN = 2000


def _unrouted(store: JobStore, type: str, app: str, after: int, limit: int) -> Rows:
    return store.db.rows(store.queries("unrouted_jobs", type=type, app=app, after=after, limit=limit))


class JobMaintenance:
    """`store` has connections of its own. `queues` gives the settings of each queue that the worker serves."""

    def __init__(
        self,
        store: JobStore,
        types: WorkerTypes,
        queues: Mapping[str, Options],
        warn: Callable[[str, str], None],  # takes an event and a text for the log
        more_tasks: Sequence[MaintenanceTask] = (),
    ) -> None:
        self._store = store
        self._types = types
        self._queues = queues
        self._warn = warn
        self._more_tasks = more_tasks
        self._checked_keys_to = dict.fromkeys(queues, "")

    def tasks(self, lease_ms: float) -> list[MaintenanceTask]:
        return [
            MaintenanceTask("declarations", self._types.keep_in_force, _OFTEN_S, frees_work=False),
            MaintenanceTask("expiry", self.expire, _OFTEN_S),
            # Nobody can renew a lease while the store is away, so afterwards they get a whole lease to do it.
            MaintenanceTask("recovery", self.recover, _OFTEN_S, wait_after_outage_s=lease_ms / 1000),
            MaintenanceTask("routing", partial(self.route, self._store), _SELDOM_S),
            MaintenanceTask("order keys", self.free_stranded_keys, _SELDOM_S),
            MaintenanceTask("retention", self.drop_old_failures, _SELDOM_S, frees_work=False),
            ReceiptRetention(self._store.db).task(),
            *self._more_tasks,
        ]

    def close(self) -> None:
        self._store.db.close()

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
        types = [record.type for record in self._types.records]
        found = store.db.rows(store.queries("lost_jobs", queues=list(self._queues), types=types))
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
        return recover_failed_overruns(store) or bool(recovered)

    def route(self, store: JobStore) -> bool:
        """Bring in the jobs that were enqueued before any worker had declared their type, and so have no queue yet.

        The poller calls this too, with its own store, so that it never waits for the connection of maintenance.
        """
        moved = 0
        # A producer that has no name cannot say whose job it is, so it goes to the first app with that type.
        queues = {
            (record.type, app): record.queues[0]
            for record in self._types.records
            for app in {record.app, record.former_app, UNNAMED}
            if record.queues[0] != "default" and (app != UNNAMED or record.is_first)
        }
        waiting = store.queries("unrouted_types", types=[{"type": type, "app": app} for type, app in queues])
        for type, app in store.db.rows(waiting) if queues else ():
            # Types that go to one queue move together, so that a key that they share keeps its order.
            queue = queues[type, app]
            move = Move.of_types(
                store, queue, [t for (t, of), q in queues.items() if (of, q) == (app, queue)]
            )
            for page in in_pages(partial(_unrouted, store, type, app)):
                # A caller's open transaction may have one of their dedupe keys. The next pass then tries again.
                with suppress(LockedError):
                    moved += move.batch([id for (id,) in page]).moved
        return bool(moved)

    def keep_keys_together(self, store: JobStore, new_keyed: Mapping[str, Collection[int]]) -> None:
        """For the poller, with its own store, before it admits these jobs, which are by queue."""
        for (queue, other), types in self._types.changing.items():
            if queue in new_keyed:
                join_their_keys(store, list(new_keyed[queue]), types, other)

    def free_stranded_keys(self) -> bool:
        """Elect a holder for keys whose own was deleted by hand. Each run goes on from where the last one stopped."""
        store, more = self._store, False
        for queue, after in self._checked_keys_to.items():
            keys = store.db.rows(store.queries("waiting_keys", queue=queue, after=after, limit=_KEYS_PER_RUN))
            at_end = len(keys) < _KEYS_PER_RUN
            self._checked_keys_to[queue] = "" if at_end else keys[-1][0]
            stranded = {id: key for key, id in keys if id is not None}
            if freed := len(store.admit({queue: stranded})) if stranded else 0:
                self._warn(
                    "recovered", f"freed {plural(freed, 'order key')} whose first job had been deleted"
                )
            more |= bool(freed) or (at_end and bool(after))
        return more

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
