"""From an app's registry, its settings and the worker's options to the handlers that a worker runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from seqctl.client import Client
from seqctl.errors import InvalidInputError, suggestion
from seqctl.handlers.function import Function
from seqctl.handlers.registry import Consumer, Schedule, make_schedule
from seqctl.jobs.app_names import queue_by_flags
from seqctl.messages.locks import RowLocks
from seqctl.messages.rows import RowCheck
from seqctl.messages.sweeps import SEQUENCE_SWEEPS
from seqctl.policy import options as policy
from seqctl.policy.backoff import Backoff
from seqctl.policy.consumers import BUILT_IN_QUEUES, consumer_options
from seqctl.policy.options import Options
from seqctl.schedules.store import QUEUE
from seqctl.schedules.timing import Timing
from seqctl.work.handler import JOBS, MESSAGES, SCHEDULES, Handler, WorkKind
from seqctl.worker import executors
from seqctl.worker.options import WorkerOptions
from seqctl.worker.registry import WorkerRegistry
from seqctl.worker.resources import Resources
from seqctl.worker.state import WorkerState
from seqctl.worker.ticks import tick_action, tick_options

NO_HANDLER = """This worker has no handler. Give it one:
  in Python:      seqctl init --app tasks:app, then seqctl worker
  as a command:   seqctl worker -q QUEUE --exec './handle.sh'
  over HTTP:      seqctl worker --type TYPE --http http://localhost:8000/jobs"""

_JOB_TIMEOUT_MS = 30_000
_SHORTEST_LEASE_MS = 100  # renewal moves a message in steps of this length


class Selected(NamedTuple):
    jobs: list[Handler]
    consumers: list[Handler]
    schedules: list[Handler]


class Handlers:
    def __init__(
        self, client: Client, options: WorkerOptions, state: WorkerState, resources: Resources
    ) -> None:
        self._client = client
        self._settings = client.settings
        self._options = options
        self._state = state
        self._resources = resources
        self._row_locks: RowLocks | None = None

    def select(self) -> Selected:
        """The handlers that the options ask for: all of them, or those of one schedule, one type or some queues."""
        options = self._options
        jobs, consumers, schedules = self._job_types(), self._consumers(), self._schedules()
        if options.schedule:
            _require([options.schedule], (handler.name for handler in schedules), "schedule")
            jobs, consumers, schedules = [], [], [h for h in schedules if h.name == options.schedule]
        elif options.type:
            _require([options.type], (handler.name for handler in jobs), "handler for the job type")
            jobs, consumers = [handler for handler in jobs if handler.name == options.type], []
        if not (jobs or consumers or schedules):
            raise InvalidInputError(NO_HANDLER)
        if options.queues:
            jobs = self._serving(jobs, options.queues, {handler.queue for handler in consumers})
            _require(
                options.queues, (handler.queue for handler in (*jobs, *consumers)), "handler for the queue"
            )
            consumers = [handler for handler in consumers if handler.queue in options.queues]
        return Selected(jobs, consumers, schedules)

    def _serving(self, jobs: Sequence[Handler], queues: Sequence[str], consumed: set[str]) -> list[Handler]:
        """Every type in each of these queues, since `enqueue(queue=...)` can put any job anywhere."""
        declared = {handler.queue for handler in jobs}
        queues = [
            policy.check("queue", q) for q in dict.fromkeys(queues) if q in declared or q not in consumed
        ]
        for queue in queues if jobs else ():
            if (
                queue not in declared
                and (close := suggestion(queue, declared | consumed))
                and self._is_new(queue)
            ):
                raise InvalidInputError(
                    f"There is no handler for the queue {queue!r}.{close} "
                    f"If it is a new queue, add [queues.{queue}] to seqctl.toml."
                )
        return [replace(handler, queue=queue) for queue in queues for handler in jobs]

    def _is_new(self, queue: str) -> bool:
        """Whether the settings, the store's jobs and its past workers have all never named this queue."""
        stores = self._client.stores
        stores.prepare(messages=False)
        store = stores.job_store()
        known = {*self._settings.queues, *store.types.queues(), *WorkerRegistry(store.db).queues()}
        return queue not in known and not store.db.rows(store.queries("any_pending", queue=queue))

    def _handler(
        self, kind: WorkKind, name: str, queue: str, function: Function, given: Options, lease_ms: float
    ) -> Handler:
        return Handler(
            kind=kind,
            name=name,
            queue=queue,
            function=function.call,
            executor=executors.choose(function, given),
            backoff=policy.backoff_of(given),
            timeout_ms=given["timeout_ms"],
            lease_ms=lease_ms,
            options=given,
            decode=function.decode,
            is_stopping=self._state.is_stopping,
        )

    def _external(self, given: Options, where: str) -> Function | None:
        """The handler that `exec` or `http` asks for."""
        if "exec" in given and "http" in given:
            raise InvalidInputError(f"{where} has both exec and http. Keep one.")
        if "exec" in given:
            from seqctl.handlers.exec import ExecHandler

            command = ExecHandler(given["exec"])
            self._resources.add(command.close)
            return Function(command.handle, {})
        if "http" in given:
            from seqctl.handlers.http import HttpHandler

            poster = HttpHandler(
                given["http"],
                given.get("token_command"),
                given.get("idempotent", False),
                conflict=given.get("conflict"),
            )
            self._resources.add_async(poster.close)
            return Function(poster.handle, {})
        return None

    def _tables(self, tables: Mapping[str, Options], names: Iterable[str]) -> dict[str, Options]:
        """The tables of seqctl.toml. With --exec or --http, only those of `names`, each with that handler."""
        if not (external := self._options.external):
            return dict(tables)
        return {
            name: {k: v for k, v in tables.get(name, {}).items() if k not in ("exec", "http")} | external
            for name in names
        }

    def _job_types(self) -> list[Handler]:
        options = self._options
        functions = {} if options.external else self._client.registry.jobs
        tables = self._tables(self._settings.types, [options.type] if options.type else [])
        if options.external and options.type:
            table = tables[options.type]
            queue = next(iter(options.queues), None) or table.get("queue") or self._queue_of(options.type)
            table |= {"queue": queue, "by_flags": True}
        handlers = []
        for type in dict.fromkeys([*functions, *tables]):
            table = tables.get(type, {})
            if function := self._external(table, f"[types.{type}]") or functions.get(type):
                own = (functions[type].options if type in functions else {}) | table
                queue = own.get("queue", "default")
                of_queue = {
                    k: v for k, v in self._settings.queues.get(queue, {}).items() if k in policy.OVERRIDES
                }
                given = {"timeout_ms": _JOB_TIMEOUT_MS} | of_queue | own | {"queue": queue}
                handlers.append(self._handler(JOBS, type, queue, function, given, options.lease_ms))
            elif close := suggestion(type, functions):
                options.log.warn("warning", f"[types.{type}] matches no handler.{close}")
        return handlers

    def _queue_of(self, type: str) -> str:
        self._client.stores.prepare(messages=False)
        return queue_by_flags(self._client.stores.job_store().types.records(), self._settings.name, type)

    def _consumers(self) -> list[Handler]:
        options, registry = self._options, self._client.registry
        consumers = {} if options.external else registry.consumers
        tables = self._tables(self._settings.queues, [] if options.type else options.queues)
        of_jobs = (*(function.options for function in registry.jobs.values()), *self._settings.types.values())
        used = {*consumers, *BUILT_IN_QUEUES, *(given.get("queue", "default") for given in of_jobs)}
        handlers = []
        for queue in dict.fromkeys([*consumers, *tables]):
            table = tables.get(policy.check("queue", queue), {})
            external = self._external(table, f"[queues.{queue}]")
            if consumer := Consumer(external) if external else consumers.get(queue):
                handlers.append(self._consumer(queue, consumer, table))
            elif queue not in used and (close := suggestion(queue, used)):
                options.log.warn("warning", f"[queues.{queue}] matches no handler.{close}")
        return handlers

    def _consumer(self, queue: str, consumer: Consumer, table: Options) -> Handler:
        own = consumer.function.options
        given = consumer_options(queue, own | table)
        given["concurrency"] = own.get("concurrency")  # the settings rank theirs against it
        # The hook may take a row out of "to do".
        given["fails_rows"] = bool(consumer.row and consumer.on_exhausted)
        handler = self._handler(
            MESSAGES, queue, queue, consumer.function, given, max(given["visibility_ms"], _SHORTEST_LEASE_MS)
        )
        hook: Callable[..., Any] | None = consumer.on_exhausted.call if consumer.on_exhausted else None
        if consumer.row is None:
            return replace(handler, on_exhausted=hook)
        if self._row_locks is None:
            stores = self._client.stores
            self._row_locks = RowLocks(stores.db or stores.database("Row checks"), self._settings.db_pool)
            self._resources.add(self._row_locks.close)
        check = RowCheck(consumer.row, self._row_locks)
        return replace(
            handler, function=check.guard(handler.function), on_exhausted=hook and check.guard_exhausted(hook)
        )

    def _schedules(self) -> list[Handler]:
        if self._options.external:
            return []
        schedules = dict(self._client.registry.schedules)
        if self._settings.sequence_sweeps:
            self._client.stores.require_open_sequence("sequence_sweeps")
            schedules |= {name: Schedule(Timing(ms), sweep) for name, (sweep, ms) in SEQUENCE_SWEEPS.items()}
        schedules |= {name: make_schedule(name, table) for name, table in self._settings.schedules.items()}
        return [self._schedule(name, schedule) for name, schedule in schedules.items()]

    def _schedule(self, name: str, schedule: Schedule) -> Handler:
        try:
            action = tick_action(schedule, self._client)
        except InvalidInputError as error:
            raise InvalidInputError(f"Schedule {name!r}: {error}") from None
        return Handler(
            kind=SCHEDULES,
            name=name,
            queue=QUEUE,
            function=action.run,
            executor="thread",
            backoff=Backoff(max_attempts=1),
            timeout_ms=schedule.timeout_ms,
            lease_ms=self._options.lease_ms,
            options=tick_options(schedule, action),
            is_stopping=self._state.is_stopping,
        )


def _require(names: Iterable[str], known: Iterable[str], what: str) -> None:
    available = sorted(set(known))
    for name in names:
        if name not in available:
            advice = suggestion(name, available) or f" There are: {', '.join(available) or 'none'}."
            raise InvalidInputError(f"There is no {what} {name!r}.{advice}")
