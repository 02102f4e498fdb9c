"""seqctl queues"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from shlex import quote
from typing import Annotated, Any

import typer

from seqctl.admin.move import WAIT_MS
from seqctl.admin.purge import Purge
from seqctl.admin.reading import read_in_batches
from seqctl.cli import flags, inputs, moving, output, views
from seqctl.cli.progress import run_batches
from seqctl.cli.watch import Watch, watch
from seqctl.cli.writes import Write, report, write_flags
from seqctl.db.parameters import to_json
from seqctl.errors import InvalidInputError, NotFoundError
from seqctl.messages.driver import Driver, Stored
from seqctl.monitor import names
from seqctl.monitor.overview import Overview, read_overview
from seqctl.monitor.trends import Trends
from seqctl.policy import consumers, options, payloads
from seqctl.policy.text import plural, storable
from seqctl.policy.units import format_age, format_duration
from seqctl.worker.registry import WorkerRegistry

commands = flags.new_app(no_args_is_help=True)
Queue = Annotated[str, typer.Argument(metavar="Q", callback=lambda name: options.check("queue", name))]
Queues = Annotated[list[str] | None, typer.Argument(metavar="Q", help="Default: every queue.")]
Id = Annotated[str, typer.Argument(metavar="ID")]


@flags.callback(commands)
def queues() -> None:
    """Watch and pause queues, and work with messages by hand.

    Example:
      seqctl queues stats
    """


@flags.command(commands)
def stats(queues: Queues = None, live: Watch = False) -> None:
    """Show the depth and the oldest item of each queue.

    Depth counts what is ready, delayed or active. Oldest is how long the first ready item has been ready.

    Example:
      seqctl queues stats seq_email --watch
    """
    app = flags.connect()
    for why in app.stores.unseen():
        output.hint(why)
    for batch in app.driver.moves.outbox():
        output.hint(
            f"Not shown: {batch.size:,} that a move took for {batch.target.label}. If it has stopped, run it again."
        )
    for queue in queues or ():
        names.require(app.stores, app.settings, queue=queue)

    def as_json(overview: Overview, trends: Trends | None) -> list[dict[str, Any]]:
        return [row.as_json() | (trends[row.key].as_json() if trends else {}) for row in overview.queues]

    def as_lines(overview: Overview, trends: Trends | None) -> Iterator[output.Line]:
        return chain(views.queues(overview.queues, trends), views.pauses(overview.queues, overview.now))

    if live:
        watch(lambda: read_overview(app.stores, queues), as_lines, as_json, app.stores.label)
    elif flags.given.json:
        output.show_json_array(as_json(read_overview(app.stores, queues), None))
    else:
        output.show(as_lines(read_overview(app.stores, queues), None))


@flags.command(commands)
def workers() -> None:
    """Show the workers, and what each is running.

    One that has been silent for 5 seconds shows as lost, for an hour.

    Example:
      seqctl queues workers
    """
    records = WorkerRegistry(flags.connect().stores.database("Workers' records")).all()
    if flags.given.json:
        output.show_json_array(worker.as_json() for worker in records)
    elif records:
        output.show(views.workers(records))
    else:
        output.say("No worker is running. Start one with: seqctl worker")


@flags.command(commands)
def pause(
    queue: Queue,
    length: Annotated[str | None, typer.Option("--for", metavar="D", help="Resume after this long.")] = None,
    reason: Annotated[str | None, typer.Option(metavar="R", help="Shown wherever the queue is.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Pause it even if nothing has used it yet.")] = False,
) -> None:
    """Stop all seqctl workers claiming from a queue.

    What is running finishes, and producers carry on.

    Example:
      seqctl queues pause seq_webhooks --for 30m --reason 'receiver is down'
    """
    for_ms = inputs.duration(length)
    app = flags.connect()
    if not force:
        names.require(
            app.stores, app.settings, queue=queue, advice=" To pause it ahead of its first use, add --force."
        )
    only_jobs = app.stores.messages_are_private
    of_messages = queue in consumers.BUILT_IN_QUEUES or queue in app.settings.queues or not force
    if only_jobs and of_messages and not names.has_jobs(app.stores, queue):
        raise InvalidInputError(
            f"{queue} has no jobs, and with SEQ_QUEUE=memory no command can pause messages."
        )
    app.stores.pause(queue, for_ms, reason and storable(reason, 200))
    until = f"for {format_duration(for_ms)}" if for_ms is not None else f"until: seqctl queues resume {queue}"
    what = f"the jobs of {queue}, and none of its messages," if only_jobs else queue
    report(
        f"Paused {what} {until}", queue=queue, paused=True, for_ms=for_ms, reason=reason, only_jobs=only_jobs
    )


@flags.command(commands)
def resume(queue: Queue) -> None:
    """Let workers claim from a paused queue again.

    Example:
      seqctl queues resume seq_webhooks
    """
    app = flags.connect()
    if not (resumed := app.stores.resume(queue)):
        names.require(app.stores, app.settings, queue=queue)
    report(f"Resumed {queue}." if resumed else f"{queue} was not paused.", queue=queue, resumed=resumed)


@flags.command(commands)
def send(
    queue: Queue, payload: inputs.Payload = None, file: inputs.File = None, delay: inputs.Delay = None
) -> None:
    """Send a message and print its id.

    If a --file is interrupted, run the same command again: it goes on from where it stopped.

    Example:
      seqctl queues send seq_email '{{"v": 1, "run_id": "r1"}}'
    """
    delay_us = int(inputs.duration(delay) or 0) * 1000
    app = flags.connect(messages=True)
    warning = names.misspelt_queue(app.stores, app.settings, queue)
    inputs.store_payloads(
        "message",
        payload,
        file,
        lambda raw: app.driver.insert(queue, [raw], delay_us)[0],
        lambda batches: app.driver.send_file(queue, batches, delay_us),
        allow_nul=False,
    )
    if warning:
        output.say((warning, output.WARN))


def _as_json(message: Stored) -> dict[str, Any]:
    payload = payloads.readable(message.raw)
    return {"id": message.id, "queue": message.queue, "payload": payload, "read_count": message.read_count}


def _table(messages: Iterable[Stored]) -> Iterator[output.Line]:
    def visible(message: Stored) -> str:
        age = format_age(abs(message.due_in_us) / 1000)
        return f"in {age}" if message.due_in_us > 0 else f"{age} ago"

    rows = ([m.id, str(m.read_count), visible(m), views.payload(m.raw)] for m in messages)
    return output.table(["ID", "READS", "VISIBLE", "PAYLOAD"], rows, right=["READS"], cut=["PAYLOAD"])


@flags.command(commands)
def peek(
    queue: Queue,
    limit: Annotated[
        int, typer.Option("--limit", "--count", min=1, max=10_000, metavar="N", help="How many.")
    ] = 10,
) -> None:
    """Look at the next messages, without counting a read.

    Example:
      seqctl queues peek seq_email
    """
    app = flags.connect(messages=True)
    found = chain.from_iterable(app.driver.peek_pages(queue, limit + 1))
    if not (first := list(islice(found, 1))):
        names.require(app.stores, app.settings, queue=queue)
        output.say(f"{queue} has no messages.")
    shown = islice(chain(first, found), limit)
    if flags.given.json:
        output.show_json_array(_as_json(m) | {"visible_in_ms": max(0, m.due_in_us // 1000)} for m in shown)
    elif first:
        output.show(_table(shown))
    if next(found, None):
        output.hint(f"Only the first {limit:,} are shown. Add --limit N for more.")


@flags.command(commands)
def read(
    queue: Queue,
    count: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="How many.")] = 1,
    visibility: Annotated[
        str | None, typer.Option(metavar="D", help="How long. Default: the queue's own.")
    ] = None,
) -> None:
    """Read messages as a consumer would, hiding them for a while.

    Example:
      seqctl queues read seq_email --count 5 --visibility 2m
    """
    hide_ms = inputs.duration(visibility)
    app = flags.connect(messages=True)
    if hide_ms is None:
        hide_ms = consumers.consumer_options(queue, app.settings.queues.get(queue, {}))["visibility_ms"]
    reading = read_in_batches(app.driver, queue, hide_ms, count)
    if not (first := list(islice(reading, 1))):
        names.require(app.stores, app.settings, queue=queue)
        output.say(f"No message of {queue} is visible.")
    messages = chain(first, reading)
    if flags.given.json:
        output.show_json_array(
            {"id": m.id, "queue": m.queue, "payload": m.payload, "read_count": m.read_count} for m in messages
        )
    elif first:
        rows = ([m.id, str(m.read_count), views.payload(to_json(m.payload))] for m in messages)
        output.show(output.table(["ID", "READS", "PAYLOAD"], rows, right=["READS"]))


def _change(id: str, done: str, change: Callable[[Driver], bool]) -> None:
    """Shows the message, because jobs and messages both count from 1 and the id may have been a job's."""
    driver = flags.driver()
    found = list(driver.find([id.strip()]))
    if not change(driver):
        advice = driver.dead.id_advice(id.strip())
        raise NotFoundError(f"No message {id[:40]}: deleted, dead or never existed.{advice}")
    if not found:  # its body was missing
        report(f"{done.capitalize()} message {id}.", id=id, **{done: True})
        return
    report(f"{done.capitalize()} message {id} of {found[0].queue}.", **_as_json(found[0]), **{done: True})
    if not flags.given.json:
        output.show([views.payload(found[0].raw)])


@flags.command(commands)
def release(id: Id, delay: inputs.Delay = None) -> None:
    """Make a message visible again.

    Example:
      seqctl queues release 42 --delay 30s
    """
    delay_ms = inputs.duration(delay) or 0
    _change(id, "released", lambda driver: driver.release(id, delay_ms))


@flags.command(commands)
def delete(id: Id) -> None:
    """Delete a message, and print it.

    Example:
      seqctl queues delete 42
    """
    _change(id, "deleted", lambda driver: driver.delete(id))


@flags.command(commands)
def archive(id: Id, reason: Annotated[str, typer.Option(metavar="R", help="Why it gave up.")]) -> None:
    """Make a message a dead letter.

    Example:
      seqctl queues archive 42 --reason 'customer is gone'
    """
    _change(id, "archived", lambda driver: driver.archive(id, reason))


@flags.command(commands)
@flags.sharing(write=write_flags)
def purge(queue: Queue, write: Write) -> None:
    """Delete every message of a queue. Its dead letters stay.

    Example:
      seqctl queues purge seq_signals --dry-run
    """
    app = flags.connect(messages=True)
    chosen = Purge(app.driver, queue)
    if not chosen.count:
        names.require(app.stores, app.settings, queue=queue)
    what, purged = f"{plural(chosen.count, 'message')} of {queue}", 0
    if chosen.count and write.confirm(f"delete {what}", [f"{what}:", *_table(chosen.sample)]):
        purged = run_batches("Purge", chosen.count, chosen.run())
    text = (
        f"Would delete {what}. Nothing changed." if write.dry_run else f"Deleted {plural(purged, 'message')}."
    )
    skipped = 0 if write.dry_run else chosen.count - purged
    text += f" Skipped {skipped:,}: finished meanwhile." * bool(skipped)
    if not chosen.count and app.stores.layout().version and names.has_jobs(app.stores, queue):
        output.hint(
            f"{queue} is a queue of jobs. To delete those: seqctl jobs remove -q {quote(queue)} --state pending"
        )
    report(text, matched=chosen.count, changed=purged, purged=purged, skipped=skipped, dry_run=write.dry_run)


@flags.command(commands)
@flags.sharing(write=write_flags)
def move(
    write: Write,
    to: Annotated[str, typer.Option(metavar="DSN", help="A Postgres, Redis or SQLite DSN.")],
    queues: Queues = None,
    wait: Annotated[
        str | None, typer.Option(metavar="D", help="How long to wait for what is in flight. Default: 10s.")
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Also take what is in flight, or bound for another store. It may run twice."
        ),
    ] = False,
) -> None:
    """Move messages and dead letters to another backend.

    They keep their delays and read counts, and take new ids. Each arrives once. What a worker is running stays
    with it, and if any is left, the exit code is 1. If a move is killed, run it again.

    Example:
      seqctl queues move --to redis://localhost:6379 --dry-run
    """
    wait_ms = inputs.duration(wait)
    moving.move(queues or (), to, write, wait_ms=WAIT_MS if wait_ms is None else wait_ms, force=force)
