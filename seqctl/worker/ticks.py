"""What a schedule's tick does: call a function, enqueue a job, or run a sweep."""

from collections.abc import Callable
from functools import partial
from hashlib import blake2s
from typing import Any, NamedTuple

import msgspec

from seqctl.client import Client
from seqctl.handlers.function import Function
from seqctl.handlers.registry import Enqueue, Schedule
from seqctl.messages.sweeps import BadRowsError, Sweep, run_sweep
from seqctl.schedules.source import Tick
from seqctl.schedules.store import ScheduleStore
from seqctl.stores import Stores


class TickAction(NamedTuple):
    run: Callable[[Tick], Any]
    description: str  # for `schedules list`
    details: object  # what else makes this the same schedule in two workers
    is_sweep: bool = False


def tick_action(schedule: Schedule, client: Client) -> TickAction:
    match schedule.action:
        case Function() as function:
            name = getattr(function.call, "__name__", "a function")
            return TickAction(lambda tick: function.call(), f"call {name}", None)
        case Enqueue() as job:
            # This refuses a payload that every tick would fail on.
            (raw,) = client.new_job(job.type, job.payload, {}).raws
            details = [job.queue, msgspec.json.decode(raw)]
            return TickAction(partial(_enqueue, client, job), f"enqueue {job.type}", details)
        case Sweep() as sweep:
            return TickAction(
                partial(_sweep, client.stores, sweep), f"sweep {sweep.queue or ''}".strip(), sweep, True
            )


def tick_options(schedule: Schedule, action: TickAction) -> dict[str, Any]:
    """The options of a schedule's handler, which its source reads."""
    details = msgspec.json.encode([schedule.timing, action.details], order="sorted")
    return {
        "timing": schedule.timing,
        "action": action.description,
        "digest": blake2s(details, digest_size=6).hexdigest(),
        "is_sweep": action.is_sweep,
    }


def _enqueue(client: Client, job: Enqueue, tick: Tick) -> None:
    last_id = tick.position
    store = ScheduleStore(client.stores.database("Schedules"))
    if last_id and not tick.row.early and store.job_is_waiting(last_id, job.queue):
        tick.skipped, tick.detail = True, f"job {last_id} has not started"
        return
    # The dedupe key makes a repeated tick add nothing.
    options = {"queue": job.queue, "dedupe_key": f"schedule {tick.row.schedule_id} {tick.row.due_at}"}
    (id,) = client.enqueue(client.new_job(job.type, job.payload, options)).ids
    tick.position, tick.detail = id, f"enqueued job {id}"


def _sweep(stores: Stores, sweep: Sweep, tick: Tick) -> None:
    try:
        sent, skipped, tick.position = run_sweep(
            sweep, stores.database("Sweeps"), stores.driver, tick.position
        )
    except BadRowsError as error:
        tick.position = error.position
        raise
    tick.detail = f"sent {sent:,}, skipped {skipped:,} already queued or dead"
