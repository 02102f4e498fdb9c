"""Work that is ready and does not start: its queue is paused, nobody takes it, or its workers are behind."""

from collections.abc import Iterator, Sequence
from shlex import quote
from typing import NamedTuple

from seqctl.monitor.checks.deploys import misplaced
from seqctl.monitor.checks.stalls import crash_looping, stalled
from seqctl.monitor.checks.workers import is_blocked, long_running
from seqctl.monitor.finding import Finding, Severity, listed
from seqctl.monitor.overview import Overview, QueueRow
from seqctl.policy.text import plural
from seqctl.policy.units import format_age
from seqctl.stores import Stores

BEHIND_AFTER_MS = 60_000
DETACHED_AFTER_MS = 3_600_000
_GROWING_AFTER_MS = 2000
_RESTART_MS = 30_000
_MOST_IN_A_COMMAND = 4
_STANDSTILLS = ("no_worker", "no_handler", "stalled")


class Waiting(NamedTuple):
    row: QueueRow
    count: int  # type: ignore[assignment]
    oldest_ms: int
    type: str | None = None  # None for all that is ready in the queue

    def __str__(self) -> str:
        return self.row.describe(self.count, self.type)


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    yield from _paused(overview)
    looping = crash_looping(overview)  # `workers` reports these
    yield from _no_worker(overview, [item for item in unserved(overview) if item.row not in looping])
    stuck = [row for row in stalled(stores, overview) if row not in looping]
    yield from _stalled(overview, stuck)
    yield from _behind(overview, [row for row in _active(overview) if row not in (*looping, *stuck)])
    yield from _unknown_workers(overview)
    yield from _detached(overview)


def seem_stuck(stores: Stores, overview: Overview) -> list[QueueRow]:
    """The queues that are critical unless they turn out to be moving."""
    return [*stalled(stores, overview), *_late_with_unknown_workers(overview)]


def _active(overview: Overview) -> list[QueueRow]:
    return [row for row in overview.queues if row.ready and not row.pause]


def _all_of(row: QueueRow) -> Waiting:
    return Waiting(row, row.ready, row.oldest_ms or 0)


def _finding(
    overview: Overview,
    waiting: Sequence[Waiting],
    code: str,
    text: str,
    command: str,
    severity: Severity = "warning",
) -> Finding:
    starts = [overview.ago(item.oldest_ms) for item in waiting]
    if code in _STANDSTILLS:  # work may have been waiting its turn long before its queue stopped
        last_attempts = (overview.last_attempt_at(item.row.key, item.type) for item in waiting)
        starts = list(map(max, starts, last_attempts))
    return Finding(code, text, command, severity, min(starts), tuple(item.row.queue for item in waiting))


def _worker_for(waiting: Sequence[Waiting]) -> str:
    queues = list(dict.fromkeys(item.row.queue for item in waiting))
    named = queues if len(queues) <= _MOST_IN_A_COMMAND else []
    return "seqctl worker" + "".join(f" -q {quote(queue)}" for queue in named)


def _paused(overview: Overview) -> Iterator[Finding]:
    if paused := {row.queue: row for row in overview.queues if row.pause}:
        first, *others = paused.values()
        text = first.pause_text(overview.now)
        if others:
            reasons = listed(row.pause.reason for row in paused.values() if row.pause and row.pause.reason)
            text = f"{listed(paused)} are paused: {reasons or 'no reason given'}"
        resume = " && ".join(f"seqctl queues resume {quote(queue)}" for queue in paused)
        command = resume if len(paused) <= _MOST_IN_A_COMMAND else "seqctl queues stats"
        yield Finding("paused", text, command, queues=tuple(paused))


def unserved(overview: Overview) -> list[Waiting]:
    """The ready work that no live worker takes, the oldest first."""
    found = []
    for row in _active(overview):
        orphans = overview.orphans(row)
        for type in sorted({count.type for count in orphans}):
            counts = [count for count in orphans if count.type == type]
            oldest_ms = max(count.oldest_us for count in counts) // 1000
            found.append(Waiting(row, sum(count.due for count in counts), oldest_ms, type))
        # The rest are messages, or jobs whose worker was lost.
        if (rest := row.ready - sum(count.due for count in orphans)) and overview.is_served(row) is False:
            found.append(Waiting(row, rest, row.oldest_ms or 0))
    return sorted(found, key=lambda item: -item.oldest_ms)


def is_abandoned(overview: Overview, item: Waiting) -> bool:
    """Whether it has waited a minute, and no worker is on its way, as in a deploy or from a cron job."""
    row = item.row
    stopping = any(w.draining and w.handles(row.kind, row.queue, item.type) for w in overview.live)
    lately = overview.last_attempt_at(row.key, item.type) > overview.ago(_RESTART_MS)
    return item.oldest_ms > BEHIND_AFTER_MS and not (stopping or lately or overview.expected_bursts(row.key))


def _no_worker(overview: Overview, waiting: Sequence[Waiting]) -> Iterator[Finding]:
    # Where a worker is up and cannot work, its error is the finding.
    failing = [worker for worker in overview.live if worker.state == "failing"]
    waiting = [i for i in waiting if not any(w.handles(i.row.kind, i.row.queue, i.type) for w in failing)]
    # `deploys` reports the jobs that are in the wrong queue.
    waiting = [i for i in waiting if not (i.type and misplaced(overview.types, i.row.queue, i.type))]
    if not waiting:
        return
    what = listed(map(str, waiting))
    severity: Severity = "critical" if any(is_abandoned(overview, item) for item in waiting) else "warning"
    if not overview.working:
        text = f"No live worker, and work is waiting: {what}."
        if bursts := overview.expected_bursts(waiting[0].row.key):
            text += f" One has been coming about every {format_age(bursts.every / 1000)}."
        yield _finding(overview, waiting, "no_worker", text, "seqctl worker", severity)
        return
    text, command = f"Work is waiting, and no live worker takes it: {what}.", _worker_for(waiting)
    if (type := waiting[0].type) and all(each.record.type != type for each in overview.types):
        text += f" No worker has ever had a handler for {type}: is it misspelt, or not yet deployed?"
        command = f"seqctl jobs list --type {quote(type)} --state pending"
    yield _finding(overview, waiting, "no_handler", text, command, severity)


def _handled(overview: Overview, row: QueueRow) -> Waiting:
    if row.kind == "messages":
        return _all_of(row)
    counts = set(overview.due_jobs(row)).difference(overview.orphans(row))
    oldest_ms = max((count.oldest_us // 1000 for count in counts), default=0)
    return Waiting(row, sum(count.due for count in counts), oldest_ms)


def _stalled(overview: Overview, rows: Sequence[QueueRow]) -> Iterator[Finding]:
    if waiting := [_handled(overview, row) for row in rows]:
        text = (
            f"Nothing starts, although workers are up and idle and no limit holds it: {listed(map(str, waiting))}. "
            "Look for a transaction that has locked these rows, or else restart the workers."
        )
        yield _finding(overview, waiting, "stalled", text, "seqctl queues workers", "critical")


def _behind(overview: Overview, rows: Sequence[QueueRow]) -> Iterator[Finding]:
    """A backlog is never critical while workers take from it: it may be a bulk load, or a limit at work."""
    behind: list[Waiting] = []
    held_back: list[Waiting] = []
    hogs = long_running(overview)
    for row in rows:
        online = any(w.report.online and w.handles(row.kind, row.queue) for w in overview.working)
        item, slots = _handled(overview, row), overview.slots(row)
        late = item.oldest_ms > (_GROWING_AFTER_MS if row.growing else BEHIND_AFTER_MS)
        if late and online and not is_blocked(overview, row, hogs):
            has_room = row.kind == "jobs" and 2 * sum(s.busy for s in slots) < sum(s.size for s in slots)
            (held_back if has_room else behind).append(item)
    if behind:
        text = (
            f"{_state(behind)} while workers are up. Add a replica or raise SEQ_CONCURRENCY, "
            "or the `concurrency` of a queue that sets its own."
        )
        yield _finding(overview, behind, "behind", text, _worker_for(behind))
    if held_back:
        text = f"{_state(held_back)} although slots are free. `jobs why ID` tells which limit or order key holds a job."
        command = f"seqctl jobs list -q {quote(held_back[0].row.queue)} --state pending --limit 5"
        yield _finding(overview, held_back, "held_back", text, command)


def _state(waiting: list[Waiting]) -> str:
    waiting.sort(key=lambda item: -item.oldest_ms)
    verb = "is" if len(waiting) == 1 else "are"
    state = "growing" if all(item.row.growing for item in waiting) else "behind"
    queues = listed(item.row.queue for item in waiting)
    return f"{queues} {verb} {state}: the oldest has waited {format_age(waiting[0].oldest_ms)}"


def _late_with_unknown_workers(overview: Overview) -> list[QueueRow]:
    rows = (row for row in _active(overview) if overview.is_served(row) is None)
    return [row for row in rows if (row.oldest_ms or 0) > BEHIND_AFTER_MS]


def _unknown_workers(overview: Overview) -> Iterator[Finding]:
    """Where we cannot see the workers, a backlog that is old and still is the only sign that they are down."""
    rows, command = _late_with_unknown_workers(overview), "seqctl queues stats --watch"
    if still := [_all_of(row) for row in rows if not row.moving]:
        text = f"Work has waited over a minute: {listed(map(str, still))}. Its workers are down or behind."
        yield _finding(overview, still, "down_or_behind", text, command, "critical")
    if moving := [_all_of(row) for row in rows if row.moving]:
        yield _finding(overview, moving, "behind", f"{_state(moving)}, though work is being taken.", command)


def _detached(overview: Overview) -> Iterator[Finding]:
    detached = (count for count in overview.job_counts if count.stored_state == "detached")
    if old := [count for count in detached if count.oldest_us // 1000 > DETACHED_AFTER_MS]:
        jobs = plural(sum(count.total for count in old), "job")
        yield Finding(
            "detached",
            f"{jobs} of type {listed(count.type for count in old)} detached, some for over an hour. "
            "Each waits for `jobs complete` or `jobs fail`.",
            "seqctl jobs list --state detached",
            since=overview.now - max(count.oldest_us for count in old),
            queues=tuple(count.queue for count in old),
        )
