"""Job queues as a source of work."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import cast

from seqctl.db.queries import Rows, Statement
from seqctl.errors import StoreError
from seqctl.jobs.claims import Claim, Claims, in_order
from seqctl.jobs.job import Job
from seqctl.jobs.lines import Line, Lines, best
from seqctl.jobs.store import SUSPECT_FROM, JobStore, TypeLimits, keys_of
from seqctl.jobs.upkeep import Upkeep
from seqctl.policy.outcomes import COMPLETED
from seqctl.policy.pacing import Pacer
from seqctl.work import POLL_S, Exchange, Handler, Work


class JobSource:
    """Surveys the heads of its lines now and then, and in between claims on from where it stopped."""

    def __init__(
        self,
        shared: JobStore,
        handlers: Sequence[Handler],
        slots: Mapping[str, int],
        worker: str,
        is_online: Callable[[], bool],
        upkeep: Callable[[JobStore], Upkeep],
    ) -> None:
        self.label = shared.db.label
        self.handlers = handlers
        self.slots = slots
        self.is_online = is_online
        self._shared = shared
        self._store = JobStore(shared.db.separate(), shared.events)
        self._wakeups = self._store.db.listen("seqctl_jobs")
        self._lease_ms = handlers[0].lease_ms
        self._claims = Claims(self._store, worker, self._lease_ms)
        self._upkeep = upkeep(self._store)
        self._by_type = {handler.name: handler for handler in handlers}
        self._lanes = [(handler.queue, handler.name, network) for handler in handlers for network in (0, 1)]
        self._lines = Lines(slots)
        self._inbox: dict[str, list[str]] = {}  # queue -> order keys with jobs that nobody has looked at
        self._paused: set[str] = set()
        self._limited: dict[str, int | None] = {}  # type -> its concurrency, if it has one
        self._blocked: dict[str, int] = {}  # type -> when its limits allow another start
        self._online = True
        self._pacer = Pacer()
        self._surveyed_at = 0.0
        self._store_time = 0
        self._unsure = True  # something may have changed since the last survey
        self._declared = False

    def _now(self) -> int:
        """The store's time, as near as we know it."""
        clock = self._store.db.clock
        return clock() if clock else self._store_time + int((time.monotonic() - self._surveyed_at) * 1e6)

    def exchange(self, finished: Sequence[Work], wanted: Mapping[str, int]) -> Exchange:
        try:
            return self._exchange(cast(Sequence[Job], finished), wanted)
        except StoreError:
            self._upkeep.store_failed()
            self.refresh()
            raise

    def _exchange(self, finished: Sequence[Job], wanted: Mapping[str, int]) -> Exchange:
        if not self._declared:
            self._declare()
        if self._upkeep.run():
            self._unsure = True
        named = self._take_hints()
        now = time.monotonic()
        just_woken = named and not finished and now < self._surveyed_at + POLL_S
        if wanted and not just_woken and now >= self._survey_at():
            self._survey()
        self._online = self.is_online()
        self._anticipate(finished)
        claims = self._plan(wanted)
        limited = bool(self._limited) and any(ln.type in self._limited for c in claims for ln in c.lines)
        refused, batches = self._settle(finished, [] if limited else claims)
        if limited:
            try:
                batches, blocked = self._claims.within_limits(claims, self._limited)
                self._blocked |= blocked
            except StoreError:  # the outcomes are written and must be reported; the next exchange will raise
                if not finished:
                    raise
                claims = []
        claimed = self._receive(claims, batches)
        suspects = [job for job in claimed if job.interruptions >= SUSPECT_FROM]
        return Exchange(claimed, refused, suspects, self._wait_s(wanted))

    def _declare(self) -> None:
        known = self._store.types()
        for type, handler in self._by_type.items():
            given = handler.options
            limits = TypeLimits(handler.queue, given.get("concurrency"), given.get("rate"), handler.backoff)
            self._store.declare(type, limits, known.get(type))
        self._declared = True

    def _take_hints(self) -> bool:
        """Returns whether wake-ups came, and each named its line."""
        named = unnamed = False
        for hint in self._wakeups.take():
            try:
                priority, network, type, queue = hint.split("\t")
                if type in self._by_type and self._by_type[type].queue == queue:
                    self._lines.expect(queue, type, int(network), int(priority))
                    named = True
            except ValueError:
                unnamed = True
        self._unsure |= named or unnamed
        return named and not unnamed

    def _survey_at(self) -> float:
        if self._unsure:
            return self._pacer.next_at(eager=True)
        return self._pacer.next_at()

    def _survey(self) -> None:
        queries, began = self._store.queries, time.monotonic()
        inboxes = (queries("inbox", queue=queue) for queue in self.slots)
        facts, *keys, heads = self._store.db.run(
            queries("surroundings"), *inboxes, queries("survey", lanes=self._lanes)
        )
        self._surveyed_at = time.monotonic()
        self._pacer.ran(began, self._surveyed_at)
        self._store_time = next(int(name) for what, name, _ in facts if what == "now")
        self._paused = {name for what, name, _ in facts if what == "paused"}
        self._limited = {name: detail and int(detail) for what, name, detail in facts if what == "limited"}
        self._inbox = {q: [key for (key,) in rows] for q, rows in zip(self.slots, keys, strict=True) if rows}
        self._lines.replace(heads, self._store_time)
        self._unsure = bool(self._inbox)

    def _anticipate(self, finished: Sequence[Job]) -> None:
        """Settling frees a type's slot, and puts jobs in line behind the cursor: let this claim take them."""
        for job in finished:
            if job.order_key is not None or job.outcome is not COMPLETED:
                position = (job.run_at, int(job.id))
                self._lines.expect(job.queue, job.type, job.requires_network, job.priority, position)
                self._unsure = True
        for type in self._blocked.keys() & {job.type for job in finished} if self._blocked else ():
            if self._limited.get(type):
                del self._blocked[type]

    def _waiting(self, queue: str) -> list[Line]:
        if queue in self._paused:
            return []
        return self._lines.waiting(queue, lambda line: self._online or not line.network)

    def _due_at(self, line: Line) -> int:
        return max(line.due_at or 0, self._blocked.get(line.type, 0))

    def _plan(self, wanted: Mapping[str, int]) -> list[Claim]:
        now = self._now()
        due = {
            queue: [line for line in self._waiting(queue) if self._due_at(line) <= now] for queue in wanted
        }
        return [
            Claim(q, wanted[q], best(lines, self._limited.__contains__)) for q, lines in due.items() if lines
        ]

    def _settle(self, finished: Sequence[Job], claims: Sequence[Claim]) -> tuple[list[Job], list[list[Job]]]:
        """One round trip: write the outcomes, pass on the order keys, and claim."""
        store = self._store
        keys = keys_of(finished) | {(queue, key) for queue, names in self._inbox.items() for key in names}
        settling = store.settling(finished)
        admitting = [
            store.queries("admit", queue=queue, admitted=names) for queue, names in self._inbox.items()
        ]
        before: list[Statement] = [self._claims.allow] if claims else []
        changes = store.keyed(keys, *settling, *admitting)
        if not changes and not claims:
            return [], []
        results = store.db.run(*before, *changes, *(self._claims.statement(claim, {}) for claim in claims))
        del results[: len(before)]
        self._inbox = {}
        if keys:
            self._expect_elected(results[len(changes) - 1])
        written = results[bool(keys) :][: len(settling)]
        refused: list[Job] = []
        if sum(map(len, written)) < len(finished):
            changed = {row[0] for rows in written for row in rows}
            refused = [job for job in finished if job.id not in changed]
            finished = [job for job in finished if job.id in changed]
        store.events.emit_settled(finished)
        return refused, [in_order(rows) for rows in results[len(changes) :]]

    def _expect_elected(self, elected: Rows) -> None:
        for queue, type, network, priority, run_at, id in elected:
            if type in self._by_type and self._by_type[type].queue == queue:
                self._lines.expect(queue, type, network, priority, (run_at, id))

    def _receive(self, claims: Sequence[Claim], batches: Sequence[list[Job]]) -> list[Job]:
        claimed: list[Job] = []
        for claim, jobs in zip(claims, batches, strict=False):
            self._lines.advance(claim.queue, jobs)
            if len(jobs) < claim.wanted:
                now = self._now()
                for line in claim.lines:
                    if self._blocked.get(line.type, 0) <= now:
                        line.due_at = None
                self._unsure = True
            claimed += jobs
        by_type = self._by_type
        for job in claimed:
            job.handler, job.home = by_type[job.type], self
        return claimed

    def _wait_s(self, wanted: Mapping[str, int]) -> float | None:
        now = self._now()
        waits = [(self._due_at(line) - now) / 1e6 for queue in wanted for line in self._waiting(queue)]
        if wanted and self._unsure:
            waits.append(self._survey_at() - time.monotonic())
        return max(0.0, min(waits)) if waits else None

    def is_limited(self, type: str) -> bool:
        return bool(self._limited.get(type))

    def note_detached(self, job: Job) -> None:
        """Write the external id at once: the outside system may call back before the handler returns."""
        with suppress(StoreError):  # settling writes it too
            values = {"id": int(job.id), "token": job.token, "external_id": job.external_id}
            self._shared.db.run(self._shared.queries("note_detached", **values))

    def renew(self, held: Sequence[Work]) -> Sequence[Work]:
        kept = self._shared.renew(cast(Sequence[Job], held), self._lease_ms)
        return [work for work in held if work.id not in kept]

    def wait(self, bell: int, timeout_s: float) -> None:
        self._wakeups.wait(bell, timeout_s)

    def refresh(self) -> None:
        self._unsure, self._surveyed_at = True, 0.0
        self._pacer.reset()
        self._upkeep.refresh()

    def has_work(self) -> bool:
        queues = [queue for queue in self.slots if queue not in self._paused]
        if any(map(self._waiting, queues)):
            return True
        if self._store.db.rows(self._store.queries("has_work", queues=queues, types=list(self._by_type))):
            return True
        self._survey()  # what another worker held a moment ago may be waiting again by now
        return bool(self._inbox) or any(map(self._waiting, queues))

    def next_due_at(self) -> int | None:
        return min(
            (self._due_at(line) for queue in self.slots for line in self._waiting(queue)), default=None
        )

    def close(self) -> None:
        self._store.db.close()
