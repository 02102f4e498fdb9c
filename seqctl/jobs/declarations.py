"""What workers say about their job types, and what is in force as a result. `deploys.py` gets from one to the other."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from seqctl.db.database import Database
from seqctl.db.declarations import Declared, live_declarations
from seqctl.db.queries import Rows, Statement
from seqctl.policy import payloads
from seqctl.policy.backoff import Backoff
from seqctl.policy.options import backoff_of, check_all
from seqctl.policy.rate import RateLimit, Starts
from seqctl.settings import UNNAMED
from seqctl.work.handler import JOBS


class Limits(NamedTuple):
    concurrency: int | None
    rate: RateLimit | None
    starts: Starts  # those that count against the rate


class Declaration(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one worker's code and settings say about one type. It is stored as JSON."""

    queue: str
    concurrency: int | None = None
    rate: RateLimit | None = None
    backoff: Backoff = Backoff()
    receipts: bool = True
    keep_result_ms: float | None = None
    serves: tuple[str, ...] = ()  # the queues in which this worker takes the type's jobs
    by_flags: bool = False  # it runs `--exec` or `--http`, and knows nothing of the app's code
    loaded_from: str = ""  # see AppName


class Declarer(NamedTuple):
    """A live worker, and its declaration of one type."""

    worker: str
    says: Declaration


class TypeRecord(NamedTuple):
    """What is in force for one type of one app."""

    type: str
    app: str
    queue: str  # where a producer that names no queue puts its jobs
    concurrency: int | None = None
    rate: RateLimit | None = None
    backoff: Backoff = Backoff()
    receipts: bool = True
    keep_result_ms: float | None = None
    queues: tuple[str, ...] = ()  # every queue that it has been declared in; unrouted jobs go to the first
    is_first: bool = True  # no other app had declared the type before
    by_flags: bool = False
    revision: int = 0
    former_app: str = UNNAMED


def _rate(most: int | None, per_ms: int | None) -> RateLimit | None:
    return RateLimit(most, per_ms) if most and per_ms else None


def read_limits(
    concurrency: int | None, rate_max: int | None, rate_per_ms: int | None, starts: str
) -> Limits:
    return Limits(
        concurrency, _rate(rate_max, rate_per_ms), [(at, count) for at, count in payloads.decode(starts)]
    )


def count_running(active: Rows, apps: Mapping[str, str]) -> Counter[str]:
    """From the rows of `count_active`, the jobs of each type that count against the limit of its app in `apps`."""
    running: Counter[str] = Counter()
    for type, app, count in active:
        if app in (None, apps.get(type)):
            running[type] += count
    return running


def declarers(declared: Sequence[Declared]) -> dict[tuple[str, str], list[Declarer]]:
    """By type and app, and then in the order in which the workers started."""
    decoded = {body: msgspec.json.decode(body, type=Declaration) for body in {each.body for each in declared}}
    found: dict[tuple[str, str], list[Declarer]] = {}
    for each in declared:
        declarer = Declarer(each.worker, decoded[each.body])
        found.setdefault((each.name, each.app), []).append(declarer)
    return found


def _record(row: tuple[Any, ...]) -> TypeRecord:
    type, app, queue, concurrency, most, per_ms, backoff, receipts, keep_ms, queues, *rest = row
    is_first, by_flags, revision, former_app = rest
    return TypeRecord(
        type,
        app,
        queue,
        concurrency,
        _rate(most, per_ms),
        backoff_of(check_all(payloads.decode(backoff), Backoff._fields)),
        bool(receipts),
        keep_ms,
        tuple(payloads.decode(queues)),
        bool(is_first),
        bool(by_flags),
        revision,
        former_app,
    )


def record_for(records: Sequence[TypeRecord], queue: str, type: str) -> TypeRecord | None:
    """The record that governs a job. A job does not say which app it belongs to, so its queue has to."""
    of_type = [record for record in records if record.type == type]
    return max(of_type, key=lambda r: (r.queue == queue, queue in r.queues, r.is_first), default=None)


class JobTypes:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._queries = db.queries("jobs")

    def records(self) -> list[TypeRecord]:
        """By type, then app."""
        return list(map(_record, self._db.rows(self._queries("types"))))

    def of_job(self, queue: str, type: str) -> TypeRecord | None:
        return record_for(self.records(), queue, type)

    def declarers(self) -> dict[tuple[str, str], list[Declarer]]:
        """The live workers that declare each type of each app."""
        return declarers(live_declarations(self._db, JOBS.name))

    def queues(self) -> set[str]:
        """The queues in which a worker has handled jobs."""
        return {queue for record in self.records() for queue in record.queues}

    def limits(self, type: str, app: str) -> Limits | None:
        rows = self._db.rows(self._queries("limits", type=type, app=app))
        return next((read_limits(*row) for row in rows), None)

    def running(self, type: str, app: str) -> int:
        """The jobs that count against the type's concurrency, which detached ones do not."""
        return count_running(self._db.rows(self._queries("count_active", types=[type])), {type: app})[type]

    def has_keyed_jobs(self, queue: str, type: str) -> bool:
        """Whether a pending or active job of this type in this queue has an order key or a dedupe key."""
        return bool(self._db.rows(self._queries("has_keyed_jobs", queue=queue, type=type)))

    def has_unfinished_jobs(self, queue: str, type: str) -> bool:
        unkeyed = self._queries("has_unfinished_jobs", queue=queue, type=type)
        return bool(self._db.rows(unkeyed)) or self.has_keyed_jobs(queue, type)

    def remove(self, record: TypeRecord) -> bool:
        return bool(self._db.rows(self.statement("remove_type", record)))

    def statement(self, name: str, record: TypeRecord) -> Statement:
        """One of those in types.sql that write a record."""
        rate, backoff = record.rate, record.backoff
        columns = record._asdict() | {
            "rate_max": rate and rate.max,
            "rate_per_ms": rate and rate.per_ms,
            "backoff": backoff._asdict() | {"delays_ms": backoff.delays_ms or None},
        }
        return self._queries(name, **columns)
