"""Putting a worker together: the handlers that were asked for, and a source of work for each kind."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from seqctl.db.database import Database
from seqctl.errors import InvalidInputError, suggestion
from seqctl.handlers.registry import HandlerRegistry, Schedule
from seqctl.jobs.maintenance import Maintenance
from seqctl.jobs.network import NetworkMonitor, Probe
from seqctl.jobs.source import JobSource
from seqctl.jobs.store import JobStore
from seqctl.messages.source import MessageSource
from seqctl.messages.sql.driver import SqlDriver
from seqctl.messages.sweeps import Sweep
from seqctl.policy.outcomes import describe
from seqctl.schedules import source as schedules
from seqctl.settings import Settings
from seqctl.stores import Stores
from seqctl.work import Handler
from seqctl.worker.handlers import Handlers
from seqctl.worker.log import Log
from seqctl.worker.options import WorkerOptions as WorkerOptions
from seqctl.worker.process import allow_open_files
from seqctl.worker.registry import WorkerRegistry
from seqctl.worker.worker import Worker

NO_HANDLER = """This worker has no handler. Give it one:
  in Python:      seqctl init --app tasks:app, then seqctl worker
  as a command:   seqctl worker -q QUEUE --exec './handle.sh'
  over HTTP:      seqctl worker --type TYPE --http http://localhost:8000/jobs"""


def assemble(
    declared: HandlerRegistry,
    settings: Settings,
    stores: Stores,
    network: NetworkMonitor | None,
    choices: WorkerOptions,
) -> Worker:
    return _Assembly(declared, settings, stores, choices).build(network)


class _Assembly:
    def __init__(
        self, declared: HandlerRegistry, settings: Settings, stores: Stores, choices: WorkerOptions
    ) -> None:
        self._handlers = Handlers(declared, settings, stores, choices)
        self._settings = settings
        self._stores = stores
        self._choices = choices
        # Leases and heartbeats get connections that handlers cannot keep busy.
        self._db = stores.db and stores.db.separate(2)
        until: Any = "drain" if choices.drain else "burst" if choices.burst else None
        registry = WorkerRegistry(self._db) if self._db and not choices.schedule else None
        self._worker = Worker(
            uuid4().hex[:12], stores.events, registry, choices.log, until=until, grace_ms=choices.grace_ms
        )

    def build(self, network: NetworkMonitor | None) -> Worker:
        choices, worker, made = self._choices, self._worker, self._handlers
        jobs, consumers, planned = made.job_types(), made.consumers(), made.schedules()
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
        owner = (
            self._settings.app or f"{Path.cwd()} {sys.argv[0]}"
        )  # so that no app forgets another's schedules
        if planned:
            handlers = [made.of_schedule(name, schedule) for name, schedule in planned.items()]
            run_now = self._due_at_start(planned)
            worker.add(schedules.ScheduleSource(self._own_db("Schedules"), handlers, owner, run_now=run_now))
        worker.cleanups += made.cleanups
        worker.async_cleanups += made.async_cleanups
        allow_open_files(
            256 + 4 * sum(size for poller in worker.pollers for size in poller.source.slots.values())
        )
        if self._db:
            WorkerRegistry(self._db).forget_lost()
            if consumers:
                WorkerRegistry(self._db).remember_queues(handler.queue for handler in consumers)
            if not (choices.external or choices.schedule):
                live = [w for w in WorkerRegistry(self._db).all() if not w.lost]
                keep = [*planned, *(t.name for w in live for t in w.report.tallies if t.kind == "schedules")]
                schedules.forget_dropped(self._db, owner, keep)
            worker.cleanups.append(self._db.close)
        return worker

    def _due_at_start(self, planned: Mapping[str, Schedule]) -> list[str]:
        """The schedule that was asked for, or the sweeps that refill memory, which has just started empty."""
        in_memory = self._stores.backend == "memory"
        refills = [
            name for name, schedule in planned.items() if in_memory and isinstance(schedule.action, Sweep)
        ]
        if refills and self._choices.schedule:
            raise InvalidInputError(
                "With SEQ_QUEUE=memory, a sweep's messages would end with this command. "
                "A worker runs its sweeps when it starts."
            )
        unswept, self._stores.unswept = self._stores.unswept, False
        return list(planned) if self._choices.schedule else refills if unswept else []

    def _own_db(self, purpose: str) -> Database:
        self._stores.database(purpose)
        assert self._db is not None
        return self._db

    def _add_jobs(self, handlers: Sequence[Handler], network: NetworkMonitor | None) -> None:
        worker, settings = self._worker, self._settings
        slots = {handler.queue: settings.concurrency_of(handler.queue, 3) for handler in handlers}
        if network:
            worker.is_online = _guarded(network, worker.log)
            worker.on_start.append(lambda: network.subscribe(lambda *_: worker.wake_pollers()))

        def upkeep(store: JobStore) -> Maintenance:
            queues, warn = (
                {q: settings.queues.get(q, {}) for q in slots},
                partial(worker.log.note, level="warning"),
            )
            return Maintenance(store, queues, self._choices.lease_ms, warn)

        shared = JobStore(self._own_db("Jobs"), self._stores.events)
        recheck = network.look_again if isinstance(network, Probe) else None
        worker.add(JobSource(shared, handlers, slots, worker.id, worker.is_online, upkeep, recheck=recheck))

    def _add_consumers(self, handlers: Sequence[Handler]) -> None:
        stores = self._stores
        for risk, fix in stores.driver.warnings():
            self._worker.log.note("warning", f"{risk} Run: {fix}", level="warning")
        for handler in handlers:
            stores.driver.note_rows(handler.queue, fails_rows=handler.queue in self._handlers.failing_rows)
        slots = {
            h.queue: self._settings.concurrency_of(h.queue, 8, h.options["concurrency"]) for h in handlers
        }
        shared = SqlDriver(self._db) if self._db and stores.messages_in_db else stores.driver
        self._worker.add(MessageSource(shared, handlers, slots))


def _require(names: Iterable[str], known: Iterable[str], what: str) -> None:
    available = sorted(set(known))
    for name in names:
        if name not in available:
            advice = suggestion(name, available) or f" There are: {', '.join(available) or 'none'}."
            raise InvalidInputError(f"There is no {what} {name!r}.{advice}")


def _guarded(network: NetworkMonitor, log: Log) -> Callable[[], bool]:
    """A broken monitor must neither stop all work nor flood the log."""
    warned = False

    def is_online() -> bool:
        nonlocal warned
        try:
            online, warned = bool(network.is_online()), False
        except Exception as error:
            if not warned:
                log.note("warning", f"The network monitor raised {describe(error)}", level="warning")
            online = warned = True
        return online

    return is_online
