"""From an app's declarations, the settings and the flags to handlers, each with its policy."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from seqctl.errors import InvalidInputError, suggestion
from seqctl.handlers.function import Function
from seqctl.handlers.registry import Consumer, Enqueue, HandlerRegistry, Schedule, make_schedule
from seqctl.jobs.enqueue import enqueueing
from seqctl.messages.locks import RowLocks
from seqctl.messages.rows import RowCheck
from seqctl.messages.sweeps import SEQUENCE_SWEEPS, BadRowsError, Sweep, run_sweep
from seqctl.policy import options, payloads
from seqctl.policy.backoff import Backoff
from seqctl.policy.options import Options
from seqctl.schedules.source import QUEUE, Tick
from seqctl.schedules.timing import Timing
from seqctl.settings import Settings
from seqctl.stores import Stores
from seqctl.work import Handler
from seqctl.worker.options import WorkerOptions

_SHORTEST_LEASE_MS = 100  # renewal moves a message in steps of this length


class Handlers:
    def __init__(
        self, declared: HandlerRegistry, settings: Settings, stores: Stores, choices: WorkerOptions
    ) -> None:
        self.cleanups: list[Callable[[], Any]] = []
        self.async_cleanups: list[Callable[[], Awaitable[Any]]] = []
        self.failing_rows: set[str] = set()  # the queues whose on_exhausted may take a row out of "to do"
        self._declared = declared
        self._settings = settings
        self._stores = stores
        self._choices = choices
        self._row_locks: RowLocks | None = None

    def _external(self, given: Options, where: str) -> Function | None:
        """The handler that `exec` or `http` asks for."""
        if "exec" in given and "http" in given:
            raise InvalidInputError(f"{where} has both exec and http. Keep one.")
        if "exec" in given:
            from seqctl.handlers.exec import ExecHandler

            command = ExecHandler(given["exec"], self._choices.exec_stdout)
            self.cleanups.append(command.close)
            return Function(command.handle, {})
        if "http" in given:
            from seqctl.handlers.http import HttpHandler

            poster = HttpHandler(
                given["http"],
                given.get("token_command"),
                given.get("idempotent", False),
                conflict=given.get("conflict"),
            )
            self.async_cleanups.append(poster.close)
            return Function(poster.handle, {})
        return None

    def _tables(self, tables: Any, names: Iterable[str]) -> dict[str, Options]:
        """The settings' tables; with --exec or --http, only those of `names`, with that handler."""
        if not self._choices.external:
            return dict(tables)
        plain = {
            name: {k: v for k, v in tables.get(name, {}).items() if k not in ("exec", "http")}
            for name in names
        }
        return {name: table | self._choices.external for name, table in plain.items()}

    def job_types(self) -> list[Handler]:
        choices = self._choices
        functions = {} if choices.external else self._declared.jobs
        tables = self._tables(self._settings.types, [choices.type] if choices.type else [])
        if choices.external and choices.type:
            tables[choices.type] = self._inherited(choices.type) | tables[choices.type]
            tables[choices.type] |= {"queue": choices.queues[0]} if choices.queues else {}
        handlers = []
        for type in dict.fromkeys([*functions, *tables]):
            table = tables.get(type, {})
            if function := self._external(table, f"[types.{type}]") or functions.get(type):
                own = (functions[type].options if type in functions else {}) | table
                queue = own.get("queue", "default")
                of_queue = self._settings.queues.get(queue, {})
                given = {name: of_queue[name] for name in options.OVERRIDES if name in of_queue} | own
                handlers.append(
                    _handler("jobs", type, queue, function, {"timeout_ms": 30_000} | given, choices.lease_ms)
                )
            elif close := suggestion(type, functions):
                choices.log.note("warning", f"[types.{type}] matches no handler.{close}", level="warning")
        return handlers

    def _inherited(self, type: str) -> Options:
        """A handler given by flags must not wipe out the queue and limits that others declared for its type."""
        self._stores.prepare()
        known = self._stores.job_store().types().get(type)
        given = {name: getattr(known, name, None) for name in ("queue", "concurrency", "rate")}
        return {name: value for name, value in given.items() if value is not None}

    def consumers(self) -> list[Handler]:
        choices = self._choices
        consumers = {} if choices.external else self._declared.consumers
        tables = self._tables(self._settings.queues, [] if choices.type else choices.queues)
        of_jobs = (
            *(function.options for function in self._declared.jobs.values()),
            *self._settings.types.values(),
        )
        used = {*consumers, *options.BUILT_IN_QUEUES, *(given.get("queue", "default") for given in of_jobs)}
        handlers = []
        for queue in dict.fromkeys([*consumers, *tables]):
            table = tables.get(options.check("queue", queue), {})
            external = self._external(table, f"[queues.{queue}]")
            if consumer := Consumer(external) if external else consumers.get(queue):
                own = consumer.function.options
                given = options.consumer_options(queue, own | table)
                given["concurrency"] = own.get("concurrency")  # the settings rank theirs against it
                lease_ms = max(given["visibility_ms"], _SHORTEST_LEASE_MS)
                handler = _handler("messages", queue, queue, consumer.function, given, lease_ms)
                handler.on_exhausted = consumer.on_exhausted.call if consumer.on_exhausted else None
                handlers.append(self._with_row_check(handler, consumer))
            elif queue not in used and (close := suggestion(queue, used)):
                choices.log.note("warning", f"[queues.{queue}] matches no handler.{close}", level="warning")
        return handlers

    def _with_row_check(self, handler: Handler, consumer: Consumer) -> Handler:
        if consumer.row is None:
            return handler
        if self._row_locks is None:
            self._row_locks = RowLocks(
                self._stores.db or self._stores.database("Row checks"), self._settings.db_pool
            )
            self.cleanups.append(self._row_locks.close)
        check = RowCheck(consumer.row, self._row_locks)
        hook = handler.on_exhausted and check.guard_exhausted(handler.on_exhausted)
        if hook is not None:
            self.failing_rows.add(handler.queue)
        return replace(handler, function=check.guard(handler.function), on_exhausted=hook)

    def schedules(self) -> dict[str, Schedule]:
        if self._choices.external:
            return {}
        planned = {name: make_schedule(name, table) for name, table in self._settings.schedules.items()}
        if self._settings.sequence_sweeps:
            if not (self._stores.db and self._stores.db.dialect == "postgres"):
                raise InvalidInputError(
                    "sequence_sweeps needs SEQ_DB_DSN to be open-sequence's Postgres database."
                )
            planned = {
                name: Schedule(Timing(ms), sweep) for name, (sweep, ms) in SEQUENCE_SWEEPS.items()
            } | planned
        return self._declared.schedules | planned

    def of_schedule(self, name: str, schedule: Schedule) -> Handler:
        action, stores = schedule.action, self._stores
        call: Callable[[Tick], Any]
        if isinstance(action, Function):
            call, what = lambda tick: action.call(), f"call {getattr(action.call, '__name__', 'a function')}"
        elif isinstance(action, Enqueue):
            call, what = partial(_enqueue, stores, action), f"enqueue {action.type}"
        else:
            call, what = partial(_sweep, stores, action), f"sweep {action.queue or ''}".strip()
        given = {"timing": schedule.timing, "action": what}
        once = Backoff(max_attempts=1)
        return Handler(
            "schedules",
            name,
            QUEUE,
            call,
            False,
            once,
            schedule.timeout_ms,
            self._choices.lease_ms,
            given,
        )


def _handler(
    kind: Any, name: str, queue: str, function: Function, given: Options, lease_ms: float
) -> Handler:
    policy = options.backoff_of(given), given["timeout_ms"], lease_ms
    return Handler(kind, name, queue, function.call, function.is_async, *policy, given, function.decode)


def _enqueue(stores: Stores, action: Enqueue, tick: Tick) -> None:
    store = stores.job_store()
    given = {"queue": action.queue, "dedupe_key": f"{tick.id} {tick.due_at}"}  # a repeated tick adds nothing
    ((id, _),) = store.db.execute(
        enqueueing(store.queries, action.type, [payloads.encode(action.payload)], None, given)
    )
    tick.detail = f"enqueued job {id}"


def _sweep(stores: Stores, sweep: Sweep, tick: Tick) -> None:
    try:
        sent, skipped, tick.position = run_sweep(
            sweep, stores.database("Sweeps"), stores.driver, tick.position
        )
    except BadRowsError as error:
        tick.position = error.position
        raise
    tick.detail = f"sent {sent:,}, skipped {skipped:,} already queued or dead"
