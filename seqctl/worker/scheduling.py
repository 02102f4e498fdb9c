"""Giving a worker its part in its app's schedules."""

from collections.abc import Sequence

from seqctl.client import Client
from seqctl.db.database import Database
from seqctl.errors import InvalidInputError
from seqctl.schedules.registrar import Registrar
from seqctl.schedules.source import ScheduleSource
from seqctl.schedules.store import ScheduleStore
from seqctl.work.handler import Handler
from seqctl.work.source import Source
from seqctl.worker.options import WorkerOptions


def with_schedules(
    sources: Sequence[Source],
    handlers: Sequence[Handler],
    db: Database | None,
    worker_id: str,
    client: Client,
    options: WorkerOptions,
) -> list[Source]:
    """These sources, and one for the schedules if there are any."""
    stores, app = client.stores, client.settings.app_name
    if handlers:
        stores.database("Schedules")  # raises if there is none
    if db is None or options.external:  # a handler given by flags says nothing about the app
        return list(sources)
    store = ScheduleStore(db)
    registrar = None if options.schedule else Registrar(store, worker_id, app, {h.name: h for h in handlers})
    if registrar and not handlers:
        sources[0].maintenance = [*sources[0].maintenance, registrar.task]
        return list(sources)
    sweeps = [handler.name for handler in handlers if handler.options["is_sweep"]]
    if not options.schedule:
        run_now = sweeps if stores.claim_refill() else []
    elif sweeps and stores.messages_are_private:
        raise InvalidInputError(
            "With SEQ_QUEUE=memory, a sweep's messages would end with this command. "
            "A worker runs its sweeps when it starts."
        )
    else:
        run_now = [options.schedule]
    return [*sources, ScheduleSource(store, handlers, app, registrar, options.log.warn, run_now=run_now)]
