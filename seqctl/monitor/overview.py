"""The state of every queue, worker and schedule at one moment. It only reads."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from seqctl.db.pauses import Pause
from seqctl.jobs.admin_store import JobCounts
from seqctl.jobs.row import ACTIVE, PENDING
from seqctl.messages.driver import Counts
from seqctl.monitor.open_sequence import OpenSequence
from seqctl.monitor.recent import Recent, read_recent
from seqctl.monitor.types import TypeStatus, read_types
from seqctl.policy.consumers import BUILT_IN_QUEUES
from seqctl.policy.text import plural
from seqctl.policy.units import format_time
from seqctl.schedules.store import ScheduleRecord, ScheduleStore
from seqctl.stores import Stores
from seqctl.worker.history.counts import Run
from seqctl.worker.registry import Bursts, Slots, WorkerRecord, WorkerRegistry

_OPEN_SEQUENCE_PREFIX = "seq_"
_LONGEST_BURST_GAP_US = 65 * 60_000_000  # an hourly cron job; rarer runs may be by hand
_BURST_LEAVING_US = 5_000_000  # its last outcomes may be written after it has left


@dataclass
class QueueRow:
    """A count that cannot be known is None."""

    queue: str
    kind: Literal["messages", "jobs"]
    depth: int = 0  # ready, delayed and active
    ready: int = 0
    active: int | None = 0
    oldest_ms: int | None = None
    gave_up: int = 0  # dead letters or failed jobs
    pause: Pause | None = None
    retrying: int | None = 0  # those of the ready and delayed whose last attempt failed
    seen_retrying: int = 0  # the same, leaving out what other programs' workers failed
    attempts: int = 0  # that ended in the last few minutes
    failures: int = 0  # among those
    unseen_workers: bool = False  # whether workers that keep no record may take from it
    growing: bool = False  # only a live view can tell
    moving: bool = False  # its backlog was seen to move; only one that looks stuck is watched for that

    @property
    def key(self) -> tuple[str, str]:
        return self.queue, self.kind

    @property
    def delayed(self) -> int | None:
        return None if self.active is None else self.depth - self.ready - self.active

    @property
    def failure_share(self) -> float | None:
        """Of recent attempts. None if there is none on record."""
        return self.failures / self.attempts if self.attempts else None

    def describe(self, count: int, type: str | None = None) -> str:
        """Some of its work, such as `3 jobs of type charge in default`."""
        return f"{plural(count, self.kind[:-1])}{f' of type {type}' if type else ''} in {self.queue}"

    def pause_text(self, now: int) -> str:
        return self.pause.describe(self.queue, now) if self.pause else ""

    def as_json(self) -> dict[str, Any]:
        reason, until = self.pause or (None, None)
        counts = ("depth", "ready", "delayed", "active", "retrying", "oldest_ms", "failure_share")
        return {
            **{name: getattr(self, name) for name in ("queue", "kind", *counts)},
            "dead" if self.kind == "messages" else "failed": self.gave_up,
            "paused": self.pause is not None,
            "pause_reason": reason,
            "paused_until": until and format_time(until),
        }


class Switches(NamedTuple):
    """open-sequence's kill switches, under the names that its endpoints give them. None if they cannot be read."""

    paused: bool | None
    flags: dict[str, bool] | None
    disabled_channels: list[str] | None


@dataclass
class Overview:
    now: int
    queues: list[QueueRow] = field(default_factory=list)
    job_counts: list[JobCounts] = field(default_factory=list)
    workers: list[WorkerRecord] | None = None  # None when the store keeps no record of them
    schedules: list[ScheduleRecord] = field(default_factory=list)
    job_locks: dict[str, int | None] | None = None  # open-sequence's scheduler, where it is installed
    open_sequence: OpenSequence | None = None  # its tables, where it is installed
    switches: Switches = field(default_factory=lambda: Switches(False, {}, []))
    unseen: list[str] = field(default_factory=list)  # what it leaves out, and why
    types: list[TypeStatus] = field(default_factory=list)  # those that any worker has had a handler for
    recent: Recent = field(default_factory=lambda: Recent(0, {}, []))
    bursts: dict[tuple[str, str], Bursts] = field(default_factory=dict)

    def ago(self, ms: float) -> int:
        """The store's time this long ago."""
        return self.now - int(ms * 1000)

    @property
    def live(self) -> list[WorkerRecord]:
        return [worker for worker in self.workers or () if not worker.lost]

    @property
    def working(self) -> list[WorkerRecord]:
        return [worker for worker in self.workers or () if worker.working]

    @property
    def knows_workers(self) -> bool:
        """Whether the number of workers can be trusted: open-sequence's workers leave no record."""
        return self.workers is not None and (self.job_locks is None or bool(self.working))

    def retrying(self, kind: str) -> int:
        return sum(row.seen_retrying for row in self.queues if row.kind == kind)

    def gave_up(self, kind: str) -> int:
        return sum(row.gave_up for row in self.queues if row.kind == kind)

    def slots(self, row: QueueRow) -> list[Slots]:
        """Those that the working workers have for this queue."""
        return [s for worker in self.working for s in worker.report.slots if (s.queue, s.kind) == row.key]

    def runs(self, key: tuple[str, str], name: str | None = None) -> list[Run]:
        """How the attempts have gone for each of this queue's handlers, or for one."""
        return [
            attempts.run
            for series, attempts in self.recent.attempts.items()
            if (series.queue, series.kind) == key and name in (None, series.type)
        ]

    def last_attempt_at(self, key: tuple[str, str], name: str | None = None) -> int:
        """0 if none is on record."""
        return max((run.last_attempt_at for run in self.runs(key, name)), default=0)

    def expected_bursts(self, key: tuple[str, str]) -> Bursts | None:
        """The rhythm of a cron job that starts this queue's workers, until it has missed a turn."""
        bursts = self.bursts.get(key)
        if not bursts or bursts.every > _LONGEST_BURST_GAP_US or self.now > bursts.last_at + 2 * bursts.every:
            return None
        # A later attempt was by a worker that is meant to stay up.
        return None if self.last_attempt_at(key) > bursts.last_at + _BURST_LEAVING_US else bursts

    @property
    def expects_ticks(self) -> bool:
        """Whether such a cron job starts workers that run the schedules."""
        return any(self.expected_bursts(key) for key in self.bursts if key[1] == "schedules")

    def is_served(self, row: QueueRow) -> bool | None:
        """Whether a live worker takes from this queue. None when its workers may be ones that we cannot see."""
        if any(worker.handles(row.kind, row.queue) for worker in self.working):
            return True
        return None if row.unseen_workers else False

    def due_jobs(self, row: QueueRow) -> list[JobCounts]:
        counts = self.job_counts if row.kind == "jobs" else ()
        return [c for c in counts if c.queue == row.queue and c.due and c.stored_state in PENDING]

    def orphans(self, row: QueueRow) -> list[JobCounts]:
        """The due jobs whose type no live worker handles."""
        return [
            c for c in self.due_jobs(row) if not any(w.handles("jobs", c.queue, c.type) for w in self.working)
        ]


def read_overview(
    stores: Stores, only: Collection[str] | None = None, *, in_worker: bool = False
) -> Overview:
    """Messages in memory are left out, unless this is the process that holds them."""
    layout, db = stores.layout(), stores.db
    overview = Overview(stores.now(), unseen=stores.unseen(in_worker=in_worker))
    if db and layout.version:
        overview.job_counts = stores.jobs.counts()
        overview.workers, overview.schedules = WorkerRegistry(db).all(), ScheduleStore(db).all()
        overview.recent, overview.bursts = read_recent(db), WorkerRegistry(db).bursts()
        overview.types = read_types(stores, overview.workers)
    if db and layout.job_locks:
        engine = overview.open_sequence = OpenSequence(db)
        overview.job_locks = engine.last_runs
        overview.switches = Switches(engine.paused, engine.flags, engine.disabled_channels)
    rows = {row.key: row for row in _job_rows(overview.job_counts)}
    kinds: list[Any] = ["jobs"]
    if stores.has_messages(in_worker=in_worker):
        kinds.append("messages")
        for queue, counts in (dict.fromkeys(BUILT_IN_QUEUES, Counts()) | stores.driver.counts()).items():
            rows[queue, "messages"] = _message_row(overview, queue, counts)
    pauses = stores.pauses()
    job_queues = {queue for each in overview.types for queue in each.record.queues}
    served = [(slots.queue, slots.kind) for worker in overview.live for slots in worker.report.slots]
    named = {*pauses["jobs"], *pauses["messages"], *(only or ())} - {queue for queue, _ in (*rows, *served)}
    for queue, kind in (*served, *((queue, "jobs" if queue in job_queues else kinds[-1]) for queue in named)):
        if kind in kinds:
            rows.setdefault((queue, kind), QueueRow(queue, kind))  # type: ignore[arg-type]
    for row in rows.values():
        row.pause = pauses[row.kind].get(row.queue)
    for (kind, queue, _), attempts in overview.recent.attempts.items():
        if (queue, kind) in rows:
            rows[queue, kind].attempts += attempts.last_5m.attempts
            rows[queue, kind].failures += attempts.last_5m.failures
    overview.queues = [rows[key] for key in sorted(rows) if not only or key[0] in only]
    return overview


def _message_row(overview: Overview, queue: str, counts: Counts) -> QueueRow:
    """The storage formats do not tell a message in flight from a delayed one, but its worker does."""
    slots = (s for worker in overview.live for s in worker.report.slots)
    busy = sum(s.busy for s in slots if (s.queue, s.kind) == (queue, "messages"))
    active = min(busy, counts.depth - counts.ready)
    row = QueueRow(queue, "messages", counts.depth, counts.ready, active, counts.oldest_ms, counts.dead)
    row.retrying, row.seen_retrying = counts.retrying, counts.retrying or 0
    ours = any(worker.handles("messages", queue) for worker in overview.live)
    shared = overview.job_locks is not None and (queue.startswith(_OPEN_SEQUENCE_PREFIX) or not ours)
    row.unseen_workers = shared or overview.workers is None
    if row.unseen_workers and counts.held > active:
        row.active = None
        row.retrying = None if shared else row.retrying  # one that it released looks like one that it holds
    return row


def _job_rows(counts: Sequence[JobCounts]) -> list[QueueRow]:
    rows: dict[str, QueueRow] = {}
    for count in counts:
        row = rows.setdefault(count.queue, QueueRow(count.queue, "jobs"))
        if count.stored_state == "failed":
            row.gave_up += count.total
            continue
        row.depth += count.total
        row.retrying = row.seen_retrying = row.seen_retrying + count.retrying
        if count.stored_state in ACTIVE:
            row.active = (row.active or 0) + count.total - count.lost
            if count.lost:  # nobody is running these: they wait for a worker like any other
                row.ready += count.lost
                row.oldest_ms = max(row.oldest_ms or 0, (count.lost_for_us or 0) // 1000)
        elif count.due:
            row.ready += count.due
            row.oldest_ms = max(row.oldest_ms or 0, count.oldest_us // 1000)
    return list(rows.values())
