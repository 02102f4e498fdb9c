"""Job queues as a source of work."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import cast

from seqctl.db.identity import read_identity
from seqctl.db.notifications import JOBS_CHANNEL
from seqctl.errors import StoreError, UnreachableError
from seqctl.jobs import overruns
from seqctl.jobs.attempt import JobAttempt, Services
from seqctl.jobs.claims import Claims, in_order
from seqctl.jobs.limits import claim_within_limits
from seqctl.jobs.maintenance import JobMaintenance
from seqctl.jobs.network import Network
from seqctl.jobs.partitions import Route
from seqctl.jobs.planner import Claim, Planner
from seqctl.jobs.row import JobRow
from seqctl.jobs.store import JobStore
from seqctl.policy.crashes import POISON_CANDIDATE_FROM
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.work.source import MaintenanceTask, Poll


class JobSource:
    """The poller gets a connection of its own. Leases are renewed through `shared`.

    There is a handler for each type in each queue where the worker serves it.
    """

    def __init__(
        self,
        shared: JobStore,
        handlers: Sequence[Handler],
        slots: Mapping[str, int],
        maintenance: JobMaintenance,
        worker_id: str,
        network: Network,
    ) -> None:
        served, lease_ms = [Route(handler.queue, handler.name) for handler in handlers], handlers[0].lease_ms
        self.label = shared.db.label
        self.handlers = handlers
        self.slots = slots
        self.maintenance: Sequence[MaintenanceTask] = maintenance.tasks(lease_ms)
        self._shared = shared
        self._store = JobStore(shared.db.separate(), shared.events)
        self._maintenance = maintenance
        self._wakeups = self._store.db.listen(JOBS_CHANNEL, slots)
        sends_keys = any("http" in handler.options for handler in handlers)
        self._claims = Claims(self._store.db, served, worker_id, lease_ms, with_times=sends_keys)
        self._planner = Planner(served, shared.db.clock)
        self._network = network
        self._by_queue = {queue: {h.name: h for h in handlers if h.queue == queue} for queue in slots}
        self._services: Services | None = None  # set before the first claim

    def settle_and_claim(self, finished: Sequence[Attempt], wanted: Mapping[str, int]) -> Poll:
        try:
            return self._settle_and_claim(cast(Sequence[JobAttempt], finished), wanted)
        except StoreError:
            self.refresh()
            raise

    def _settle_and_claim(self, finished: Sequence[JobAttempt], wanted: Mapping[str, int]) -> Poll:
        planner, services = self._planner, self._services or self._start()
        if self._network.can_recheck:
            self._excuse_offline(finished)
        if planner.needs_scan(self._wakeups.take(), idle=not finished) and wanted:
            self._scan_heads()
        online = self._network.is_online()
        planner.settling(finished)
        claims = planner.plan(wanted, online=online)
        if claims and not planner.is_limited(claims):
            statements = [self._claims.statement(claim, {}) for claim in claims]
            settled = self._store.settle(finished, after=[self._claims.lock, *statements])
            _, *claimed_rows = settled.rows_after
            batches = list(map(in_order, claimed_rows))
        else:
            settled = self._store.settle(finished)
            batches = self._claim_within_limits(claims, just_settled=bool(finished)) if claims else []
        rows: list[JobRow] = []
        for claim, batch in zip(claims, batches, strict=False):
            planner.claimed(claim, batch)
            rows += batch
        if settled.elected:
            planner.elected(settled.elected, rows)
        handlers = self._by_queue
        claimed = [
            JobAttempt(row=row, handler=handlers[row.queue][row.type], services=services) for row in rows
        ]
        candidates = [attempt for attempt in claimed if attempt.row.interruptions >= POISON_CANDIDATE_FROM]
        refused = cast(Sequence[Attempt], settled.refused)
        return Poll(claimed, refused, candidates, planner.wait_s(wanted, online=online))

    def _start(self) -> Services:
        """Bring in the unrouted jobs before the first claim, or later jobs of their keys would overtake them."""
        try:
            self._maintenance.route(self._store)
        except UnreachableError:
            raise
        except StoreError:
            pass  # maintenance tries again and reports the refusal, and other work must go on
        self._services = Services(
            self._store.events,
            read_identity(self._store.db),
            self._network.is_online,
            lambda type: bool(self._planner.scan.limited.get(type)),
            self._save_external_id,
            self._shared.give_up_dedupe_key,
        )
        return self._services

    def _excuse_offline(self, finished: Sequence[JobAttempt]) -> None:
        """A failure is often the first sign that the network has gone, so look before counting it."""
        for attempt in finished:
            if attempt.may_have_failed_offline and not self._network.is_online_now():
                attempt.excuse_offline()

    def _scan_heads(self) -> None:
        began = time.monotonic()
        scan = self._claims.scan_heads()
        self._planner.scanned(scan, began)
        # Elect the holders of new keys before the next claim is planned, or later jobs would overtake them.
        if scan.new_keyed:
            self._maintenance.keep_keys_together(self._store, scan.new_keyed)
            self._planner.elected(self._store.admit(scan.new_keyed))

    def _claim_within_limits(self, claims: Sequence[Claim], *, just_settled: bool) -> list[list[JobRow]]:
        """With `just_settled`, an error is swallowed, or the poller would write the same outcomes again."""
        try:
            claimed = claim_within_limits(self._store.db, self._claims, claims, self._planner.scan.limited)
        except StoreError:
            if just_settled:
                return []  # if the error lasts, the next poll raises it
            raise
        self._planner.block(claimed.blocked)
        return claimed.rows

    def _save_external_id(self, row: JobRow, external_id: str) -> None:
        """Store it now, because the outside system may call back before the handler returns."""
        with suppress(StoreError):  # settling writes it too
            self._shared.save_external_id(row, external_id)

    def record_timeouts(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        jobs = cast(Sequence[JobAttempt], attempts)
        if self._network.can_recheck:
            self._excuse_offline(jobs)
        return overruns.record_timeouts(self._store, jobs)

    def end_overruns(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        self.refresh()  # these jobs, and the next of their order keys, are about to become ready
        return overruns.end_overruns(self._store, cast(Sequence[JobAttempt], attempts))

    def renew(self, held: Sequence[Attempt]) -> Sequence[Attempt]:
        jobs = cast(Sequence[JobAttempt], held)
        progress = {job.row.id: job.progress for job in jobs if job.progress is not None}
        kept = self._shared.renew(
            {job.row.id: job.row.token for job in jobs}, progress, self.handlers[0].lease_ms
        )
        return [attempt for attempt in held if attempt.row.id not in kept]

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        self._wakeups.wait(wake_fd, timeout_s)

    def refresh(self) -> None:
        self._planner.forget()

    def has_work(self) -> bool:
        queues = [queue for queue in self.slots if queue not in self._planner.scan.paused]
        return self._claims.any_left(queues, online=self._network.is_online())

    def next_due_at(self) -> int | None:
        return self._planner.next_due_at(self.slots, online=self._network.is_online())

    def close(self) -> None:
        self._store.db.close()
        self._maintenance.close()
