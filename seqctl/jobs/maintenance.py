"""What every worker does for its queues between claims: lost leases, expiry, strays and retention."""

import time
from collections.abc import Callable, Mapping

from seqctl.jobs.admin_store import JobAdminStore
from seqctl.jobs.store import JobStore
from seqctl.policy.options import Options
from seqctl.policy.pacing import Pacer
from seqctl.policy.text import plural
from seqctl.records import Scope

_EXPIRE_FOR_S = 0.5


class Maintenance:
    def __init__(
        self,
        store: JobStore,
        queues: Mapping[str, Options],
        lease_ms: float,
        warn: Callable[[str, str], None],  # an event, and a line for the log
    ) -> None:
        self._store = store
        self._queues = list(queues)
        self._retention = {
            q: given for q, given in queues.items() if given.keys() & {"max_failed", "failed_ttl_ms"}
        }
        self._lease_s = lease_ms / 1000
        self._warn = warn
        self._pacer = Pacer(at_least_s=0.5)
        self._slow_pacer = Pacer(at_least_s=5)
        self._was_down = False
        self._recover_from = 0.0

    def store_failed(self) -> None:
        self._was_down = True

    def refresh(self) -> None:
        self._pacer.reset()
        self._slow_pacer.reset()

    def run(self, queue_of: Mapping[str, str]) -> bool:
        """Do whatever is due, for a worker with these types. Returns whether any job changed."""
        began = time.monotonic()
        if began < self._pacer.next_at():
            return False
        changed = 0
        # A claim walks over the expired jobs that are left, so do not claim after each batch of them.
        while expired := self._store.expire(self._queues):
            changed += expired
            if time.monotonic() > began + _EXPIRE_FOR_S:
                break
        if changed:
            self._warn("expired", f"dropped {plural(changed, 'job')} whose ttl had ended")
        if self._was_down:
            # Nobody could renew while the store was away, so give them a whole lease to do it.
            self._was_down, self._recover_from = False, time.monotonic() + self._lease_s
        if began >= self._recover_from and (recovered := self._store.recover(self._queues, list(queue_of))):
            failed = sum(job.outcome.kind == "failed" for job in recovered)
            verdict = f"; {failed:,} failed for having been lost too often" if failed else ""
            self._warn("recovered", f"took back {len(recovered):,} of a lost worker's jobs{verdict}")
            changed += len(recovered)
        if not changed:  # otherwise there may be more
            self._pacer.ran(began, time.monotonic())
        if began >= self._slow_pacer.next_at():
            changed += self._store.adopt_strays(queue_of)
            self._drop_old_failures()
            self._slow_pacer.ran(began, time.monotonic())
        return bool(changed)

    def _drop_old_failures(self) -> None:
        for queue, given in self._retention.items():
            ttl = int(given["failed_ttl_ms"] * 1000) if "failed_ttl_ms" in given else None
            old = self._store.queries(
                "past_retention", queue=queue, max_failed=given.get("max_failed"), ttl=ttl
            )
            doomed = Scope([id for (id,) in self._store.db.rows(old)], state="failed")
            sum(JobAdminStore(self._store).remove(doomed))
