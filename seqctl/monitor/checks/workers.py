"""Workers that are lost, failing, offline, or stuck on one piece of work."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from seqctl.monitor.checks.stalls import crash_looping
from seqctl.monitor.finding import Finding, Severity, listed
from seqctl.monitor.overview import Overview, QueueRow
from seqctl.policy.causes import cause_of
from seqctl.policy.text import headline, plural
from seqctl.policy.units import format_age
from seqctl.stores import Stores
from seqctl.worker.registry import Running, WorkerRecord

LONG_RUNNING_MS = 600_000
_RECENT_LOSS_MS = 300_000


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    yield from _lost(overview)
    yield from _long_running(overview)
    for error, workers in _by_error(overview.live, lambda worker: [worker.report.last_error]):
        stopped = [row for row in overview.queues if _depends_on(overview, row, workers)]
        text = f"{_who(workers)} cannot work: {headline(error)}"
        severity: Severity = "critical" if stopped else "warning"
        yield Finding("failing_worker", text, "seqctl queues workers", severity, None, _names(stopped))
    for error, workers in _by_error(overview.live, lambda worker: worker.report.maintenance_errors):
        yield Finding("maintenance", f"{_who(workers)}: {error}")
    if offline := [worker for worker in overview.working if not worker.report.online]:
        text = f"{_who(offline)} cannot reach the network, so jobs that need it wait."
        yield Finding("offline", text, "seqctl queues workers")


def _names(rows: Iterable[QueueRow]) -> tuple[str, ...]:
    return tuple(row.queue for row in rows)


def _who(workers: Sequence[WorkerRecord]) -> str:
    if len(workers) == 1:
        return f"Worker {workers[0].report.pid} on {workers[0].report.host}"
    return f"{plural(len(workers), 'worker')} on {listed(worker.report.host for worker in workers)}"


def _by_error(
    workers: Iterable[WorkerRecord], errors: Callable[[WorkerRecord], Iterable[str | None]]
) -> Iterable[tuple[str, list[WorkerRecord]]]:
    """Errors that differ only in an id, an address or a time count as one."""
    groups: dict[str, tuple[str, list[WorkerRecord]]] = {}
    for worker in workers:
        for error in filter(None, errors(worker)):
            groups.setdefault(cause_of(error).id, (error, []))[1].append(worker)
    return groups.values()


def _depends_on(overview: Overview, row: QueueRow, failing: Sequence[WorkerRecord]) -> bool:
    """Whether work is ready that only these workers would take."""
    theirs = any(worker.handles(row.kind, row.queue) for worker in failing)
    by_type = any(w.handles("jobs", c.queue, c.type) for c in overview.orphans(row) for w in failing)
    return bool(row.ready and not row.pause and (by_type or (theirs and overview.is_served(row) is False)))


def _lost(overview: Overview) -> Iterator[Finding]:
    # Once a replacement is up, an old loss is history.
    lost = [
        worker
        for worker in overview.workers or ()
        if worker.lost and (worker.heartbeat_age_ms < _RECENT_LOSS_MS or not overview.working)
    ]
    if lost:
        since = overview.ago(max(worker.heartbeat_age_ms for worker in lost))
        text = f"{_who(lost)} went silent without shutting down."
        if stopped := _names(crash_looping(overview)):
            text += (
                f" They die one after another, and nothing succeeds in {listed(stopped)}. "
                "Look in their logs for a crash or a lack of memory."
            )
            yield Finding("crash_loop", text, "seqctl queues workers", "critical", since, stopped)
        else:
            yield Finding("lost_worker", text, "seqctl queues workers", since=since)


def long_running(overview: Overview) -> list[Running]:
    """The longest first. Code that runs on after its timeout is the subject of `overruns`."""
    running = (
        attempt for worker in overview.live for attempt in worker.report.running if not attempt.abandoned
    )
    return sorted((a for a in running if a.age_ms >= LONG_RUNNING_MS), key=lambda a: -a.age_ms)


def is_blocked(overview: Overview, row: QueueRow, attempts: Iterable[Running]) -> bool:
    """Whether work is ready in this queue, and these attempts hold all its slots."""
    held = sum((attempt.queue, attempt.kind) == row.key for attempt in attempts)
    return bool(row.ready and not row.pause and held >= sum(s.size for s in overview.slots(row)) > 0)


def _long_running(overview: Overview) -> Iterator[Finding]:
    """Work with a timeout will end by itself, and its author allowed it this long. So only other work is critical."""
    if not (attempts := long_running(overview)):
        return
    longest = attempts[0]
    text = f"{longest.name} {longest.id} has been running for {format_age(longest.age_ms)}"
    text += f", and {len(attempts) - 1:,} more for over {format_age(LONG_RUNNING_MS)}" * (len(attempts) > 1)
    full = [row for row in overview.queues if is_blocked(overview, row, attempts)]
    endless = [attempt for attempt in attempts if attempt.timeout_ms is None]
    stuck = any(is_blocked(overview, row, endless) for row in full)
    text += f". No slot is left for the work that waits in {listed(_names(full))}" if full else ""
    yield Finding(
        "long_running",
        f"{text}{', and no timeout will free one' * stuck}.",
        "seqctl running --stack",
        "critical" if stuck else "warning",
        overview.ago(longest.age_ms),
        tuple({attempt.queue: None for attempt in attempts}),
    )
