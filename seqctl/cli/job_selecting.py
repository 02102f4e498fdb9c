"""Choosing jobs on the command line."""

from dataclasses import replace
from typing import Annotated

import typer

from seqctl.app import App
from seqctl.cli import flags, job_views, selecting
from seqctl.errors import InvalidInputError, suggestion
from seqctl.jobs.admin_store import JobAdminStore
from seqctl.jobs.record import SELECTABLE, JobRecord

_STATES = f"{', '.join(SELECTABLE[:-1])} or {SELECTABLE[-1]}"


@flags.sharing(chosen=selecting.select_flags)
def select_flags(
    chosen: selecting.Chosen,
    types: Annotated[selecting.Once, typer.Option("--type", metavar="T", help="Only this type.")] = None,
    states: Annotated[selecting.Once, typer.Option("--state", metavar="S", help=f"{_STATES}.")] = None,
) -> selecting.Chosen:
    type, state = selecting.once(type=types, state=states).values()
    if state is not None and state.lower() not in SELECTABLE:
        advice = (
            " Lost jobs are among the active." if state.lower() == "lost" else suggestion(state, SELECTABLE)
        )
        raise InvalidInputError(f"--state is one of {_STATES}.{advice}")
    return chosen._replace(selection=replace(chosen.selection, type=type, state=state and state.lower()))


def open_jobs() -> tuple[App, JobAdminStore]:
    app = flags.connect()
    return app, app.stores.jobs


KIND = selecting.Kind(
    "jobs",
    "job",
    "finished, expired or never existed",
    select_flags,
    open_jobs,
    job_views.table,
    "failed",
    "by id, and newest first if --state includes finished ones",
)


def stored_or_finished(store: JobAdminStore, id: str) -> JobRecord:
    job: JobRecord = store.get(id, finished=True) or KIND.one(store, id)
    return job
