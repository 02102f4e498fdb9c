"""What is in force for each job type, and which live workers say so."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from seqctl.jobs.app_names import namesakes
from seqctl.jobs.declarations import Declarer, TypeRecord
from seqctl.policy.rate import RateLimit
from seqctl.policy.text import plural
from seqctl.policy.units import format_duration
from seqctl.stores import Stores
from seqctl.worker.registry import WorkerRecord, WorkerRegistry

_MOST_NAMED = 3


class Version(NamedTuple):
    """The live workers that declare a type alike."""

    queue: str
    concurrency: int | None
    rate: RateLimit | None
    workers: list[WorkerRecord]

    @property
    def who(self) -> str:
        names = [f"pid {worker.report.pid} on {worker.report.host}" for worker in self.workers]
        more = len(names) - _MOST_NAMED
        return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)


class TypeStatus(NamedTuple):
    record: TypeRecord
    versions: list[Version]  # that of the worker that started first comes first
    served: list[str]  # the queues in which live workers take its jobs
    paused: bool
    namesakes: list[str]  # apps that are probably taken for versions of one by mistake
    queues: list[str]  # the first is where new jobs go

    @property
    def disagree(self) -> bool:
        return len(self.versions) > 1

    @property
    def source(self) -> str:
        if not self.versions:
            return "the last worker; none is live"
        workers = plural(sum(len(version.workers) for version in self.versions), "live worker")
        return f"{workers} that disagree" if self.disagree else workers

    def as_json(self) -> dict[str, Any]:
        record = self.record
        return {
            "type": record.type,
            "app": record.app,
            "queues": self.queues,
            **_limits_json(record.concurrency, record.rate),
            "paused": self.paused,
            "source": self.source,
            "declared": [
                {"queue": queue, **_limits_json(concurrency, rate), "workers": [w.id for w in workers]}
                for queue, concurrency, rate, workers in self.versions
            ],
        }


def _limits_json(concurrency: int | None, rate: RateLimit | None) -> dict[str, Any]:
    return {"concurrency": concurrency, "rate": rate and {"max": rate.max, "per_ms": round(rate.per_ms)}}


def format_window(rate: RateLimit) -> str:
    """`10 min` rather than `10 min 0 s`."""
    return re.sub(r" 0 \w+$", "", format_duration(rate.per_ms))


def describe_limits(concurrency: int | None, rate: RateLimit | None) -> str:
    at_once = concurrency and f"{concurrency:,} at once"
    per_time = rate and f"{rate.max:,} in {format_window(rate)}"
    return " and ".join(limit for limit in (at_once, per_time) if isinstance(limit, str)) or "no limit"


def read_types(stores: Stores, workers: Sequence[WorkerRecord] | None = None) -> list[TypeStatus]:
    """By type, then app. Pass `workers` if they have been read already."""
    store, paused = stores.job_store(), stores.pauses()["jobs"]
    by_id = {worker.id: worker for worker in (WorkerRegistry(store.db).all() if workers is None else workers)}
    records, live, found = store.types.records(), store.types.declarers(), []
    declared_queues = {queue for record in records for queue in record.queues}
    for record in records:
        declarers = [each for each in live.get((record.type, record.app), ()) if each.worker in by_id]
        served = list(dict.fromkeys(queue for each in declarers for queue in each.says.serves))
        # `worker -q Q` serves every type in Q. That is not worth showing where Q is another type's queue.
        shown = [queue for queue in served if queue in record.queues or queue not in declared_queues]
        queues, versions = list(dict.fromkeys([record.queue, *shown])), _versions(declarers, by_id)
        found.append(
            TypeStatus(record, versions, served, record.queue in paused, namesakes(declarers), queues)
        )
    return found


def _versions(declarers: Sequence[Declarer], workers: Mapping[str, WorkerRecord]) -> list[Version]:
    """A worker that has its handler from flags declares nothing of its own beside one that has the app's code."""
    alike: dict[tuple[str, int | None, RateLimit | None], list[WorkerRecord]] = {}
    for worker, says in [each for each in declarers if not each.says.by_flags] or declarers:
        alike.setdefault((says.queue, says.concurrency, says.rate), []).append(workers[worker])
    return [Version(*declared, of_version) for declared, of_version in alike.items()]
