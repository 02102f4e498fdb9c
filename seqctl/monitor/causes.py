"""Why work has failed lately: the commonest causes among the newest failures."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from seqctl.admin.selection import Group, group_by_cause
from seqctl.monitor.overview import Overview
from seqctl.policy.text import headline, plural
from seqctl.records import Record, Scope
from seqctl.stores import Stores

SAMPLE = 5000
_TOP = 3  # of each kind of failure
_FEWEST_OF_A_QUEUE = 20
_MOST_LOOKUPS = 5
_AGES_MS = (3_600_000, 86_400_000)


class Cause(NamedTuple):
    of: Literal["jobs", "dead", "messages"]
    state: Literal["retrying", "failed", "dead"]
    group: Group
    last_error: str
    sampled: bool  # there may be more than its count

    def as_json(self) -> dict[str, Any]:
        return self.group.as_json() | {key: value for key, value in self._asdict().items() if key != "group"}


class Causes(NamedTuple):
    top: list[Cause]  # the last hour's first, then the last day's, and within those the commonest
    sampled: list[str]  # what was counted, wherever that is not everything
    last_errors: dict[tuple[str, str, str], str]  # by kind, queue and handler


def read_causes(stores: Stores, overview: Overview) -> Causes:
    causes = Causes([], [], {})

    def rank(group: Group) -> tuple[int, int]:
        return sum(group.last_at < overview.ago(ms) for ms in _AGES_MS), -group.count

    def add(kind: str, of: Any, state: Any, noun: str, total: int, newest: Iterable[Record]) -> None:
        records = sorted(newest, key=lambda record: -(record.last_event_at or 0))
        for record in records:
            key = kind, record.queue, getattr(record, "type", record.queue)
            causes.last_errors.setdefault(key, record.error or "")
        for group in sorted(group_by_cause(iter(records)), key=rank)[:_TOP]:
            causes.top.append(Cause(of, state, group, headline(group.sample), total > SAMPLE))
        if total > SAMPLE:
            causes.sampled.append(f"the newest {len(records):,} of {plural(total, noun)}")

    if total := overview.retrying("jobs"):
        newest = stores.jobs.newest_failures(Scope(state="retrying"), SAMPLE)
        add("jobs", "jobs", "retrying", "retrying job", total, newest)
    if total := overview.retrying("messages"):
        add("messages", "messages", "retrying", "retrying message", total, _retrying(stores, overview))
    if total := overview.gave_up("jobs"):
        newest = stores.jobs.newest_failures(Scope(state="failed"), SAMPLE)
        add("jobs", "jobs", "failed", "failed job", total, newest)
    if total := overview.gave_up("messages"):
        add("messages", "dead", "dead", "dead letter", total, stores.driver.dead.newest(SAMPLE))
    _add_missing_errors(stores, overview, causes.last_errors)
    causes.top.sort(key=lambda cause: rank(cause.group))
    return causes


def _add_missing_errors(stores: Stores, overview: Overview, errors: dict[tuple[str, str, str], str]) -> None:
    """A flood of one type's failures can fill the sample, and leave out every other type's."""
    missing = [c for c in overview.job_counts if c.retrying and ("jobs", c.queue, c.type) not in errors]
    for count in sorted(missing, key=lambda count: -count.retrying)[:_MOST_LOOKUPS]:
        for job in stores.jobs.newest_failures(Scope(None, count.queue, count.type, "retrying"), 1):
            errors["jobs", job.queue, job.type] = job.error or ""


def _retrying(stores: Stores, overview: Overview) -> Iterator[Record]:
    """Each queue gets its share of the sample."""
    total = overview.retrying("messages")
    for row in overview.queues:
        if row.kind == "messages" and row.seen_retrying:
            most = max(_FEWEST_OF_A_QUEUE, SAMPLE * row.seen_retrying // total)
            for note in stores.driver.notes.retrying(row.queue, most):
                yield Record(0, note.id, row.queue, b"", note.error, note.failed_at or 0, note.failed_at)
