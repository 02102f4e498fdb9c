"""The one way in which work is enqueued, sent and answered: for the library, the command line and schedules."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from seqctl.db.adapters import PreparedInsert
from seqctl.db.database import Plan
from seqctl.handlers.registry import HandlerRegistry
from seqctl.job import Job
from seqctl.jobs.enqueue import KEYS, Enqueued, NewJobs, new_jobs, plan_enqueue
from seqctl.jobs.events import Event
from seqctl.jobs.row import ACTIVE, JobRow
from seqctl.messages.driver import micros
from seqctl.options import Duration
from seqctl.policy import payloads
from seqctl.policy.backoff import Backoff
from seqctl.policy.ids import row_id
from seqctl.policy.options import check
from seqctl.policy.outcomes import COMPLETED, Outcome, after_failure
from seqctl.settings import Settings
from seqctl.stores import Stores
from seqctl.work.context import NoAttempt
from seqctl.work.row import Settlement

_MOST_PREPARED = 512
_DETACH_WAIT_S = 2
_DETACH_POLL_S = 0.02


class NewMessages(NamedTuple):
    queue: str
    raws: Sequence[bytes]
    delay_us: int


def _listed(values: Iterable[Any]) -> Any:
    """Text or a dict is passed on as it is, to be refused as "not a list"."""
    return values if isinstance(values, list | str | bytes | dict) else list(values)


class Client:
    """There are two steps: a `new_` method checks everything and does no I/O, then `enqueue` or `send` stores it.

    A single item in a caller's transaction takes a short cut, because the application's own commits wait for it: both
    steps are taken once, and later calls with the same options only put their payload in the resulting statement.
    """

    def __init__(self, stores: Stores, settings: Settings, registry: HandlerRegistry) -> None:
        self.stores = stores
        self.settings = settings
        self.registry = registry
        self._listeners = stores.events.listeners
        self._prepared_job = lru_cache(_MOST_PREPARED, typed=True)(self._prepare_job)
        self._prepared_message = lru_cache(_MOST_PREPARED, typed=True)(self._prepare_message)

    def new_job(self, type: str, payload: Any, options: Mapping[str, Any]) -> NewJobs:
        return self._checked(type, [payloads.encode(payload)], [payload], options)

    def new_jobs(self, type: str, values: Iterable[Any], options: Mapping[str, Any]) -> NewJobs:
        many = _listed(values)
        return self._checked(type, payloads.encode_all(many), many, options)

    def new_encoded_jobs(self, type: str, raws: Sequence[bytes], options: Mapping[str, Any]) -> NewJobs:
        """From payloads that `payloads.encode` has returned, such as the lines of a file."""
        return self._checked(type, raws, (), options)

    def _checked(
        self, type: str, raws: Sequence[bytes], values: Sequence[Any], options: Mapping[str, Any]
    ) -> NewJobs:
        jobs = new_jobs(type, self._route(type), raws, values, options, self.settings.name)
        if function := self.registry.jobs.get(type):
            function.check(raws, f"job type {type!r}", values)
        return jobs

    def _route(self, type: str) -> str | None:
        """The type's queue, if this process knows it."""
        function = self.registry.jobs.get(check("type", type))
        declared = function.options.get("queue", "default") if function else None
        route: str | None = self.settings.types.get(type, {}).get("queue", declared)
        return route

    def enqueue(self, jobs: NewJobs, conn: Any = None) -> Enqueued:
        """With `conn`, the jobs are part of that connection's transaction."""
        if conn is None:
            self.stores.job_store()  # checks the schema; with `conn` we open no connection of our own
        return self.stores.job_producer.execute(self.plan(jobs, conn), conn)

    def enqueue_one(self, type: str, payload: Any, options: Mapping[str, Any], conn: Any) -> str:
        if conn is not None and "enqueued" not in self._listeners and KEYS.isdisjoint(options):
            try:
                function = self.registry.jobs.get(type)
                insert = self._prepared_job(type, function, conn.__class__, **options)
            except TypeError:  # a value that cannot be hashed, such as a list of delays
                insert = None
            if insert:
                raw = payloads.encode(payload)
                if function:
                    function.check([raw], f"job type {type!r}", [payload])
                if id := insert(conn, raw):
                    return id
        return self.enqueue(self.new_job(type, payload, options), conn).ids[0]

    def _prepare_job(
        self, type: str, function: object, kind: Any, /, **options: Any
    ) -> PreparedInsert | None:
        """`function` is there for the cache's key: a handler that is registered later changes the job's queue.

        `kind` is the class of the caller's connection, and stands in for it in the plan.
        """
        jobs = new_jobs(type, self._route(type), [b""], (), options, self.settings.name)
        return self.stores.job_producer.prepare(self.plan(jobs, kind), kind)

    async def aenqueue(self, jobs: NewJobs, conn: Any = None) -> Enqueued:
        producer = self.stores.job_producer
        if producer.joins(conn):
            return await producer.aexecute(self.plan(jobs, conn), conn)
        return await asyncio.to_thread(self.enqueue, jobs)

    def plan(self, jobs: NewJobs, conn: Any = None) -> Plan[Enqueued]:
        """The statements of an enqueue, for a caller that runs them in a transaction of its own."""
        producer = self.stores.job_producer
        plan = plan_enqueue(producer.queries, jobs, producer.notify_locks[conn is not None])
        return self._announcing(plan, jobs) if "enqueued" in self._listeners else plan

    def _announcing(self, plan: Plan[Enqueued], jobs: NewJobs) -> Plan[Enqueued]:
        enqueued = yield from plan
        type, priority = jobs.shared["type"], jobs.shared["priority"]
        for index, (id, raw) in enumerate(zip(enqueued.ids, jobs.raws, strict=True)):
            if enqueued.queue is not None:
                key = jobs.order_keys[index] if jobs.order_keys else None
                row = JobRow(id, enqueued.queue, 0, raw, 1, type, priority, order_key=key)
                payload = jobs.values[index] if jobs.values else payloads.readable(raw)
                self.stores.events.emit(Event("enqueued", Job(NoAttempt(row), payload)))
        return enqueued

    def new_message(self, queue: str, payload: Any, delay_ms: Duration) -> NewMessages:
        return self._checked_messages(queue, [payloads.encode(payload, allow_nul=False)], [payload], delay_ms)

    def new_messages(self, queue: str, values: Iterable[Any], delay_ms: Duration) -> NewMessages:
        many = _listed(values)
        return self._checked_messages(queue, payloads.encode_all(many, allow_nul=False), many, delay_ms)

    def _checked_messages(
        self, queue: str, raws: Sequence[bytes], values: Sequence[Any], delay_ms: Duration
    ) -> NewMessages:
        if consumer := self.registry.consumers.get(queue := check("queue", queue)):
            consumer.function.check(raws, f"the consumer of {queue!r}", values)
        return NewMessages(queue, raws, micros("delay_ms", delay_ms))

    def send_one(self, queue: str, payload: Any, delay_ms: Duration, conn: Any) -> str:
        try:
            insert = conn is not None and self._prepared_message(queue, delay_ms, conn.__class__)
        except TypeError:  # a value that cannot be hashed, which `new_message` refuses
            insert = None
        if insert:
            raw = payloads.encode(payload, allow_nul=False)
            if consumer := self.registry.consumers.get(queue):
                consumer.function.check([raw], f"the consumer of {queue!r}", [payload])
            if id := insert(conn, raw):
                return id
        return self.send(self.new_message(queue, payload, delay_ms), conn)[0]

    def _prepare_message(self, queue: str, delay_ms: Duration, kind: Any) -> PreparedInsert | None:
        return self.stores.driver.prepare_insert(check("queue", queue), micros("delay_ms", delay_ms), kind)

    def send(self, messages: NewMessages, conn: Any = None) -> list[str]:
        return self.stores.driver.insert(*messages, conn)

    async def asend(self, messages: NewMessages, conn: Any = None) -> list[str]:
        return await self.stores.driver.ainsert(*messages, conn)

    def complete(self, id: str, external_id: str | None) -> Settlement | None:
        return self._answer(id, external_id, lambda row: COMPLETED)

    def fail(
        self, id: str, external_id: str | None, error: BaseException, *, online: bool
    ) -> Settlement | None:
        def judge(row: JobRow) -> Outcome:
            declared = self.stores.job_store().types.of_job(row.queue, row.type)
            backoff = row.backoff(declared.backoff if declared else Backoff())
            return after_failure(
                error, row.attempt, backoff, offline=bool(row.requires_network) and not online
            )

        return self._answer(id, external_id, judge)

    def _answer(
        self, id: str, external_id: str | None, judge: Callable[[JobRow], Outcome]
    ) -> Settlement | None:
        """Settle a detached job. The outside system may be quicker than the handler, so wait a little for it."""
        store, number = self.stores.job_store(), row_id(id)
        expected = None if external_id is None else check("external_id", external_id)
        give_up_at = time.monotonic() + _DETACH_WAIT_S
        while number is not None and (rows := store.rows([number], ACTIVE)):
            (row,) = rows
            if row.external_id is None:
                if time.monotonic() > give_up_at:
                    break
                time.sleep(_DETACH_POLL_S)
            elif expected not in (None, row.external_id):
                break
            elif store.settle_and_wake([answer := Settlement(row, judge(row))]):
                return answer
        return None
