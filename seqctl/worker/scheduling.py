"""Giving a worker its part in its app's schedules."""

from collections.abc import Sequence

from seqctl.client import Client
from seqctl.db.database import Database
from seqctl.errors import InvalidInputError
from seqctl.schedules.registrar import Registrar
from seqctl.schedules.source import ScheduleSource
from seqctl.schedules.store import ScheduleStore
from seqctl.work.handler import Handler
from seqctl.worker.options import WorkerOptions


def open_registrar(
    handlers: Sequence[Handler], db: Database | None, worker_id: str, client: Client, options: WorkerOptions
) -> Registrar | None:
    """None for a run by hand, or with a handler given by flags, since those say nothing about the app."""
    if db is None or options.schedule or options.external:
        return None
    by_name = {handler.name: handler for handler in handlers}
    return Registrar(ScheduleStore(db), worker_id, client.settings.app_name, by_name, options.log.warn)


def open_schedules(
    handlers: Sequence[Handler],
    db: Database,
    registrar: Registrar | None,
    client: Client,
    options: WorkerOptions,
) -> ScheduleSource:
    stores, app = client.stores, client.settings.app_name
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
    return ScheduleSource(ScheduleStore(db), handlers, app, registrar, options.log.warn, run_now=run_now)
