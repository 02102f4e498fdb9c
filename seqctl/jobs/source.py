"""Job queues as a source of work."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import cast

from seqctl.db.queries import Rows, Statement
from seqctl.errors import NonRetryableError, StoreError
from seqctl.job import Job
from seqctl.jobs.claims import Claim, Claims, in_order
from seqctl.jobs.maintenance import Maintenance
from seqctl.jobs.planner import Planner
from seqctl.jobs.store import SUSPECT_FROM, JobStore, TypeLimits, keys_of
from seqctl.work import Exchange, Handler, Work


class JobSource:
    """`recheck` brings `is_online` up to date, and may block."""

    def __init__(
        self,
        shared: JobStore,
        handlers: Sequence[Handler],
        slots: Mapping[str, int],
        worker: str,
        is_online: Callable[[], bool],
        upkeep: Callable[[JobStore], Maintenance],
        recheck: Callable[[], None] | None = None,
    ) -> None:
        self.label = shared.db.label
        self.handlers = handlers
        self.slots = slots
        self.is_online = is_online
        self._recheck = recheck
        self._shared = shared
        self._store = JobStore(shared.db.separate(), shared.events)
        self._wakeups = self._store.db.listen("seqctl_jobs")
        self._lease_ms = handlers[0].lease_ms
        self._claims = Claims(self._store, worker, self._lease_ms)
        self._upkeep = upkeep(self._store)
        self._by_type = {handler.name: handler for handler in handlers}
        self._queue_of = {handler.name: handler.queue for handler in handlers}
        self._outlook = Planner(self._store, self._queue_of)
        self._declared = False
        self._may_put_off_upkeep = False

    def exchange(self, finished: Sequence[Work], wanted: Mapping[str, int]) -> Exchange:
        try:
            return self._exchange(cast(Sequence[Job], finished), wanted)
        except StoreError:
            self._upkeep.store_failed()
            self.refresh()
            raise

    def _exchange(self, finished: Sequence[Job], wanted: Mapping[str, int]) -> Exchange:
        outlook = self._outlook
        if not self._declared:
            self._declare()
        hints = self._wakeups.take()
        # A job that has just arrived goes first, but not twice running: wake-ups may never stop.
        put_off = self._may_put_off_upkeep and hints and not finished
        self._may_put_off_upkeep = not put_off
        if not put_off and self._upkeep.run(self._queue_of):
            outlook.forget()
        if self._recheck:
            self._excuse_offline(finished, self._recheck)
        outlook.update(hints, idle=not finished, claiming=bool(wanted))
        if outlook.inbox:
            self._admit()
        outlook.online = self.is_online()
        outlook.anticipate(finished)
        claims = outlook.plan(wanted)
        limited = outlook.limited and any(ln.type in outlook.limited for c in claims for ln in c.lines)
        refused, elected, batches = self._settle(finished, [] if limited else claims)
        if limited:
            try:
                batches, blocked = self._claims.within_limits(claims, outlook.limited)
                outlook.blocked |= blocked
            except StoreError:  # the outcomes are written and must be reported; the next exchange will raise
                if not finished:
                    raise
        claimed = self._receive(claims, batches)
        if elected:
            outlook.elected(elected, claimed)
        suspects = [job for job in claimed if job.interruptions >= SUSPECT_FROM]
        return Exchange(claimed, refused, suspects, outlook.wait_s(wanted))

    def _declare(self) -> None:
        known = self._store.types()
        for type, handler in self._by_type.items():
            given = handler.options
            limits = TypeLimits(handler.queue, given.get("concurrency"), given.get("rate"), handler.backoff)
            if type not in known or known[type][:4] != limits[:4]:
                self._store.declare(type, limits)
        if rehomed := {
            t: queue for t, queue in self._queue_of.items() if t not in known or known[t].queue != queue
        }:
            self._store.adopt_strays(rehomed, thorough=True)
        self._declared = True

    def _excuse_offline(self, finished: Sequence[Job], recheck: Callable[[], None]) -> None:
        """A failure is often the first sign that the network has gone, so look before counting it."""
        for job in finished:
            outcome = job.outcome
            counted = outcome.kind in ("retry", "failed")
            if counted and job.requires_network and not isinstance(outcome.exception, NonRetryableError):
                recheck()
                if not self.is_online():
                    job.outcome = outcome._replace(kind="offline", delay_ms=0)

    def _admit(self) -> None:
        """Give new keyed jobs their turn before the next claim is planned, or later jobs would overtake them."""
        store, inbox = self._store, self._outlook.inbox
        keys = set(inbox.values())
        admit = (
            store.queries("admit", queue=queue, ids=[id for id, key in inbox.items() if key[0] == queue])
            for queue in {queue for queue, _ in keys}
        )
        self._outlook.elected(store.db.run(*store.keyed(keys, *admit))[-1], ())
        inbox.clear()

    def _settle(
        self, finished: Sequence[Job], claims: Sequence[Claim]
    ) -> tuple[list[Job], Rows, list[list[Job]]]:
        """One round trip: write the outcomes, pass on the order keys, and claim.

        Returns the jobs whose outcome was refused, the elected, and the jobs of each claim.
        """
        store, keys = self._store, keys_of(finished)
        settling = store.settling(finished)
        before: list[Statement] = [self._claims.allow] if claims else []
        changes = store.keyed(keys, *settling, only_holders=True)
        if not changes and not claims:
            return [], [], []
        results = store.db.run(*before, *changes, *(self._claims.statement(claim, {}) for claim in claims))
        del results[: len(before)]
        written = results[bool(keys) :][: len(settling)]
        refused: list[Job] = []
        if sum(map(len, written)) < len(finished):
            changed = {row[0] for rows in written for row in rows}
            refused = [job for job in finished if job.id not in changed]
            finished = [job for job in finished if job.id in changed]
        store.events.emit_settled(finished)
        elected = results[len(changes) - 1] if keys else []
        return refused, elected, [in_order(rows) for rows in results[len(changes) :]]

    def _receive(self, claims: Sequence[Claim], batches: Sequence[list[Job]]) -> list[Job]:
        claimed: list[Job] = []
        for claim, jobs in zip(claims, batches, strict=False):
            self._outlook.claimed(claim, jobs)
            claimed += jobs
        by_type = self._by_type
        for job in claimed:
            job.handler, job.home = by_type[job.type], self
        return claimed

    def is_limited(self, type: str) -> bool:
        return bool(self._outlook.limited.get(type))

    def note_detached(self, job: Job) -> None:
        """Write the external id at once: the outside system may call back before the handler returns."""
        with suppress(StoreError):  # settling writes it too
            values = {"id": int(job.id), "token": job.token, "external_id": job.external_id}
            self._shared.db.run(self._shared.queries("note_detached", **values))

    def renew(self, held: Sequence[Work]) -> Sequence[Work]:
        kept = self._shared.renew(cast(Sequence[Job], held), self._lease_ms)
        return [work for work in held if work.id not in kept]

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        self._wakeups.wait(wake_fd, timeout_s)

    def refresh(self) -> None:
        self._outlook.forget()
        self._upkeep.refresh()
        self._may_put_off_upkeep = False

    def has_work(self) -> bool:
        if self.next_due_at() is not None:
            return True
        queues = [queue for queue in self.slots if queue not in self._outlook.paused]
        if self._store.db.rows(self._store.queries("has_work", queues=queues, types=list(self._by_type))):
            return True
        self._outlook.survey()  # what another worker held a moment ago may be waiting again by now
        return bool(self._outlook.inbox) or self.next_due_at() is not None

    def next_due_at(self) -> int | None:
        return self._outlook.next_due_at(self.slots)

    def close(self) -> None:
        self._store.db.close()
