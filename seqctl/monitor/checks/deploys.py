"""Workers that disagree about a job type, and jobs that a deploy left where no worker looks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from shlex import quote
from typing import NamedTuple

from seqctl.jobs.app_names import describe_namesakes
from seqctl.jobs.declarations import TypeRecord, record_for
from seqctl.jobs.row import PENDING
from seqctl.monitor.finding import Finding, listed
from seqctl.monitor.overview import Overview
from seqctl.monitor.types import TypeStatus
from seqctl.policy.text import plural
from seqctl.settings import UNNAMED
from seqctl.stores import Stores

CRITICAL_AFTER_US = 60_000_000  # that a due job has waited where no worker looks
LONGEST_DEPLOY_US = 900_000_000


class Misplaced(NamedTuple):
    """A queue that has jobs of a type, although it is not that type's queue and no live worker takes them there."""

    queue: str
    record: TypeRecord

    @property
    def command(self) -> str:
        names = map(quote, (self.queue, self.record.type, self.record.queue))
        return "seqctl jobs move -q {} --type {} --to-queue {}".format(*names)

    @property
    def advice(self) -> str:
        move = f"Move them to {self.record.queue}, the queue of {self.record.type},"
        if self.queue not in self.record.queues:
            return f"{move} or start `seqctl worker -q {quote(self.queue)}`."
        if self.record.app == UNNAMED:
            return f"{move} unless they are another app's: then start its worker, and give each app a name."
        return f"{move} or restart a worker, which then serves both."


def misplaced(types: Sequence[TypeStatus], queue: str, type: str) -> Misplaced | None:
    of_type = [each for each in types if each.record.type == type]
    record = record_for([each.record for each in of_type], queue, type)
    is_served = any(queue in each.served for each in of_type)
    return Misplaced(queue, record) if record and record.queue != queue and not is_served else None


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    if types := overview.types:
        yield from _left_behind(overview, types)
        yield from _split_keys(stores, overview, types)
        yield from _namesakes(overview, types)
        yield from _disagreeing(types)
        yield from _shared(types)


def _left_behind(overview: Overview, types: Sequence[TypeStatus]) -> Iterator[Finding]:
    jobs, waited_us = Counter[Misplaced](), 0
    for count in overview.job_counts:
        if count.stored_state in PENDING and (place := misplaced(types, count.queue, count.type)):
            jobs[place] += count.total
            waited_us = max(waited_us, count.oldest_us)
    if jobs:
        (worst, _), *_ = ranked = jobs.most_common()
        places = listed(
            f"{plural(n, 'job')} of type {place.record.type} in {place.queue}" for place, n in ranked
        )
        yield Finding(
            "left_behind",
            f"No worker looks for {places}. {worst.advice}",
            worst.command,
            "critical" if waited_us > CRITICAL_AFTER_US else "warning",
            overview.now - waited_us if waited_us > 0 else None,
            tuple(dict.fromkeys(place.queue for place in jobs)),
        )


def _split_keys(stores: Stores, overview: Overview, types: Sequence[TypeStatus]) -> Iterator[Finding]:
    """Order keys and dedupe keys hold within one queue only."""
    unfinished = {(c.queue, c.type) for c in overview.job_counts if c.stored_state != "failed"}
    split = []
    for record in (each.record for each in types):
        queues = [queue for queue in record.queues if (queue, record.type) in unfinished]
        if len(queues) > 1:
            keyed = [queue for queue in queues if stores.job_store().types.has_keyed_jobs(queue, record.type)]
            split += [Misplaced(queue, record) for queue in keyed if queue != record.queue] * (len(keyed) > 1)
    if split:
        first = split[0]
        text = (
            f"Jobs of {listed(place.record.type for place in split)} have keys in two queues "
            f"({first.queue} and {first.record.queue}), so two with one key may run at once."
        )
        if any(first.queue in each.served for each in types if each.record == first.record):
            text += f" A key moves only while none of its jobs runs, so pause {first.queue} for the move."
        if first.record.app == UNNAMED:
            text += " If those are two apps, give each a name, and move nothing."
        yield Finding("split_keys", text, first.command)


def _namesakes(overview: Overview, types: Sequence[TypeStatus]) -> Iterator[Finding]:
    if mixed := [each for each in types if each.namesakes]:
        first = mixed[0]
        names = listed(each.record.type for each in mixed if each.record.app == first.record.app)
        since = first.versions[1].workers[0].started_at
        yield Finding(
            "shared_name",
            describe_namesakes(first.namesakes, first.record.app, names),
            "seqctl types list",
            "critical" if overview.now - since > LONGEST_DEPLOY_US else "warning",
            since,
        )


def _disagreeing(types: Sequence[TypeStatus]) -> Iterator[Finding]:
    if disputed := [each for each in types if each.disagree]:
        differ = {
            "queue": any(len({version.queue for version in each.versions}) > 1 for each in disputed),
            "limits": any(len({(v.concurrency, v.rate) for v in each.versions}) > 1 for each in disputed),
        }
        what = " and ".join(name for name in differ if differ[name])
        text = f"Live workers disagree on the {what} of {listed(each.record.type for each in disputed)}."
        text += " The strictest limits hold." * differ["limits"] + " That is usual during a deploy."
        text += " If they are different apps, give each a name of its own." * differ["queue"]
        since = min(each.versions[1].workers[0].started_at for each in disputed)
        yield Finding("workers_disagree", text, "seqctl types list", since=since)


def _shared(types: Sequence[TypeStatus]) -> Iterator[Finding]:
    apps: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for each in types:
        if each.record.queue in each.served:
            apps[each.record.queue, each.record.type].append(each.record.app)
    if shared := {route: names for route, names in apps.items() if len(names) > 1}:
        names = listed(name for names in shared.values() for name in names)
        places = listed(f"{type} in {queue}" for queue, type in shared)
        text = f"The apps {names} run each other's jobs: {places}. Give each app's type a queue of its own."
        yield Finding("shared_queue", text, "seqctl types list")
