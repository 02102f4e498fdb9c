"""What a worker believes about its queues between claims, and so what it should claim next."""

import time
from collections.abc import Iterable, Mapping, Sequence

from seqctl.db.queries import Rows
from seqctl.job import Job
from seqctl.jobs.claims import Claim
from seqctl.jobs.partitions import Line, Lines, best
from seqctl.jobs.store import JobStore, Key
from seqctl.policy.outcomes import COMPLETED
from seqctl.policy.pacing import Pacer
from seqctl.work import POLL_S

INBOX_SIZE = 2000


class Planner:
    """Surveys the heads of the lines now and then; in between, claims go on from where they stopped.

    Every belief is a hint. A claim checks all its conditions again, so a stale one costs only time.
    """

    def __init__(self, store: JobStore, queue_of: Mapping[str, str]) -> None:
        self.inbox: dict[int, Key] = {}  # by id: keyed jobs that nobody has looked at
        self.paused: set[str] = set()
        self.limited: dict[str, int | None] = {}  # type -> its concurrency, if it has one
        self.blocked: dict[str, int] = {}  # type -> when its limits allow another start
        self.online = True
        self.unsure = True  # something may have changed since the last survey
        self._store = store
        self._queue_of = queue_of
        self._queues = list(dict.fromkeys(queue_of.values()))
        self._lanes = [(queue, type, network) for type, queue in queue_of.items() for network in (0, 1)]
        self._lines = Lines(self._queues)
        self._pacer = Pacer()
        self._surveyed_at = 0.0
        self._store_time = 0

    def _now(self) -> int:
        """The store's time, as near as we know it."""
        clock = self._store.db.clock
        return clock() if clock else self._store_time + int((time.monotonic() - self._surveyed_at) * 1e6)

    def update(self, hints: Iterable[str], *, idle: bool, claiming: bool) -> None:
        """Take in wake-ups, and survey if it is time to."""
        named = unnamed = False
        for hint in hints:
            try:
                priority, network, type, queue = hint.split("\t")
                if self._queue_of.get(type) == queue:
                    self._lines.expect(queue, type, int(network), int(priority))
                    named = True
            except ValueError:
                unnamed = True
        self.unsure |= named or unnamed
        if unnamed:  # it may be an urgent job
            self._pacer.hurry()
        now = time.monotonic()
        just_woken = named and not unnamed and idle and now < self._surveyed_at + POLL_S
        if claiming and not just_woken and now >= self._pacer.next_at(eager=self.unsure):
            self.survey()

    def survey(self) -> None:
        queries, began = self._store.queries, time.monotonic()
        inboxes = (queries("inbox", queue=queue, size=INBOX_SIZE) for queue in self._queues)
        facts, *keys, heads = self._store.db.run(
            queries("surroundings"), *inboxes, queries("survey", lanes=self._lanes)
        )
        self._surveyed_at = time.monotonic()
        self._pacer.ran(began, self._surveyed_at)
        self._store_time = next(int(name) for what, name, _ in facts if what == "now")
        self.paused = {name for what, name, _ in facts if what == "paused"}
        self.limited = {name: detail and int(detail) for what, name, detail in facts if what == "limited"}
        self.inbox = {
            id: (queue, key) for queue, rows in zip(self._queues, keys, strict=True) for id, key in rows
        }
        self._lines.replace(heads, self._store_time)
        self.unsure = bool(self.inbox)
        if any(len(rows) == INBOX_SIZE for rows in keys):  # there is more behind these
            self._pacer.reset()

    def forget(self) -> None:
        self.unsure, self._surveyed_at = True, 0.0
        self.blocked.clear()
        self._pacer.reset()

    def anticipate(self, finished: Sequence[Job]) -> None:
        """Settling frees a type's slot, and puts jobs in line behind the cursor: let this claim take them."""
        for job in finished:
            if job.order_key is not None or job.outcome is not COMPLETED:
                position = (job.run_at, int(job.id))
                self._lines.expect(job.queue, job.type, job.requires_network, job.priority, position)
                self.unsure = True
        for type in self.blocked.keys() & {job.type for job in finished} if self.blocked else ():
            if self.limited.get(type):
                del self.blocked[type]

    def _waiting(self, queue: str) -> list[Line]:
        if queue in self.paused:
            return []
        return self._lines.waiting(queue, lambda line: self.online or not line.network)

    def _due_at(self, line: Line) -> int:
        return max(line.due_at or 0, self.blocked.get(line.type, 0))

    def plan(self, wanted: Mapping[str, int]) -> list[Claim]:
        now = self._now()
        due = {
            queue: [line for line in self._waiting(queue) if self._due_at(line) <= now] for queue in wanted
        }
        return [
            Claim(q, wanted[q], best(lines, self.limited.__contains__)) for q, lines in due.items() if lines
        ]

    def claimed(self, claim: Claim, jobs: Sequence[Job]) -> None:
        self._lines.advance(claim.queue, jobs)
        if len(jobs) < claim.wanted:
            now = self._now()
            for line in claim.lines:
                if self.blocked.get(line.type, 0) <= now:
                    line.due_at = None
            self.unsure = True

    def elected(self, rows: Rows, claimed: Sequence[Job]) -> None:
        """Call it after `claimed`, which may have moved a cursor past a job whose turn has just come."""
        taken = {job.id for job in claimed}
        for queue, type, network, priority, run_at, id in rows:
            if str(id) not in taken and self._queue_of.get(type) == queue:
                self._lines.expect(queue, type, network, priority, (run_at, id))

    def next_due_at(self, queues: Iterable[str]) -> int | None:
        return min((self._due_at(line) for queue in queues for line in self._waiting(queue)), default=None)

    def wait_s(self, wanted: Mapping[str, int]) -> float | None:
        due_at = self.next_due_at(wanted)
        waits = [] if due_at is None else [(due_at - self._now()) / 1e6]
        if wanted and self.unsure:
            waits.append(self._pacer.next_at(eager=True) - time.monotonic())
        return max(0.0, min(waits)) if waits else None
