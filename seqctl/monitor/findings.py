"""What is wrong, in plain words, each with the command to try."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from shlex import quote
from typing import NamedTuple

from seqctl.admin.selection import Group, Selection, group_by_cause
from seqctl.monitor.checks import deploys, open_sequence, schedules
from seqctl.monitor.finding import Finding
from seqctl.monitor.overview import Overview, QueueRow, read_overview
from seqctl.monitor.trends import Trends
from seqctl.policy.text import plural
from seqctl.policy.units import format_age
from seqctl.records import AdminStore
from seqctl.stores import Stores

BEHIND_AFTER_MS = 60_000
DETACHED_AFTER_MS = 3_600_000
OLD_TRANSACTION_MS = 300_000
OLD_TRANSACTION_WRITES = 100_000  # transactions since it began
UNFINISHED_MOVE_MS = 60_000
SAMPLE = 5000
_TOP_CAUSES = 3
_MOST_OF_A_KIND = 4
_RESAMPLE_S = 5


class Diagnosis(NamedTuple):
    findings: list[Finding]
    causes: list[tuple[str, Group]]  # of "dead" or of "jobs"
    sampled: list[str]


class Examiner:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._causes: dict[str, tuple[float, list[Group]]] = {}

    def examine(self, overview: Overview, trends: Trends | None = None) -> Diagnosis:
        findings = [*_workers(overview), *_waiting(overview, trends), *_jobs(overview)]
        for topic in (deploys, schedules, open_sequence):
            findings += topic.findings(self._stores, overview)
        findings += [Finding("unseen", text) for text in overview.unseen]
        causes, sampled = [], []
        for kind, of, noun in (("messages", "dead", "dead letter"), ("jobs", "jobs", "failed job")):
            if total := sum(row.gave_up for row in overview.queues if row.kind == kind):
                findings.append(Finding(of, f"{plural(total, noun)} to decide on.", f"seqctl {of} causes"))
                causes += [(of, group) for group in self._top_causes(of)]
                sampled += [f"the first {SAMPLE:,} of {plural(total, noun)}"] * (total > SAMPLE)
        return Diagnosis([*_capped(findings), *self._store(), *self._moves()], causes, sampled)

    def _top_causes(self, of: str) -> list[Group]:
        if of not in self._causes or time.monotonic() > self._causes[of][0] + _RESAMPLE_S:
            store: AdminStore = self._stores.jobs if of == "jobs" else self._stores.driver.dead
            records = Selection(state="failed" if of == "jobs" else None, limit=SAMPLE).records(store)
            self._causes[of] = time.monotonic(), group_by_cause(records)[:_TOP_CAUSES]
        return self._causes[of][1]

    def _store(self) -> Iterator[Finding]:
        for risk, fix, *_ in self._stores.driver.warnings():
            yield Finding(self._stores.backend, risk, fix)
        db = self._stores.db
        for pid, age_ms, writes, name in db.rows(db.queries("db")("oldest_transaction")) if db else ():
            if (age_ms or 0) > OLD_TRANSACTION_MS or writes > OLD_TRANSACTION_WRITES:
                age = f"for {format_age(age_ms)}" if age_ms else f"through {writes:,} others"
                who = f"pid {pid}, {name}" if name else f"pid {pid}"
                text = f"A transaction ({who}) has been open {age}. It holds back vacuum, which slows every claim."
                yield Finding(
                    "old_transaction", text, f"psql \"$SEQ_DB_DSN\" -c 'select pg_terminate_backend({pid})'"
                )

    def _moves(self) -> Iterator[Finding]:
        """A move that was killed can leave a batch in the outbox, where no worker sees it."""
        driver, waiting = self._stores.driver, Counter[str]()
        batches = driver.moves.outbox()
        now = driver.dead.now() if batches else 0
        for batch in batches:
            if now - batch.taken_at >= UNFINISHED_MOVE_MS * 1000:
                waiting[batch.target.label] += batch.size
        for target, count in waiting.items():
            text = f"A move to {target} stopped halfway, and no worker sees {plural(count, 'item')} that it took."
            yield Finding("unfinished_move", f"{text} Run that `seqctl queues move` again.")


def _capped(findings: list[Finding]) -> Iterator[Finding]:
    """Fifty queues with one problem must not push the others off the screen."""
    for code in dict.fromkeys(finding.code for finding in findings):
        alike = [finding for finding in findings if finding.code == code]
        yield from alike[:_MOST_OF_A_KIND]
        if len(alike) > _MOST_OF_A_KIND:
            yield Finding(code, f"And {len(alike) - _MOST_OF_A_KIND:,} more like that.")


def _workers(overview: Overview) -> Iterator[Finding]:
    for worker in overview.workers or ():
        who = f"Worker {worker.report.pid} on {worker.report.host}"
        if worker.lost:
            # Once a replacement is up, an old loss is history.
            if worker.heartbeat_age_ms < 300_000 or not overview.working:
                text = f"{who} went silent {format_age(worker.heartbeat_age_ms)} ago without shutting down."
                yield Finding("lost_worker", text, "seqctl queues workers")
        elif worker.report.last_error:
            yield Finding("failing_worker", f"{who} cannot work: {worker.report.last_error}")
        elif not worker.report.online:
            yield Finding("offline", f"{who} is offline, so jobs that need the network wait.")
        for error in () if worker.lost else worker.report.maintenance_errors:
            yield Finding("maintenance", f"{who}: {error}")


def _waiting(overview: Overview, trends: Trends | None) -> Iterator[Finding]:
    unserved = []
    for row in overview.queues:
        if row.pause:
            yield Finding("paused", row.pause_text(overview.now), f"seqctl queues resume {quote(row.queue)}")
        elif not row.ready:
            continue
        elif served := overview.is_served(row):
            yield from _behind(overview, row, bool(trends and trends[row.key].growing))
        elif served is None:  # its workers may be open-sequence's, which we cannot see
            if (row.oldest_ms or 0) > BEHIND_AFTER_MS:
                text = f"The oldest of {_ready(row)} has waited {format_age(row.oldest_ms or 0)}."
                yield Finding(
                    "behind",
                    f"{text} Its workers are down or behind.",
                    f"seqctl queues stats {quote(row.queue)} --watch",
                )
        else:
            unserved.append(row)
    if unserved and not overview.working:
        yield Finding(
            "no_worker",
            f"No live worker, and work is waiting: {', '.join(map(_ready, unserved[:6]))}.",
            "seqctl worker",
        )
    for row in unserved if overview.working else ():
        command = f"seqctl worker -q {quote(row.queue)}"
        yield from list(_orphans(overview, row)) or [
            Finding("no_handler", f"No live worker handles {_ready(row)}.", command)
        ]


def left_waiting(stores: Stores, only: Collection[str] | None) -> str:
    """The work that is ready in these queues, in a few words; empty if there is none."""
    overview, parts = read_overview(stores, only, in_worker=True), []
    for row in (row for row in overview.queues if row.ready):
        types = ", ".join(sorted({count.type for count in overview.due_jobs(row)})[:3])
        parts.append(_ready(row) + (" (paused)" if row.pause else f" ({types})" if types else ""))
    more = len(parts) - _MOST_OF_A_KIND
    return ", ".join(parts[:_MOST_OF_A_KIND]) + f" and more in {plural(more, 'queue')}" * (more > 0)


def _orphans(overview: Overview, row: QueueRow) -> Iterator[Finding]:
    orphans = overview.orphans(row)
    for type in sorted({count.type for count in orphans}):
        waiting = plural(sum(count.due for count in orphans if count.type == type), "job")
        text = f"No live worker has a handler for the type {type}: {waiting} waiting in {row.queue}."
        yield Finding("no_handler", text, f"seqctl jobs list --type {quote(type)} --state pending")


def _ready(row: QueueRow) -> str:
    return f"{plural(row.ready, row.kind[:-1])} in {row.queue}"


def _behind(overview: Overview, row: QueueRow, growing: bool) -> Iterator[Finding]:
    age_ms = row.oldest_ms or 0
    if row.kind == "jobs":
        yield from _orphans(overview, row)
        handled = set(overview.due_jobs(row)).difference(overview.orphans(row))
        age_ms = max((count.oldest_us // 1000 for count in handled), default=0)
    if age_ms <= BEHIND_AFTER_MS and not (growing and age_ms > 2000):
        return
    slots = [s for worker in overview.working for s in worker.report.slots if (s.queue, s.kind) == row.key]
    state = f"{row.queue} is {'growing' if growing else 'behind'}: its oldest has waited {format_age(age_ms)}"
    if row.kind == "jobs" and 2 * sum(s.busy for s in slots) < sum(s.size for s in slots):
        text = f"{state} although slots are free. `jobs why ID` tells which limit or order key holds a job."
        yield Finding("held_back", text, f"seqctl jobs list -q {quote(row.queue)} --state pending --limit 5")
    else:
        text = f"{state} while workers are up. Add a replica or raise SEQ_CONCURRENCY."
        yield Finding(
            "behind",
            text,
            f"seqctl worker -q {quote(row.queue)} --concurrency {2 * max(s.size for s in slots)}",
        )


def _jobs(overview: Overview) -> Iterator[Finding]:
    for count in overview.job_counts:
        listing = f"seqctl jobs list --type {quote(count.type)} --state {count.stored_state}"
        if count.stored_state == "detached" and count.oldest_us // 1000 > DETACHED_AFTER_MS:
            age = format_age(count.oldest_us / 1000)
            text = f"{plural(count.total, 'job')} of type {count.type} detached, the oldest for {age}."
            yield Finding("detached", f"{text} Each waits for `jobs complete` or `jobs fail`.", listing)
        elif count.stored_state == "active" and count.lost:
            text = f"{plural(count.lost, 'job')} of type {count.type} held by a lost worker, until one is up."
            yield Finding("lost_jobs", text, f"seqctl worker -q {quote(count.queue)}")
