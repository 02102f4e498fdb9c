"""Queues in which nothing gets done, although workers are on record for them."""

from seqctl.jobs.admin_store import JobCounts
from seqctl.monitor.overview import Overview, QueueRow
from seqctl.policy import rate
from seqctl.stores import Stores
from seqctl.worker.registry import WorkerRecord

STALLED_AFTER_MS = 120_000
_STARTING_MS = 30_000
_FEWEST_REPLACEMENTS = 2


def stalled(stores: Stores, overview: Overview) -> list[QueueRow]:
    """Those where work is free to start and has long waited, while nothing runs and no attempt ends."""
    return [
        row
        for row in overview.queues
        if (row.oldest_ms or 0) > STALLED_AFTER_MS
        and not (row.pause or row.moving)
        and _is_idle(overview, row)
        and (row.kind == "messages" or any(_may_start(stores, overview, c) for c in overview.due_jobs(row)))
    ]


def _is_idle(overview: Overview, row: QueueRow) -> bool:
    settled_in = (w for w in overview.working if w.started_at < overview.ago(_STARTING_MS))
    return (
        any(worker.report.online and worker.handles(row.kind, row.queue) for worker in settled_in)
        and not any(slots.busy for slots in overview.slots(row))
        and overview.last_attempt_at(row.key) < overview.ago(STALLED_AFTER_MS)
    )


def _may_start(stores: Stores, overview: Overview, jobs: JobCounts) -> bool:
    """Whether these have long waited, with no order key or limit to explain it."""
    if jobs.stored_state == "parked" or jobs.oldest_us // 1000 <= STALLED_AFTER_MS:
        return False
    if not any(worker.handles("jobs", jobs.queue, jobs.type) for worker in overview.working):
        return False
    types = stores.job_store().types
    if not (
        (record := types.of_job(jobs.queue, jobs.type)) and (limits := types.limits(jobs.type, record.app))
    ):
        return True
    if limits.concurrency and types.running(jobs.type, record.app) >= limits.concurrency:
        return False
    return not limits.rate or rate.room(limits.starts, limits.rate, overview.now) > 0


def crash_looping(overview: Overview) -> list[QueueRow]:
    """Those where work waits while its workers die one after another, with no success in between."""
    lost = [worker for worker in overview.workers or () if worker.lost]
    return [row for row in overview.queues if row.ready and not row.pause and _loops(overview, row, lost)]


def _loops(overview: Overview, row: QueueRow, lost: list[WorkerRecord]) -> bool:
    theirs = [worker for worker in lost if worker.handles(row.kind, row.queue)]
    succeeded_at = max((run.last_success_at or 0 for run in overview.runs(row.key)), default=0)
    deaths = [at for worker in theirs if (at := overview.ago(worker.heartbeat_age_ms)) > succeeded_at]
    if not deaths or max(deaths) < overview.ago(STALLED_AFTER_MS):
        return False
    # Workers that die together, as when a host goes down, are no loop.
    return sum(worker.started_at > min(deaths) for worker in theirs) >= _FEWEST_REPLACEMENTS
