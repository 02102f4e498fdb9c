"""From an app's declarations, the settings and the flags to a worker."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from uuid import uuid4

from seqctl.db.database import Database
from seqctl.declared import Consumer, Declared, Enqueue, Function, Schedule, make_schedule
from seqctl.errors import InvalidInputError, suggestion
from seqctl.fleet import schedules
from seqctl.fleet.registry import Registry
from seqctl.fleet.timing import Timing
from seqctl.jobs.job import Job
from seqctl.jobs.network import NetworkMonitor, Probe
from seqctl.jobs.producing import enqueueing
from seqctl.jobs.source import JobSource
from seqctl.jobs.store import JobStore
from seqctl.jobs.upkeep import Upkeep
from seqctl.messages.rows import RowCheck, RowLocks
from seqctl.messages.source import MessageSource
from seqctl.messages.sql_driver import SqlDriver
from seqctl.messages.sweeps import SEQUENCE_SWEEPS, Sweep, run_sweep
from seqctl.policy import options, payloads
from seqctl.policy.backoff import Backoff
from seqctl.policy.options import Options
from seqctl.policy.outcomes import describe
from seqctl.settings import Settings
from seqctl.stores import Stores
from seqctl.work import Handler
from seqctl.worker.log import Log
from seqctl.worker.worker import Worker

NO_HANDLER = """This worker has no handler. Give it one:
  in Python:      seqctl init --app tasks:app, then seqctl worker
  as a command:   seqctl worker -q QUEUE --exec './handle.sh'
  over HTTP:      seqctl worker --type TYPE --http http://localhost:8000/jobs"""


@dataclass(frozen=True)
class Choices:
    queues: Sequence[str] = ()  # only these
    drain: bool = False
    burst: bool = False
    lease_ms: float = 30_000
    grace_ms: float = 30_000
    exec: str | None = None  # this or `http` replaces every other handler
    http: str | None = None
    type: str | None = None
    schedule: str | None = None  # run only this schedule, at once
    log: Log = field(default_factory=Log.default)
    exec_stdout: int | None = None  # where commands write

    def __post_init__(self) -> None:
        for name in ("lease_ms", "grace_ms"):
            options.check(name, getattr(self, name))
        if isinstance(self.queues, str):
            raise InvalidInputError("queues takes a list of names.")
        if self.drain and self.burst:
            raise InvalidInputError("Choose --drain (wait for later work too) or --burst (only what is due).")
        if self.exec is not None and self.http is not None:
            raise InvalidInputError("Choose --exec or --http. To use both, set them in seqctl.toml.")
        if self.external and not (self.type or self.queues):
            raise InvalidInputError("Say what to handle: --type TYPE for jobs, or -q QUEUE for messages.")
        if self.type and len(self.queues) > 1:
            raise InvalidInputError("A job type has one queue, so --type takes one -q at most.")

    @property
    def external(self) -> Options:
        return options.check_all({"exec": self.exec, "http": self.http}, ("exec", "http"))


def assemble(
    declared: Declared, settings: Settings, stores: Stores, network: NetworkMonitor | None, choices: Choices
) -> Worker:
    return _Assembly(declared, settings, stores, choices).build(network)


class _Assembly:
    def __init__(self, declared: Declared, settings: Settings, stores: Stores, choices: Choices) -> None:
        self._declared = declared
        self._settings = settings
        self._stores = stores
        self._choices = choices
        # Leases and heartbeats get connections that handlers cannot keep busy.
        self._db = stores.db and stores.db.separate(2)
        until: Any = "drain" if choices.drain else "burst" if choices.burst else None
        registry = Registry(self._db) if self._db and not choices.schedule else None
        self._worker = Worker(
            uuid4().hex[:12], stores.events, registry, choices.log, until=until, grace_ms=choices.grace_ms
        )
        self._row_locks: RowLocks | None = None

    def build(self, network: NetworkMonitor | None) -> Worker:
        choices, worker = self._choices, self._worker
        jobs, consumers, planned = self._job_types(), self._consumers(), self._schedules()
        if choices.schedule:
            _require([choices.schedule], planned, "schedule")
            jobs, consumers, planned = [], [], {choices.schedule: planned[choices.schedule]}
        elif choices.type:
            _require([choices.type], (handler.name for handler in jobs), "handler for the job type")
            jobs, consumers = [handler for handler in jobs if handler.name == choices.type], []
        if not (jobs or consumers or planned):
            raise InvalidInputError(NO_HANDLER)
        if choices.queues:
            _require(
                choices.queues, (handler.queue for handler in (*jobs, *consumers)), "handler for the queue"
            )
            jobs, consumers = (
                [h for h in handlers if h.queue in choices.queues] for handlers in (jobs, consumers)
            )
        self._stores.prepare()
        if jobs:
            self._add_jobs(
                jobs, network or (Probe(**self._settings.network) if self._settings.network else None)
            )
        if consumers:
            self._add_consumers(consumers)
        owner = self._settings.app or ""
        if planned:
            handlers = [self._schedule_handler(name, schedule) for name, schedule in planned.items()]
            source = schedules.ScheduleSource(
                self._own_db("Schedules"), handlers, owner, run_now=bool(choices.schedule)
            )
            worker.add(source)
        if self._db:
            Registry(self._db).forget_lost()
            if not (choices.external or choices.schedule):
                schedules.forget_dropped(self._db, owner, list(planned))
            worker.cleanups.append(self._db.close)
        return worker

    def _own_db(self, purpose: str) -> Database:
        self._stores.database(purpose)
        assert self._db is not None
        return self._db

    def _external(self, given: Options, where: str) -> Function | None:
        """The handler that `exec` or `http` asks for."""
        if "exec" in given and "http" in given:
            raise InvalidInputError(f"{where} has both exec and http. Keep one.")
        if "exec" in given:
            from seqctl.worker.exec_handler import ExecHandler

            command = ExecHandler(given["exec"], self._choices.exec_stdout)
            self._worker.cleanups.append(command.close)
            return Function(command.handle, {})
        if "http" in given:
            from seqctl.worker.http_handler import HttpHandler

            poster = HttpHandler(given["http"], given.get("token_command"), given.get("idempotent", False))
            self._worker.async_cleanups.append(poster.close)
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

    def _job_types(self) -> list[Handler]:
        choices = self._choices
        functions = {} if choices.external else self._declared.jobs
        tables = self._tables(
            self._settings.types, [options.check("type", choices.type)] if choices.type else []
        )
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

    def _consumers(self) -> list[Handler]:
        choices = self._choices
        consumers = {} if choices.external else self._declared.consumers
        tables = self._tables(self._settings.queues, [] if choices.type else choices.queues)
        handlers = []
        for queue in dict.fromkeys([*consumers, *tables]):
            table = tables.get(options.check("queue", queue), {})
            external = self._external(table, f"[queues.{queue}]")
            if consumer := Consumer(external) if external else consumers.get(queue):
                own = consumer.function.options
                given = options.consumer_options(queue, own | table)
                given["concurrency"] = own.get("concurrency")  # the settings rank theirs against it
                handler = _handler("messages", queue, queue, consumer.function, given, given["visibility_ms"])
                handler.on_exhausted = consumer.on_exhausted.call if consumer.on_exhausted else None
                handlers.append(self._with_row_check(handler, consumer))
        return handlers

    def _with_row_check(self, handler: Handler, consumer: Consumer) -> Handler:
        if consumer.row is None:
            return handler
        if self._row_locks is None:
            self._row_locks = RowLocks(
                self._stores.db or self._stores.database("Row checks"), self._settings.db_pool
            )
            self._worker.cleanups.append(self._row_locks.close)
        check = RowCheck(consumer.row, self._row_locks)
        hook = handler.on_exhausted and check.guard_exhausted(handler.on_exhausted)
        return replace(handler, function=check.guard(handler.function), on_exhausted=hook)

    def _schedules(self) -> dict[str, Schedule]:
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

    def _schedule_handler(self, name: str, schedule: Schedule) -> Handler:
        action, stores = schedule.action, self._stores
        call: Callable[[schedules.Tick], Any]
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
            schedules.QUEUE,
            call,
            False,
            once,
            schedule.timeout_ms,
            self._choices.lease_ms,
            given,
        )

    def _add_jobs(self, handlers: Sequence[Handler], network: NetworkMonitor | None) -> None:
        worker, settings = self._worker, self._settings
        slots = {handler.queue: settings.concurrency_of(handler.queue, 3) for handler in handlers}
        if network:
            worker.is_online = partial(_is_online, network, worker.log)
            worker.on_start.append(lambda: network.subscribe(lambda *_: worker.wake_pumps()))

        def recovered(jobs: Sequence[Job]) -> None:
            failed = sum(job.outcome.kind == "failed" for job in jobs)
            verdict = f"; {failed:,} failed for having been lost too often" if failed else ""
            worker.log.note(
                "recovered", f"took back {len(jobs):,} of a lost worker's jobs{verdict}", level="warning"
            )

        def upkeep(store: JobStore) -> Upkeep:
            return Upkeep(
                store, {q: settings.queues.get(q, {}) for q in slots}, self._choices.lease_ms, recovered
            )

        shared = JobStore(self._own_db("Jobs"), self._stores.events)
        worker.add(JobSource(shared, handlers, slots, worker.id, worker.is_online, upkeep))

    def _add_consumers(self, handlers: Sequence[Handler]) -> None:
        stores = self._stores
        for risk, fix in stores.driver.warnings():
            self._worker.log.note("warning", f"{risk} Run: {fix}", level="warning")
        slots = {
            h.queue: self._settings.concurrency_of(h.queue, 8, h.options["concurrency"]) for h in handlers
        }
        shared = SqlDriver(self._db) if self._db and stores.messages_in_db else stores.driver
        self._worker.add(MessageSource(shared, handlers, slots))


def _handler(
    kind: Any, name: str, queue: str, function: Function, given: Options, lease_ms: float
) -> Handler:
    policy = options.backoff_of(given), given["timeout_ms"], lease_ms
    return Handler(kind, name, queue, function.call, function.is_async, *policy, given, function.decode)


def _require(names: Iterable[str], known: Iterable[str], what: str) -> None:
    available = sorted(set(known))
    for name in names:
        if name not in available:
            advice = suggestion(name, available) or f" There are: {', '.join(available) or 'none'}."
            raise InvalidInputError(f"There is no {what} {name!r}.{advice}")


def _is_online(network: NetworkMonitor, log: Log) -> bool:
    try:
        return bool(network.is_online())
    except Exception as error:  # a broken monitor must not stop all work
        log.note("warning", f"The network monitor raised {describe(error)}", level="warning")
        return True


def _enqueue(stores: Stores, action: Enqueue, tick: schedules.Tick) -> None:
    store = stores.job_store()
    given = {"queue": action.queue, "dedupe_key": f"{tick.id} {tick.due_at}"}  # a repeated tick adds nothing
    ((id, _),) = store.db.follow(
        enqueueing(store.queries, action.type, [payloads.encode(action.payload)], None, given)
    )
    tick.detail = f"enqueued job {id}"


def _sweep(stores: Stores, sweep: Sweep, tick: schedules.Tick) -> None:
    sent, skipped, tick.position = run_sweep(sweep, stores.database("Sweeps"), stores.driver, tick.position)
    tick.detail = f"sent {sent:,}, skipped {skipped:,} already queued or dead"
