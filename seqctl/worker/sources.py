"""Opening a source of work for each kind of handler that a worker has."""

from collections.abc import Sequence

from seqctl.client import Client
from seqctl.db.database import Database
from seqctl.jobs.deploys import WorkerTypes
from seqctl.jobs.maintenance import JobMaintenance
from seqctl.jobs.network import Network
from seqctl.jobs.source import JobSource
from seqctl.jobs.store import JobStore
from seqctl.messages.source import MessageSource
from seqctl.work.handler import Handler
from seqctl.work.source import MaintenanceTask, Source
from seqctl.worker.handlers import Selected
from seqctl.worker.options import WorkerOptions
from seqctl.worker.registry import WorkerRegistry
from seqctl.worker.resources import Resources
from seqctl.worker.scheduling import open_registrar, open_schedules

_JOBS_AT_ONCE = 3
_MESSAGES_AT_ONCE = 8


class Sources:
    def __init__(self, client: Client, options: WorkerOptions, resources: Resources) -> None:
        self._client = client
        self._stores = client.stores
        self._settings = client.settings
        self._options = options
        self._resources = resources
        # For leases, heartbeats and ticks: connections that handlers cannot keep busy.
        self.db = self._stores.db and self._stores.db.separate(2)

    def open(self, selected: Selected, worker_id: str, network: Network) -> list[Source]:
        self._stores.prepare(messages=bool(selected.consumers))
        if selected.consumers or any(handler.options["is_sweep"] for handler in selected.schedules):
            self._stores.need_open_sequence_tables()
        registrar = open_registrar(selected.schedules, self.db, worker_id, self._client, self._options)
        # A worker with no schedule must say so too. Its first source then runs that task.
        more_tasks = [registrar.task] if registrar and not selected.schedules else []
        sources: list[Source] = []
        if selected.jobs:
            sources.append(self._jobs(selected.jobs, worker_id, network, more_tasks))
        if selected.consumers:
            sources.append(self._messages(selected.consumers, [] if sources else more_tasks))
        if selected.schedules:
            db = self._database("Schedules")
            sources.append(open_schedules(selected.schedules, db, registrar, self._client, self._options))
        for source in sources:
            self._resources.add(source.close)
        if self.db:
            self._resources.add(self.db.close)
            self._update_registry(self.db, selected)
        if self._stores.db and self._stores.db.dialect == "postgres":
            self._stores.db.close()  # only the start needed it; a handler that enqueues opens it again
        return sources

    def _database(self, purpose: str) -> Database:
        self._stores.database(purpose)  # raises if there is none
        assert self.db is not None
        return self.db

    def _jobs(
        self,
        handlers: Sequence[Handler],
        worker_id: str,
        network: Network,
        more_tasks: Sequence[MaintenanceTask],
    ) -> Source:
        settings, shared = self._settings, JobStore(self._database("Jobs"), self._stores.events)
        own = JobStore(shared.db.separate(), shared.events)
        types = WorkerTypes(own, worker_id, settings.app_name, self._options.log.warn)
        slots = {h.queue: settings.concurrency_of(h.queue, _JOBS_AT_ONCE) for h in handlers}
        handlers = types.start(handlers)
        for handler in handlers:  # a type's former queue gets as many slots as its present one
            if handler.queue not in slots:
                slots[handler.queue] = settings.concurrency_of(handler.queue, slots[handler.options["queue"]])
        queue_settings = {queue: settings.queues.get(queue, {}) for queue in slots}
        maintenance = JobMaintenance(own, types, queue_settings, self._options.log.warn, more_tasks)
        return JobSource(shared, handlers, slots, maintenance, worker_id, network)

    def _messages(self, handlers: Sequence[Handler], more_tasks: Sequence[MaintenanceTask]) -> Source:
        driver = self._stores.driver
        for risk, fix, *_ in driver.warnings():
            self._options.log.warn("warning", f"{risk} Run: {fix}" if fix else risk)
        driver.note_row_failures({handler.queue: handler.options["fails_rows"] for handler in handlers})
        slots = {
            h.queue: self._settings.concurrency_of(h.queue, _MESSAGES_AT_ONCE, h.options["concurrency"])
            for h in handlers
        }
        return MessageSource(self._stores.driver_on(self.db), handlers, slots, more_tasks)

    def _update_registry(self, db: Database, selected: Selected) -> None:
        registry = WorkerRegistry(db)
        registry.forget_lost()
        registry.remember_queues({handler.queue for handler in (*selected.jobs, *selected.consumers)})
