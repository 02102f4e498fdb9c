"""What a user's program calls. It registers handlers, and hands everything else to the client or the worker."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from seqctl.client import Client
from seqctl.db.database import Clock
from seqctl.errors import InvalidInputError
from seqctl.handlers.function import Function
from seqctl.handlers.registry import HandlerRegistry, make_consumer, make_schedule
from seqctl.job import Job
from seqctl.job_type import JobType
from seqctl.jobs.events import Events
from seqctl.jobs.network import NetworkMonitor
from seqctl.message import Message
from seqctl.messages.driver import Driver
from seqctl.messages.rows import Row
from seqctl.options import (
    ConsumerOptions,
    Duration,
    EnqueueManyOptions,
    EnqueueOptions,
    JobOptions,
    RunOptions,
    ScheduleJobOptions,
    ScheduleOptions,
    SweepOptions,
)
from seqctl.policy.ids import row_id
from seqctl.policy.options import CONSUMER, JOB, check, check_all
from seqctl.policy.outcomes import PlainError
from seqctl.records import Scope
from seqctl.settings import Settings, load_settings
from seqctl.stores import Stores
from seqctl.work.context import Payload

if TYPE_CHECKING:
    from seqctl.jobs.info import JobInfo
    from seqctl.lookup import Lookup
    from seqctl.work.row import Settlement
    from seqctl.worker.worker import Worker

F = TypeVar("F", bound=Callable[..., Any])


class App:
    """Settings come from the arguments, then the environment, then seqctl.toml, and are read on first use.

    Give each app that shares a store a `name` of its own. An app is safe across threads and after fork.
    """

    def __init__(
        self,
        db_dsn: str | None = None,
        backend: str | None = None,
        redis_dsn: str | None = None,
        *,
        name: str | None = None,
        concurrency: int | None = None,
        config: str | Path | None = None,
        network: NetworkMonitor | None = None,
    ) -> None:
        stores = {"db_dsn": db_dsn, "backend": backend, "redis_dsn": redis_dsn}
        given = {**stores, "name": name, "concurrency": concurrency}
        self._given: dict[str, Any] = check_all(given, given) | {"config": config}
        self.network = network
        self.registry = HandlerRegistry()
        self.events = Events()
        self._lock = threading.Lock()
        self._settings: Settings | None = None
        self._client: Client | None = None
        self._lookup: Lookup | None = None
        self._worker: Worker | None = None
        self._stop_requested = False

    @property
    def settings(self) -> Settings:
        if self._settings is None:
            self._settings = load_settings(**self._given)
        return self._settings

    @property
    def client(self) -> Client:
        if self._client is None:
            with self._lock:
                self._client = self._client or Client(
                    Stores(self.settings, self.events), self.settings, self.registry
                )
        return self._client

    @property
    def stores(self) -> Stores:
        return self.client.stores

    @property
    def driver(self) -> Driver:
        return self.client.stores.driver

    def configure(self, **flags: Any) -> None:
        """Override the arguments given to `App`, as the command line's flags do."""
        self._given |= {name: value for name, value in flags.items() if value is not None}
        self.close()
        self._settings = self._client = None

    def use(self, settings: Settings, clock: Clock | None = None) -> Callable[[], None]:
        """Switch to other stores, for a test. Returns a function that switches back."""
        before = self._settings, self._client
        self._settings, self._client = (
            settings,
            Client(Stores(settings, self.events, clock), settings, self.registry),
        )

        def restore() -> None:
            self.close()
            self._settings, self._client = before

        return restore

    def close(self) -> None:
        """Close idle connections. The next call opens new ones."""
        if self._client:
            self._client.stores.close()

    # Registering

    def job(
        self, type: str, **options: Unpack[JobOptions]
    ) -> Callable[[Callable[[Job[Payload]], Any]], JobType[Payload]]:
        """Register the handler of a job type."""
        type = _name("type", type)
        given = check_all(options, JOB, f" of job type {type!r}")

        def register(function: Callable[[Job[Payload]], Any]) -> JobType[Payload]:
            self.registry.add_job(type, Function(function, given))
            return JobType(type, function, lambda: self.client)

        return register

    def consumer(
        self,
        queue: str,
        *,
        row: Row | None = None,
        on_exhausted: Callable[[Message[Any], BaseException], Any] | None = None,
        **options: Unpack[ConsumerOptions],
    ) -> Callable[[F], F]:
        """Register the consumer of a message queue. `on_exhausted` runs before a message becomes a dead letter."""
        queue = _name("queue", queue)
        given = check_all(options, CONSUMER, f" of queue {queue!r}")

        def register(function: F) -> F:
            self.registry.add_consumer(queue, make_consumer(function, given, row, on_exhausted))
            return function

        return register

    def schedule(self, name: str, **options: Unpack[ScheduleOptions]) -> Callable[[F], F]:
        """Run a function of no arguments on one worker, `every_ms` or by `cron` in the time zone `tz`."""
        name = _name("name", name)
        if "job" in options:
            raise InvalidInputError("To enqueue a job on a schedule, call app.schedule_job(name, type, ...).")

        def register(function: F) -> F:
            self.registry.add_schedule(name, make_schedule(name, options, function))
            return function

        return register

    def schedule_job(
        self, name: str, type: str, payload: Any = None, **options: Unpack[ScheduleJobOptions]
    ) -> None:
        """Enqueue a job `every_ms`, or by `cron` in the time zone `tz`."""
        schedule = make_schedule(check("name", name), {**options, "job": type, "payload": payload})
        self.registry.add_schedule(name, schedule)

    def sweep(
        self, name: str, *, sql: str, queue: str | None = None, **options: Unpack[SweepOptions]
    ) -> None:
        """On a schedule, send each row of `sql` to `queue` unless it already has a message or a dead letter."""
        self.registry.add_schedule(
            name, make_schedule(check("name", name), {**options, "sql": sql, "queue": queue})
        )

    def on(self, event: str) -> Callable[[F], F]:
        """Listen for enqueued, started, completed, retry, failed, expired, removed or requeued."""
        _name("name", event)

        def register(listener: F) -> F:
            Function(listener, {})  # a listener that cannot be called would otherwise only ever log
            self.events.add(event, listener)
            return listener

        return register

    # Jobs

    def enqueue(
        self, type: str, payload: Any = None, *, conn: Any = None, **options: Unpack[EnqueueOptions]
    ) -> str:
        """Store a job and return its id. With `conn`, it is part of that connection's transaction."""
        return self.client.enqueue_one(type, payload, options, conn)

    def enqueue_many(
        self, type: str, payloads: Iterable[Any], *, conn: Any = None, **options: Unpack[EnqueueManyOptions]
    ) -> list[str]:
        """Store all of them or none. `order_key` may be a function of the payload."""
        client = self.client
        return client.enqueue(client.new_jobs(type, payloads, options), conn).ids

    async def aenqueue(
        self, type: str, payload: Any = None, *, conn: Any = None, **options: Unpack[EnqueueOptions]
    ) -> str:
        client = self.client
        return (await client.aenqueue(client.new_job(type, payload, options), conn)).ids[0]

    async def aenqueue_many(
        self, type: str, payloads: Iterable[Any], *, conn: Any = None, **options: Unpack[EnqueueManyOptions]
    ) -> list[str]:
        client = self.client
        return (await client.aenqueue(client.new_jobs(type, payloads, options), conn)).ids

    def get(self, id: str) -> "JobInfo | None":
        """A job in any state. None if it is unknown, or has finished and has no receipt."""
        return self._looking().get(id)

    async def aget(self, id: str) -> "JobInfo | None":
        return await asyncio.to_thread(self.get, id)

    def wait(self, id: str, timeout_ms: Duration | None = None) -> "JobInfo":
        """Wait until a job has failed or finished. Raises `TimeoutError`, or `NotFoundError` if it is unknown."""
        return self._looking().wait(id, timeout_ms)

    async def await_job(self, id: str, timeout_ms: Duration | None = None) -> "JobInfo":
        return await self._looking().await_job(id, timeout_ms)

    def _looking(self) -> "Lookup":
        from seqctl.lookup import Lookup

        stores = self.stores
        with self._lock:
            if self._lookup is None or self._lookup.stores is not stores:
                self._lookup = Lookup(stores)
            return self._lookup

    def retry(self, id: str) -> bool:
        """Make a failed job pending again, with all its attempts. False if there is no such failed job."""
        return any(self.stores.jobs.retry(_one(id)))

    def remove(self, id: str) -> bool:
        """Delete a job in any state. If it is running, its signal is set."""
        return any(self.stores.jobs.remove(_one(id)))

    def complete(self, id: str, *, external_id: str | None = None) -> bool:
        """Finish a detached job. False if there is none, or if it is now detached under another `external_id`."""
        return self._count(self.client.complete(id, external_id))

    def fail(
        self, id: str, error: BaseException | str | None = None, *, external_id: str | None = None
    ) -> bool:
        """Fail the attempt of a detached job, as if its handler had raised `error`. Returns as `complete` does."""
        failure = error if isinstance(error, BaseException) else PlainError(error or "External task failed")
        online = not self.network or self.network.is_online()
        return self._count(self.client.fail(id, external_id, failure, online=online))

    def _count(self, answer: "Settlement | None") -> bool:
        """Add the answer for a detached job to history. Returns whether there was one."""
        from seqctl.worker.history.answers import record_answer

        if answer is not None:
            record_answer(self.stores.job_store().db, answer)
        return answer is not None

    # Messages

    def send(self, queue: str, payload: Any = None, *, delay_ms: Duration = 0, conn: Any = None) -> str:
        """Send a message and return its id. On Postgres and SQLite, `conn` makes it part of that transaction."""
        return self.client.send_one(queue, payload, delay_ms, conn)

    def send_many(
        self, queue: str, payloads: Iterable[Any], *, delay_ms: Duration = 0, conn: Any = None
    ) -> list[str]:
        client = self.client
        return client.send(client.new_messages(queue, payloads, delay_ms), conn)

    async def asend(
        self, queue: str, payload: Any = None, *, delay_ms: Duration = 0, conn: Any = None
    ) -> str:
        client = self.client
        return (await client.asend(client.new_message(queue, payload, delay_ms), conn))[0]

    async def asend_many(
        self, queue: str, payloads: Iterable[Any], *, delay_ms: Duration = 0, conn: Any = None
    ) -> list[str]:
        client = self.client
        return await client.asend(client.new_messages(queue, payloads, delay_ms), conn)

    # Working

    def worker(self, **options: Any) -> "Worker":
        """A worker for this app's handlers. It takes the fields of `seqctl.worker.options.WorkerOptions`."""
        from seqctl.worker.assemble import assemble
        from seqctl.worker.options import WorkerOptions

        self._worker = assemble(self.client, self.network, WorkerOptions(**options), self)
        return self._worker

    def run(self, *, drain: bool = False, burst: bool = False, **options: Unpack[RunOptions]) -> None:
        """Run the worker in this process, until SIGTERM, SIGINT or `stop()`.

        `drain` also returns once no work is left, and `burst` once none is due. Without them, it waits for a store
        that is down.
        """
        self._stop_requested = False
        if worker := self._start({**options, "drain": drain, "burst": burst}):
            worker.run()

    async def arun(self, *, drain: bool = False, burst: bool = False, **options: Unpack[RunOptions]) -> None:
        """Like `run`, with async handlers on the current event loop. Cancel it to stop gracefully."""
        self._stop_requested = False
        try:
            worker = await asyncio.to_thread(self._start, {**options, "drain": drain, "burst": burst})
        except asyncio.CancelledError:
            self.stop()  # ends the wait for the store
            raise
        if worker:
            await worker.arun()

    def _start(self, options: dict[str, Any]) -> "Worker | None":
        """Build the worker once its store is up. None if it was stopped before that."""
        from seqctl.worker.log import Log
        from seqctl.worker.startup import build_when_store_is_up

        log = options["log"] = options.get("log") or Log.default()
        worker = build_when_store_is_up(
            lambda: self.worker(**options),
            self.stores,
            log,
            wait=not (options["drain"] or options["burst"]),
            stopped=lambda: self._stop_requested,
        )
        if worker and self._stop_requested:
            worker.stop()
        return worker

    def stop(self) -> None:
        """Ask the running worker to finish what it has and return."""
        self._stop_requested = True
        if self._worker:
            self._worker.stop()


def _name(kind: str, name: object) -> str:
    if callable(name):
        raise InvalidInputError(
            f'This decorator needs a name: write it with ("{getattr(name, "__name__", "")}").'
        )
    return str(check(kind, name))


def _one(id: object) -> Scope:
    return Scope([number for number in [row_id(id)] if number is not None])
