"""seqctl queues"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from shlex import quote
from typing import Annotated, Any

import typer

from seqctl.admin import move as bulk
from seqctl.cli import flags, inputs, output, views
from seqctl.cli.progress import run_batches
from seqctl.cli.watch import Watch, watch
from seqctl.cli.writes import Write, report, write_flags
from seqctl.db import dsn
from seqctl.db.parameters import to_json
from seqctl.errors import InvalidInputError, NotFoundError
from seqctl.messages.driver import Driver, Stored
from seqctl.monitor import names
from seqctl.monitor.overview import Overview, look
from seqctl.monitor.trends import Trends
from seqctl.policy import options, payloads
from seqctl.policy.text import plural, storable
from seqctl.policy.units import format_age, format_duration
from seqctl.stores import Stores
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
    for queue in queues or ():
        names.require(app.stores, app.settings, queue=queue)

    def as_json(overview: Overview, trends: Trends | None) -> list[dict[str, Any]]:
        return [row.as_json() | (trends[row.key].as_json() if trends else {}) for row in overview.queues]

    def as_lines(overview: Overview, trends: Trends | None) -> Iterator[output.Line]:
        return chain(views.queues(overview.queues, trends), views.pauses(overview.queues, overview.now))

    if live:
        watch(lambda: look(app.stores, queues), as_lines, as_json, app.stores.label)
    elif flags.given.json:
        output.show_json_array(as_json(look(app.stores, queues), None))
    else:
        output.show(as_lines(look(app.stores, queues), None))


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
    if app.stores.backend == "memory" and not force and not names.has_jobs(app.stores, queue):
        raise InvalidInputError(
            f"{queue} has no jobs, and with SEQ_QUEUE=memory no command can pause messages."
        )
    app.stores.pause(queue, for_ms, reason and storable(reason, 200))
    until = f"for {format_duration(for_ms)}" if for_ms is not None else f"until: seqctl queues resume {queue}"
    report(f"Paused {queue} {until}", queue=queue, paused=True, for_ms=for_ms, reason=reason)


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

    Example:
      seqctl queues send seq_email '{{"v": 1, "run_id": "r1"}}'
    """
    delay_us = int(inputs.duration(delay) or 0) * 1000
    app = flags.connect(messages=True)
    warning = names.misspelt_queue(app.stores, app.settings, queue)
    inputs.store_payloads(
        "message", payload, file, lambda raws: app.driver.insert(queue, raws, delay_us), allow_nul=False
    )
    if warning:
        output.say((warning, output.WARN))


def _table(messages: Sequence[Stored]) -> Iterator[output.Line]:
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
    if not (messages := app.driver.peek(queue, limit + 1)):
        names.require(app.stores, app.settings, queue=queue)
        output.say(f"{queue} has no messages.")
    if flags.given.json:
        output.show_json_array(
            {"id": m.id, "queue": queue, "payload": payloads.readable(m.raw), "read_count": m.read_count}
            | {"visible_in_ms": max(0, m.due_in_us // 1000)}
            for m in messages[:limit]
        )
    elif messages:
        output.show(_table(messages[:limit]))
    if len(messages) > limit:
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
        hide_ms = options.consumer_options(queue, app.settings.queues.get(queue, {}))["visibility_ms"]
    if not (messages := app.driver.read(queue, hide_ms, count)):
        names.require(app.stores, app.settings, queue=queue)
        output.say(f"No message of {queue} is visible.")
    if flags.given.json:
        output.show_json_array(
            {"id": m.id, "queue": m.queue, "payload": m.payload, "read_count": m.read_count} for m in messages
        )
    elif messages:
        rows = ([m.id, str(m.read_count), views.payload(to_json(m.payload))] for m in messages)
        output.show(output.table(["ID", "READS", "PAYLOAD"], rows, right=["READS"]))


def _change(id: str, done: str, change: Callable[[Driver], bool]) -> None:
    if not change(flags.driver()):
        raise NotFoundError(f"No message {id[:40]}: deleted, dead or never existed.")
    report(f"{done.capitalize()} message {id}.", id=id, **{done: True})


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
    """Delete a message.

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
    numbers, sample = bulk.choose(app.driver, queue)
    if not numbers:
        names.require(app.stores, app.settings, queue=queue)
    what, purged = f"{plural(len(numbers), 'message')} of {queue}", 0
    if numbers and write.confirm(f"delete {what}", [f"{what}:", *_table(sample)]):
        purged = run_batches("Purge", len(numbers), bulk.purge(app.driver, numbers))
    text = (
        f"Would delete {what}. Nothing changed." if write.dry_run else f"Deleted {plural(purged, 'message')}."
    )
    skipped = 0 if write.dry_run else len(numbers) - purged
    text += f" Skipped {skipped:,}: finished meanwhile." * bool(skipped)
    if not numbers and app.stores.layout().version and names.has_jobs(app.stores, queue):
        output.hint(
            f"{queue} is a queue of jobs. To delete those: seqctl jobs remove -q {quote(queue)} --state pending"
        )
    report(text, matched=len(numbers), changed=purged, purged=purged, skipped=skipped, dry_run=write.dry_run)


@flags.command(commands)
@flags.sharing(write=write_flags)
def move(
    write: Write,
    to: Annotated[str, typer.Option(metavar="DSN", help="A Postgres, Redis or SQLite DSN.")],
    queues: Queues = None,
) -> None:
    """Move messages and dead letters to another backend.

    They keep their delays and read counts, and take new ids. If it is killed, run it again: nothing is lost,
    though one batch may arrive twice.

    Example:
      seqctl queues move --to redis://localhost:6379 --dry-run
    """
    app = flags.connect(messages=True)
    place: Any = {"db_dsn": to, "backend": None}
    if dsn.kind_of(to) == "redis":
        place = {"db_dsn": None, "backend": "redis", "redis_dsn": to}
    stores = Stores(replace(app.settings, **place))
    source, target = app.driver, stores.driver
    if target.label == source.label:
        raise InvalidInputError("--to names the store that the messages are already in.")
    stores.layout()
    target.queues()  # fails now, rather than after the question, if it cannot be reached
    for queue in queues or ():
        names.require(app.stores, app.settings, queue=queue)
    counts = {
        queue: count for queue, count in sorted(source.counts().items()) if not queues or queue in queues
    }
    live, dead = sum(c.depth for c in counts.values()), sum(c.dead for c in counts.values())
    what = f"{plural(live, 'message')} and {plural(dead, 'dead letter')} to {target.label}"
    rows = ([queue, output.count(count.depth), output.count(count.dead)] for queue, count in counts.items())
    moved = 0
    if counts and write.confirm(
        f"move {what}", output.table(["QUEUE", "DEPTH", "DEAD"], rows, right=["DEPTH", "DEAD"])
    ):
        for queue, pause in source.pauses().items():  # or the new backend's workers would start on it
            if not queues or queue in queues:
                left_ms = pause.until and max(1, (pause.until - source.dead.now()) / 1000)
                stores.pause(queue, left_ms, pause.reason)
        batches = chain.from_iterable(
            chain(
                bulk.move_messages(source, target, q, c.depth),
                bulk.move_dead_letters(source, target, q, c.dead),
            )
            for q, c in counts.items()
        )
        moved = run_batches("Move", live + dead, batches, "Run it again for the rest.")
    text = f"Would move {what}. Nothing changed." if write.dry_run else f"Moved {what}."
    if not write.dry_run and moved != live + dead:
        text = f"Moved {moved:,} of {what}. Workers, producers or another move changed the queues meanwhile, "
        text += "so some may have arrived twice."
    report(text, matched=live + dead, changed=moved, moved=moved, dry_run=write.dry_run)
