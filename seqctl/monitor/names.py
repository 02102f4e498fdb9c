"""Telling an empty queue from a misspelt one."""

from shlex import quote

from seqctl.errors import InvalidInputError, NotFoundError, suggestion
from seqctl.monitor.overview import read_overview
from seqctl.monitor.probes import has_pending_jobs
from seqctl.policy.consumers import BUILT_IN_QUEUES
from seqctl.policy.text import redact
from seqctl.settings import Settings
from seqctl.stores import Stores
from seqctl.worker.registry import WorkerRegistry


def _known_queues(stores: Stores, settings: Settings) -> set[str]:
    """Those that can be found without counting anything."""
    known = {
        *BUILT_IN_QUEUES,
        *settings.queues,
        *(table.get("queue", "default") for table in settings.types.values()),
    }
    if stores.has_messages(in_worker=True):
        known.update(stores.driver.queues())
    if stores.db and stores.layout().version:
        known.update(WorkerRegistry(stores.db).queues())
        known.update(stores.job_store().types.queues())
    return known


def _types(stores: Stores) -> dict[str, set[str]]:
    """The types that workers have handled, each with the queue that it has in each app."""
    found: dict[str, set[str]] = {}
    for record in stores.job_store().types.records():
        found.setdefault(record.type, set()).add(record.queue)
    return found


def require(
    stores: Stores, settings: Settings, *, queue: str | None = None, type: str | None = None, advice: str = ""
) -> None:
    """Raise if nothing in the store or the settings has ever heard of this queue or type."""
    if queue is not None and queue not in (known := _known_queues(stores, settings)):
        known.update(row.queue for row in read_overview(stores).queues)
        if queue not in known:
            others = suggestion(queue, known) or " See: seqctl queues stats"
            raise NotFoundError(
                f"No queue named {queue!r} holds anything or has had a worker.{others}{advice}"
            )
    if type is not None and type not in (known := {*settings.types, *_types(stores)}):
        known.update(count.type for count in stores.jobs.counts())
        if type not in known:
            raise NotFoundError(
                f"No job has the type {type!r}, and no worker has handled it.{suggestion(type, known)}"
            )


def refuse_type_or_schedule(stores: Stores, settings: Settings, queue: str) -> None:
    """Raise if this is no queue's name but a job type's or a schedule's, where a pause would stop nothing."""
    if queue in _known_queues(stores, settings):
        return
    overview = read_overview(stores)
    if any(row.queue == queue and (row.depth or row.gave_up) for row in overview.queues):
        return
    homes = {count.queue for count in overview.job_counts if count.type == queue}
    homes |= {each.record.queue for each in overview.types if each.record.type == queue}
    if homes:
        home = min(homes)
        raise InvalidInputError(
            f"{queue!r} is a job type, not a queue, so that would pause nothing. "
            f"To pause its queue, with every type in it: seqctl queues pause {quote(home)}"
        )
    if any(schedule.name == queue for schedule in overview.schedules):
        raise InvalidInputError(
            f"{queue!r} is a schedule, not a queue, so that would pause nothing. Pause the queue that it fills."
        )


def has_jobs(stores: Stores, queue: str) -> bool:
    """Whether jobs are in this queue, or a worker has handled them there."""
    return queue in stores.job_store().types.queues() or has_pending_jobs(stores, queue)


def misspelt_queue(stores: Stores, settings: Settings, queue: str) -> str | None:
    """A warning, when a new queue's name is close to an old one's."""
    known = _known_queues(stores, settings)
    close = "" if queue in known else suggestion(queue, known)
    return close and f"{queue!r} is a new queue.{close}"


def unhandled(stores: Stores, type: str, queue: str | None) -> str | None:
    """A warning, when the workers seen so far would not run such a job."""
    types = _types(stores)
    if type not in types:
        return (
            f"No worker has handled the type {redact(type)!r} yet.{suggestion(type, types)}"
            if types
            else None
        )
    if queue is None or queue in types[type]:
        return None
    if any(worker.handles("jobs", queue, type) for worker in WorkerRegistry(stores.job_store().db).all()):
        return None
    return (
        f"Workers handle {type!r} in the queue {min(types[type])!r}, so it will wait in {queue!r} "
        f"until you start: seqctl worker -q {quote(queue)}"
    )
