"""The state of every queue, worker and schedule at one moment. It only reads."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from seqctl.db.pauses import Pause
from seqctl.jobs.admin_store import JobCounts
from seqctl.jobs.row import ACTIVE, PENDING
from seqctl.messages.driver import Counts
from seqctl.policy.consumers import BUILT_IN_QUEUES
from seqctl.policy.units import format_time
from seqctl.schedules.store import ScheduleRecord, ScheduleStore
from seqctl.stores import Stores
from seqctl.worker.registry import WorkerRecord, WorkerRegistry


@dataclass
class QueueRow:
    queue: str
    kind: Literal["messages", "jobs"]
    depth: int = 0  # ready, delayed and active
    ready: int = 0
    active: int = 0
    oldest_ms: int | None = None
    gave_up: int = 0  # dead letters or failed jobs
    pause: Pause | None = None

    @property
    def key(self) -> tuple[str, str]:
        return self.queue, self.kind

    @property
    def delayed(self) -> int:
        return self.depth - self.ready - self.active

    def pause_text(self, now: int) -> str:
        return self.pause.describe(self.queue, now) if self.pause else ""

    def as_json(self) -> dict[str, Any]:
        reason, until = self.pause or (None, None)
        return {
            **{
                name: getattr(self, name)
                for name in ("queue", "kind", "depth", "ready", "delayed", "active", "oldest_ms")
            },
            "dead" if self.kind == "messages" else "failed": self.gave_up,
            "paused": self.pause is not None,
            "pause_reason": reason,
            "paused_until": until and format_time(until),
        }


@dataclass
class Overview:
    now: int
    queues: list[QueueRow] = field(default_factory=list)
    job_counts: list[JobCounts] = field(default_factory=list)
    workers: list[WorkerRecord] | None = None  # None when the store keeps no record of them
    schedules: list[ScheduleRecord] = field(default_factory=list)
    job_locks: dict[str, int | None] | None = None  # open-sequence's scheduler, where it is installed
    unseen: list[str] = field(default_factory=list)  # what it leaves out, and why

    @property
    def working(self) -> list[WorkerRecord]:
        return [worker for worker in self.workers or () if worker.working]

    @property
    def knows_workers(self) -> bool:
        """Whether the number of workers can be trusted: open-sequence's workers leave no record."""
        return self.workers is not None and (self.job_locks is None or bool(self.working))

    def is_served(self, row: QueueRow) -> bool | None:
        """Whether a live worker takes from this queue. None when its workers may be ones that we cannot see."""
        if any(worker.handles(row.kind, row.queue) for worker in self.working):
            return True
        unseen = self.workers is None or (self.job_locks is not None and row.kind == "messages")
        return None if unseen else False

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
    if db and layout.job_locks:
        overview.job_locks = ScheduleStore(db).open_sequence_runs()
    rows = {row.key: row for row in _job_rows(overview.job_counts)}
    kinds: list[Any] = ["jobs"]
    live = [worker for worker in overview.workers or () if not worker.lost]
    if stores.has_messages(in_worker=in_worker):
        kinds.append("messages")
        for queue, counts in (dict.fromkeys(BUILT_IN_QUEUES, Counts()) | stores.driver.counts()).items():
            # The storage formats do not tell a message in flight from a delayed one, but its worker does.
            busy = sum(
                s.busy for w in live for s in w.report.slots if (s.queue, s.kind) == (queue, "messages")
            )
            active = min(busy, counts.depth - counts.ready)
            rows[queue, "messages"] = QueueRow(
                queue, "messages", counts.depth, counts.ready, active, counts.oldest_ms, counts.dead
            )
    pauses = stores.pauses()
    job_queues = stores.job_store().types.queues() if layout.version else set()
    served = [(slots.queue, slots.kind) for worker in live for slots in worker.report.slots]
    named = {*pauses["jobs"], *pauses["messages"], *(only or ())} - {queue for queue, _ in (*rows, *served)}
    for queue, kind in (*served, *((queue, "jobs" if queue in job_queues else kinds[-1]) for queue in named)):
        if kind in kinds:
            rows.setdefault((queue, kind), QueueRow(queue, kind))  # type: ignore[arg-type]
    for row in rows.values():
        row.pause = pauses[row.kind].get(row.queue)
    overview.queues = [rows[key] for key in sorted(rows) if not only or key[0] in only]
    return overview


def _job_rows(counts: Sequence[JobCounts]) -> list[QueueRow]:
    rows: dict[str, QueueRow] = {}
    for count in counts:
        row = rows.setdefault(count.queue, QueueRow(count.queue, "jobs"))
        if count.stored_state == "failed":
            row.gave_up += count.total
            continue
        row.depth += count.total
        if count.stored_state in ACTIVE:
            row.active += count.total - count.lost
            if count.lost:  # nobody is running these: they wait for a worker like any other
                row.ready += count.lost
                row.oldest_ms = max(row.oldest_ms or 0, (count.lost_for_us or 0) // 1000)
        elif count.due:
            row.ready += count.due
            row.oldest_ms = max(row.oldest_ms or 0, count.oldest_us // 1000)
    return list(rows.values())
