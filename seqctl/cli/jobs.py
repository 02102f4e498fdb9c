"""seqctl jobs"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from seqctl.admin import changes
from seqctl.admin.edit import replace_payload
from seqctl.app import App
from seqctl.cli import changing, editing, flags, inputs, job_views, output, records, selecting, views
from seqctl.cli.job_selecting import KIND, open_jobs, select_flags, stored_or_finished
from seqctl.cli.output import WARN
from seqctl.cli.writes import Write, report, write_flags
from seqctl.db.file_loads import Batches, FileLoad
from seqctl.errors import InvalidInputError, SeqctlError
from seqctl.jobs.admin_store import JobAdminStore
from seqctl.jobs.enqueue import new_jobs
from seqctl.jobs.receipts import Receipt
from seqctl.jobs.record import JobRecord
from seqctl.jobs.row import ACTIVE
from seqctl.monitor import names
from seqctl.monitor.finding import Finding
from seqctl.monitor.why import reasons
from seqctl.policy import options
from seqctl.policy.causes import cause_of
from seqctl.records import Scope

commands = flags.new_app(no_args_is_help=True)
Id = Annotated[str, typer.Argument(metavar="ID")]
ExternalId = Annotated[
    str | None, typer.Option(metavar="X", help="Only if this is the attempt that detached with this id.")
]


@flags.callback(commands)
def jobs() -> None:
    """Add jobs, see why they wait or fail, and retry or remove them.

    Example:
      seqctl jobs causes
    """


@flags.command(commands)
def add(
    type: Annotated[str, typer.Argument(metavar="TYPE")],
    payload: inputs.Payload = None,
    file: inputs.File = None,
    queue: Annotated[
        str | None, typer.Option("--queue", "-q", metavar="Q", help="Default: the type's own.")
    ] = None,
    priority: Annotated[int, typer.Option(metavar="N", help="Higher runs first.")] = 0,
    delay: inputs.Delay = None,
    ttl: Annotated[
        str | None, typer.Option(metavar="D", help="Drop it if still pending after this long.")
    ] = None,
    order_key: Annotated[
        str | None, typer.Option(metavar="K", help="One at a time with this key, oldest first.")
    ] = None,
    dedupe_key: Annotated[
        str | None, typer.Option(metavar="K", help="Add nothing if a live job has this key.")
    ] = None,
) -> None:
    """Enqueue a job and print its id.

    If a --file is interrupted, run the same command again: it goes on from where it stopped.

    Example:
      seqctl jobs add invoice '{{"n": 7}}' --delay 5m
    """
    if file is not None and dedupe_key is not None:
        raise InvalidInputError("One --dedupe-key for a whole --file would keep only its first line.")
    times = {"delay_ms": inputs.duration(delay), "ttl_ms": inputs.duration(ttl)}
    keys = {"order_key": order_key, "dedupe_key": dedupe_key}
    given = options.check_all({"queue": queue, "priority": priority, **times, **keys}, options.ENQUEUE)
    new_jobs(type, None, [], [], given)  # so that a wrong option is reported before anything is opened
    app = flags.connect()
    app.stores.job_store()  # so that a missing store is reported before a file is read

    def enqueue(raw: bytes) -> str:
        enqueued = app.client.enqueue(app.client.new_encoded_jobs(type, [raw], given))
        if enqueued.queue is None:
            output.hint("A pending or active job has this dedupe key, so nothing was added. This is its id.")
        return enqueued.ids[0]

    def load(batches: Batches) -> FileLoad:
        return app.stores.jobs.add_file(
            batches,
            (type, given),
            lambda raws: app.client.plan(app.client.new_encoded_jobs(type, raws, given)),
        )

    inputs.store_payloads("job", payload, file, enqueue, load, allow_nul=True)
    if warning := names.unhandled(app.stores, type, queue):
        output.say((warning, WARN))


records.add_shared_commands(commands, KIND)


@flags.command(commands)
def show(id: Id) -> None:
    """Show one job in full: its payload and each failed attempt, or its receipt.

    Example:
      seqctl jobs show 42
    """
    app, store = open_jobs()
    job = stored_or_finished(store, id)
    if flags.given.json:
        output.show_json(job.as_json() | {"cause": job.error and cause_of(job.error).id})
    elif isinstance(job, Receipt):
        output.show(job_views.finished(job, store.now()))
    else:
        output.show(job_views.stored(job, app.stores.pauses()["jobs"].get(job.queue), store.now()))


@flags.command(commands)
def why(id: Id) -> None:
    """Say every reason that a job is not running, and what clears it.

    Example:
      seqctl jobs why 42
    """
    app, store = open_jobs()
    job = stored_or_finished(store, id)
    if isinstance(job, Receipt):
        text = f"It has finished: {job.state} at {views.moment(job.finished_at, store.now())}."
        found = [Finding(job.state, text, f"seqctl jobs show {job.id}")]
    else:
        found = reasons(app.stores, job)
    views.show_reasons(f"Job {job.id} ({job.type}, queue {job.queue})", job.id, job.state, found)


@flags.command(commands)
@flags.sharing(chosen=select_flags, write=write_flags)
def retry(chosen: selecting.Chosen, write: Write, rate: changing.Rate = None) -> None:
    """Make failed jobs pending again, with all their attempts.

    Each keeps its id, and its place among the jobs of its order key. A job stays failed if another has its dedupe
    key, unless it is the only id given.

    Example:
      seqctl jobs retry --error 'HTTP 503' --rate 20/s
    """
    if chosen.selection.state not in (None, "failed"):
        raise InvalidInputError(
            "Only failed jobs can be retried. For a job that waits, see: seqctl jobs why ID"
        )
    step_ms, named = changing.step_ms(rate), len(set(chosen.selection.ids or ())) == 1
    act = partial(changes.retry, step_ms=step_ms, named=named)
    left = ("key_taken", "finished_late")
    change = changing.Change("retry", act, only_state="failed", step_ms=step_ms, reasons_left=left)
    changing.apply(KIND, change, chosen, write)


@flags.command(commands)
@flags.sharing(chosen=select_flags, write=write_flags)
def move(
    chosen: selecting.Chosen,
    write: Write,
    to_queue: Annotated[str, typer.Option(metavar="Q", help="The queue to move them to.")],
) -> None:
    """Move pending jobs to another queue.

    For failed ones, give their ids or --state failed. The jobs of an order key move together or not at all.

    Example:
      seqctl jobs move -q default --type invoice --to-queue billing
    """
    if chosen.selection.state in ACTIVE:
        raise InvalidInputError("An active job cannot be moved. Move it once it is pending or failed.")
    queue = options.check("queue", to_queue, " (--to-queue)")
    change = changing.Change[JobAdminStore](
        "move",
        lambda jobs, scope: changes.move(jobs.store, scope, queue),
        to=queue,
        takes=lambda job: job.state != "active",
        others="were active",
        reasons_left=("left_with_key",),
    )
    changing.apply(replace(KIND, default_state="pending"), change, chosen, write)


@flags.command(commands)
def edit(
    id: Id,
    payload: editing.NewPayload = None,
    retry: Annotated[bool, typer.Option("--retry", help="Then retry it. It must have failed.")] = False,
) -> None:
    """Replace the payload of a pending or failed job.

    It refuses if the job was started or changed meanwhile, and then keeps your edit in a file.

    Example:
      seqctl jobs edit 42 '{{"to": "ada@example.com"}}' --retry
    """
    _, store = open_jobs()
    job: JobRecord = KIND.one(store, id)
    if job.state == "active":
        raise SeqctlError(
            f"Job {job.id} is active, so nothing changed. Edit it once it is pending or failed."
        )
    if retry and job.state != "failed":
        raise SeqctlError(f"Job {job.id} is {job.state}, not failed, so nothing changed. Leave out --retry.")
    with editing.new_payload(job, payload, KIND.command, ["--retry"] * retry, allow_nul=True) as raw:
        replace_payload(store, job, raw)
    with editing.after_edit(f"job {job.id}"):
        retried = retry and bool(sum(store.retry(Scope([job.number]))))
    report(f"Edited {'and retried ' * retried}job {job.id}.", id=job.id, edited=True, retried=retried)


@flags.command(commands)
def promote(
    id: Id,
    priority: Annotated[int | None, typer.Option(metavar="N", help="Also give it this priority.")] = None,
) -> None:
    """Make a pending job due now.

    Example:
      seqctl jobs promote 42 --priority 10
    """
    options.check_all({"priority": priority}, options.ENQUEUE)
    app, store = open_jobs()
    if not app.stores.jobs.promote(id, priority):
        job: JobRecord = KIND.one(store, id)
        raise SeqctlError(f"Job {job.id} is {job.state}, not pending, so nothing changed.")
    report(f"Job {id} is due now.", id=id, promoted=True)


def _finish_detached(id: str, external_id: str | None, finish: Callable[[App], bool]) -> JobRecord | None:
    """Returns the job as it is afterwards."""
    app, store = open_jobs()
    if not finish(app):
        job: JobRecord = KIND.one(store, id)
        if job.external_id is not None and external_id not in (None, job.external_id):
            raise SeqctlError(f"Job {job.id} now waits for another external id, so nothing changed.")
        raise SeqctlError(f"Job {job.id} is {job.state}, not detached, so nothing changed.")
    return app.stores.jobs.get(id)


@flags.command(commands)
def complete(id: Id, external_id: ExternalId = None) -> None:
    """Finish a detached job.

    Example:
      seqctl jobs complete 42
    """
    _finish_detached(id, external_id, lambda app: app.complete(id, external_id=external_id))
    report(f"Completed job {id}.", id=id, completed=True)


@flags.command(commands)
def fail(
    id: Id,
    error: Annotated[str | None, typer.Option(metavar="TEXT", help="What went wrong.")] = None,
    external_id: ExternalId = None,
) -> None:
    """Fail the attempt of a detached job.

    It is retried if it has attempts left.

    Example:
      seqctl jobs fail 42 --error 'upload was rejected'
    """
    job = _finish_detached(id, external_id, lambda app: app.fail(id, error, external_id=external_id))
    state = job.state if job else "finished"
    report(f"Failed the attempt. Job {id} is now {state}.", id=id, state=state)
