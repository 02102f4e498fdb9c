"""Handlers that run on after their timeout, hang, block the event loop, or get no child process."""

from collections.abc import Iterator, Sequence
from shlex import quote

from seqctl.jobs.record import JobRecord
from seqctl.monitor.finding import Finding, listed
from seqctl.monitor.overview import Overview
from seqctl.policy.outcomes import has_finished_late
from seqctl.policy.text import headline, plural
from seqctl.policy.units import format_age
from seqctl.stores import Stores
from seqctl.worker.registry import WorkerRecord
from seqctl.worker.watchdog import hung_advice

_LOOP_DOWN_AFTER_MS = 60_000
_STILL_BLOCKED_MS = 2000  # a worker looks several times a second, so a stall seen this lately goes on


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    live = [worker for worker in overview.workers or () if not worker.lost]
    yield from _hung(live, overview.now)
    yield from _blocked(live, overview.now)
    yield from _childless(live)


def _hung(live: Sequence[WorkerRecord], now: int) -> Iterator[Finding]:
    if hung := [running for worker in live for running in worker.report.running if running.hung]:
        age_ms = max(running.age_ms for running in hung)
        yield Finding(
            "hung",
            f"{plural(len(hung), 'attempt')} of {listed(running.name for running in hung)} hung, running for up "
            f"to {format_age(age_ms)}. {hung_advice(hung[0].kind)}.",
            "seqctl running --stack",
            since=now - age_ms * 1000,
            queues=tuple(sorted({running.queue for running in hung})),
        )


def _blocked(live: Sequence[WorkerRecord], now: int) -> Iterator[Finding]:
    if stalls := [stall for worker in live if (stall := worker.report.blocked_loop)]:
        worst = max(stalls, key=lambda stall: (stall.ended_ms_ago < _STILL_BLOCKED_MS, stall.blocked_ms))
        goes_on = worst.ended_ms_ago < _STILL_BLOCKED_MS
        who = f"The handler of {worst.name}" if worst.name else "A task"
        yield Finding(
            "blocked_loop",
            f"{who} {'has blocked' if goes_on else 'blocked'} the event loop for {format_age(worst.blocked_ms)} "
            f"at {worst.place}, which holds up every async handler. Make it a plain def, or await that call.",
            "seqctl running --stack" if goes_on else None,
            "critical" if goes_on and worst.blocked_ms > _LOOP_DOWN_AFTER_MS else "warning",
            since=now - (worst.ended_ms_ago + worst.blocked_ms) * 1000,
        )


def _childless(live: Sequence[WorkerRecord]) -> Iterator[Finding]:
    if stuck := [worker for worker in live if worker.report.no_child]:
        yield Finding(
            "no_child",
            f"{plural(len(stuck), 'worker')} cannot start a child process, so jobs with isolate=True are put off. "
            f"From {_name(stuck[0])}: {headline(stuck[0].report.no_child or '')}",
            None,
            "critical" if len(stuck) == len(live) else "warning",
        )


def reason(workers: Sequence[WorkerRecord], kind: str, id: str) -> Finding | None:
    """For `why`: that this work cannot start again, because the code of its last attempt still runs."""
    for worker in (worker for worker in workers if not worker.lost):
        for running in worker.report.running:
            if running.holds_retry and (running.kind, running.id) == (kind, id):
                return _waits(id, worker)
    return None


def job_reason(job: JobRecord, workers: Sequence[WorkerRecord]) -> Finding | None:
    """The same for a job, whose row says so before any heartbeat does."""
    if job.state == "failed" and has_finished_late(job.error):
        return Finding(
            "finished_late", f"It failed, but its work is done: {headline(job.error)}. A retry repeats it."
        )
    holder = next((worker for worker in workers if worker.id == job.worker and not worker.lost), None)
    if job.overrun_at is None or holder is None:
        return None
    if job.state != "failed":
        return _waits(job.id, holder)
    text = f"Its last attempt timed out, but is still running on {_name(holder)}. A retry would wait for it."
    return Finding("overrun", text, f"seqctl running {job.id} --stack")


def _waits(id: str, worker: WorkerRecord) -> Finding:
    text = (
        f"Its retry waits for its previous attempt, which timed out but is still running on {_name(worker)}."
    )
    return Finding("overrun", text, f"seqctl running {quote(id)} --stack")


def _name(worker: WorkerRecord) -> str:
    return f"worker {worker.report.pid} on {worker.report.host}"
