"""What a user's program calls: registering handlers, producing work, and running the worker."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from seqctl.db import adapters
from seqctl.db.database import Clock, Plan
from seqctl.errors import InvalidInputError
from seqctl.handlers.function import Function
from seqctl.handlers.registry import Consumer, HandlerRegistry, JobType, make_schedule
from seqctl.job import Job, Payload
from seqctl.jobs import enqueue as producing
from seqctl.jobs.events import Event, Events
from seqctl.jobs.network import NetworkMonitor
from seqctl.message import Message
from seqctl.messages.driver import Driver
from seqctl.messages.rows import Row
from seqctl.policy import payloads as json
from seqctl.policy.backoff import Backoff
from seqctl.policy.ids import row_id
from seqctl.policy.options import CONSUMER, ENQUEUE, JOB, check, check_all
from seqctl.policy.outcomes import COMPLETED, Outcome, PlainError, after_failure
from seqctl.records import Scope
from seqctl.settings import Settings, load_settings
from seqctl.stores import Stores

if TYPE_CHECKING:
    from seqctl.worker.worker import Worker

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class App:
    """Settings come from the arguments, then the environment, then seqctl.toml, and are read on first use.

    An app is safe across threads and after fork.
    """

    def __init__(
        self,
        db_dsn: str | None = None,
        backend: str | None = None,
        redis_dsn: str | None = None,
        *,
        concurrency: int | None = None,
        config: str | Path | None = None,
        network: NetworkMonitor | None = None,
    ) -> None:
        given = {"db_dsn": db_dsn, "backend": backend, "redis_dsn": redis_dsn, "concurrency": concurrency}
        self._given: dict[str, Any] = check_all(given, given) | {"config": config}
        self.network = network
        self.declared = HandlerRegistry()
        self.events = Events()
        self._lock = threading.Lock()
        self._settings: Settings | None = None
        self._stores: Stores | None = None
        self._worker: Worker | None = None

    @property
    def settings(self) -> Settings:
        if self._settings is None:
            self._settings = load_settings(**self._given)
        return self._settings

    @property
    def stores(self) -> Stores:
        if self._stores is None:
            with self._lock:
                self._stores = self._stores or Stores(self.settings, self.events)
        return self._stores

    @property
    def driver(self) -> Driver:
        return self.stores.driver

    def configure(self, **flags: Any) -> None:
        """Override the arguments given to `App`, as the command line's flags do."""
        self._given |= {name: value for name, value in flags.items() if value is not None}
        self.close()
        self._settings = self._stores = None

    def use(self, settings: Settings, clock: Clock | None = None) -> Callable[[], None]:
        """Switch to other stores, for a test. Returns a function that switches back."""
        before = self._settings, self._stores
        self._settings, self._stores = settings, Stores(settings, self.events, clock)

        def restore() -> None:
            self.close()
            self._settings, self._stores = before

        return restore

    def close(self) -> None:
        """Close idle connections. The next call opens new ones."""
        if self._stores:
            self._stores.close()

    # Declaring

    def job(self, type: str, **options: Any) -> Callable[[Callable[[Job[Payload]], Any]], JobType[Payload]]:
        """Register the handler of a job type.

        Options: queue, concurrency, rate, timeout_ms, max_attempts, base_delay_ms, max_delay_ms, jitter,
        delays_ms, spread_ms.
        """
        given = check_all(options, JOB, f" of job type {_name('type', type)!r}")

        def register(function: Callable[[Job[Payload]], Any]) -> JobType[Payload]:
            _add(self.declared.jobs, "Job type", type, Function(function, given))
            return JobType(self, type, function)

        return register

    def consumer(
        self,
        queue: str,
        *,
        row: Row | None = None,
        on_exhausted: Callable[[Message[Any], BaseException], Any] | None = None,
        **options: Any,
    ) -> Callable[[F], F]:
        """Register the consumer of a message queue. `on_exhausted` runs before a message becomes a dead letter.

        Options: concurrency, visibility_ms, timeout_ms, max_reads, base_delay_ms, max_delay_ms, jitter,
        delays_ms, spread_ms.
        """
        given = check_all(options, CONSUMER, f" of queue {_name('queue', queue)!r}")

        def register(function: F) -> F:
            consumer = Consumer(
                Function(function, given), row, on_exhausted and Function(on_exhausted, {}, arguments=2)
            )
            if row and (
                consumer.function.is_async or (consumer.on_exhausted and consumer.on_exhausted.is_async)
            ):
                raise InvalidInputError("A row check lends a blocking connection, so use def, not async def.")
            _add(self.declared.consumers, "Queue", queue, consumer)
            return function

        return register

    def schedule(self, name: str, **options: Any) -> Callable[[F], F]:
        """Run a function of no arguments on one worker, `every_ms` or by `cron` in the time zone `tz`."""
        _name("name", name)
        if "job" in options:
            raise InvalidInputError("To enqueue a job on a schedule, call app.schedule_job(name, type, ...).")

        def register(function: F) -> F:
            _add(self.declared.schedules, "Schedule", name, make_schedule(name, options, function))
            return function

        return register

    def schedule_job(self, name: str, type: str, payload: Any = None, **options: Any) -> None:
        """Enqueue a job `every_ms`, or by `cron` in the time zone `tz`."""
        schedule = make_schedule(check("name", name), options | {"job": type, "payload": payload})
        _add(self.declared.schedules, "Schedule", name, schedule)

    def sweep(self, name: str, *, sql: str, queue: str | None = None, **options: Any) -> None:
        """On a schedule, send each row of `sql` to `queue` unless it already has a message or a dead letter.

        Options: every_ms or cron and tz, key (the column that tells rows apart), limit (messages a pass).
        """
        schedule = make_schedule(check("name", name), options | {"sql": sql, "queue": queue})
        _add(self.declared.schedules, "Schedule", name, schedule)

    def on(self, event: str) -> Callable[[F], F]:
        """Listen for enqueued, started, completed, retry, failed, expired, removed or requeued."""
        _name("name", event)

        def register(listener: F) -> F:
            Function(listener, {})  # a listener that cannot be called would otherwise only ever log
            self.events.add(event, listener)
            return listener

        return register

    # Jobs

    def enqueue(self, type: str, payload: Any = None, *, conn: Any = None, **options: Any) -> str:
        """Store a job and return its id. With `conn`, it is part of that connection's transaction.

        Options: queue, priority, delay_ms, ttl_ms, order_key, dedupe_key, requires_network, and any of the
        type's retry and timeout options.
        """
        return self._follow(self._enqueueing(type, [payload], [json.encode(payload)], options), conn)[0]

    def enqueue_many(
        self, type: str, payloads: Iterable[Any], *, conn: Any = None, **options: Any
    ) -> list[str]:
        """Store all of them or none. `order_key` may be a function of the payload."""
        many = payloads if isinstance(payloads, list | str | bytes | dict) else list(payloads)
        return self._follow(self._enqueueing(type, many, json.encode_all(many), options), conn)

    async def aenqueue(self, type: str, payload: Any = None, *, conn: Any = None, **options: Any) -> str:
        return (
            await self._afollow(self._enqueueing(type, [payload], [json.encode(payload)], options), conn)
        )[0]

    async def aenqueue_many(
        self, type: str, payloads: Iterable[Any], *, conn: Any = None, **options: Any
    ) -> list[str]:
        many = payloads if isinstance(payloads, list | str | bytes | dict) else list(payloads)
        return await self._afollow(self._enqueueing(type, many, json.encode_all(many), options), conn)

    def _enqueueing(
        self, type: str, many: Any, raws: list[bytes], options: dict[str, Any]
    ) -> Plan[list[str]]:
        keys = producing.order_keys(options.pop("order_key", None), many)
        given = check_all(options, ENQUEUE)
        function = self.declared.jobs.get(check("type", type))
        if function:
            function.check(raws, f"job type {type!r}", many)
        if "queue" not in given:
            declared = function and function.options.get("queue", "default")
            given["queue"] = self.settings.types.get(type, {}).get("queue", declared)
        stored = yield from producing.enqueueing(
            self.stores.job_store(check=False).queries, type, raws, keys, given
        )
        if "enqueued" in self.events.listeners:
            for index, (id, queue) in enumerate(stored):
                if queue is not None:
                    job: Job = Job(id, queue, 0, raws[index], 1, type, given.get("priority", 0))
                    job.payload, job.order_key = many[index], (keys and keys[index]) or None
                    self.events.emit(Event("enqueued", job))
        return [row[0] for row in stored]

    def _follow(self, plan: Plan[T], conn: Any) -> T:
        db = self.stores.job_store(check=conn is None).db
        return db.execute(plan) if conn is None or db.label == "memory" else adapters.execute(db, plan, conn)

    async def _afollow(self, plan: Plan[T], conn: Any) -> T:
        db = self.stores.job_store(check=False).db
        if conn is None or db.label == "memory":
            return await asyncio.to_thread(self._follow, plan, None)
        return await adapters.aexecute(db, plan, conn)

    def retry(self, id: str) -> bool:
        """Make a failed job pending again, with all its attempts. False if there is no such failed job."""
        return any(self.stores.jobs.retry(_one(id)))

    def remove(self, id: str) -> bool:
        """Delete a job in any state. If it is running, its signal is set."""
        return any(self.stores.jobs.remove(_one(id)))

    def complete(self, id: str) -> bool:
        """Finish a detached job. False if there is no such detached job."""
        return self.stores.jobs.finish_detached(id, lambda job: COMPLETED)

    def fail(self, id: str, error: BaseException | str | None = None) -> bool:
        """Fail the attempt of a detached job, as if its handler had raised `error`."""
        failure = error if isinstance(error, BaseException) else PlainError(error or "External task failed")

        def decide(job: Job) -> Outcome:
            declared = self.stores.job_store().types().get(job.type)  # by the worker that detached it
            policy = declared.backoff if declared else Backoff()
            offline = bool(job.requires_network and self.network and not self.network.is_online())
            return after_failure(failure, job.attempt, job.backoff(policy), offline=offline)

        return self.stores.jobs.finish_detached(id, decide)

    # Messages

    def send(self, queue: str, payload: Any = None, *, delay_ms: float = 0, conn: Any = None) -> str:
        """Send a message and return its id. On Postgres and SQLite, `conn` makes it part of that transaction."""
        return self.driver.send(queue, payload, delay_ms=delay_ms, conn=conn)

    def send_many(
        self, queue: str, payloads: Iterable[Any], *, delay_ms: float = 0, conn: Any = None
    ) -> list[str]:
        return self.driver.send_many(queue, payloads, delay_ms=delay_ms, conn=conn)

    async def asend(self, queue: str, payload: Any = None, *, delay_ms: float = 0, conn: Any = None) -> str:
        return (await self.driver.asend_many(queue, [payload], delay_ms=delay_ms, conn=conn))[0]

    async def asend_many(
        self, queue: str, payloads: Iterable[Any], *, delay_ms: float = 0, conn: Any = None
    ) -> list[str]:
        return await self.driver.asend_many(queue, payloads, delay_ms=delay_ms, conn=conn)

    # Working

    def worker(self, **choices: Any) -> "Worker":
        """A worker for this app's handlers. It takes the fields of `seqctl.worker.assemble.WorkerOptions`."""
        from seqctl.worker.assemble import WorkerOptions, assemble

        self._worker = assemble(
            self.declared, self.settings, self.stores, self.network, WorkerOptions(**choices)
        )
        return self._worker

    def run(self, *, drain: bool = False, burst: bool = False, **choices: Any) -> None:
        """Run the worker in this process, until SIGTERM, SIGINT or `stop()`.

        `drain` also returns once no work is left, and `burst` once none is due. Further choices: queues,
        lease_ms, grace_ms.
        """
        self.worker(drain=drain, burst=burst, **choices).run()

    async def arun(self, *, drain: bool = False, burst: bool = False, **choices: Any) -> None:
        """Like `run`, with async handlers on the current event loop. Cancel it to stop gracefully."""
        worker = await asyncio.to_thread(self.worker, drain=drain, burst=burst, **choices)
        await worker.arun()

    def stop(self) -> None:
        """Ask the running worker to finish what it has and return."""
        if self._worker:
            self._worker.stop()


def _name(kind: str, name: object) -> str:
    if callable(name):
        raise InvalidInputError(
            f'This decorator needs a name: write it with ("{getattr(name, "__name__", "")}").'
        )
    return str(check(kind, name))


def _add(declared: dict[str, T], what: str, name: str, value: T) -> None:
    if name in declared:
        raise InvalidInputError(f"{what} {name!r} is declared twice. Rename one of them.")
    declared[name] = value


def _one(id: object) -> Scope:
    return Scope([number for number in [row_id(id)] if number is not None])
