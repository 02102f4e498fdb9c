"""What a schedule's tick does: call a function, enqueue a job, or run a sweep."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from seqctl.client import Client
from seqctl.handlers.function import Function
from seqctl.handlers.registry import Enqueue, Schedule
from seqctl.messages.sweeps import BadRowsError, Sweep, run_sweep
from seqctl.schedules.source import Tick
from seqctl.stores import Stores


class TickAction(NamedTuple):
    run: Callable[[Tick], Any]
    description: str  # for `schedules list`
    is_sweep: bool = False


def tick_action(schedule: Schedule, client: Client) -> TickAction:
    match schedule.action:
        case Function() as function:
            name = getattr(function.call, "__name__", "a function")
            return TickAction(lambda tick: function.call(), f"call {name}")
        case Enqueue() as job:
            client.new_job(job.type, job.payload, {})  # refuses a payload that every tick would fail on
            return TickAction(partial(_enqueue, client, job), f"enqueue {job.type}")
        case Sweep() as sweep:
            return TickAction(
                partial(_sweep, client.stores, sweep), f"sweep {sweep.queue or ''}".strip(), True
            )


def _enqueue(client: Client, job: Enqueue, tick: Tick) -> None:
    # The dedupe key makes a repeated tick add nothing.
    options = {"queue": job.queue, "dedupe_key": f"{tick.row.id} {tick.row.due_at}"}
    (id,) = client.enqueue(client.new_job(job.type, job.payload, options)).ids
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
