"""The commands of `seqctl queues` that change messages."""

from collections.abc import Callable
from itertools import chain, islice
from shlex import quote
from typing import Annotated

import typer

from seqctl.admin.move import WAIT_MS
from seqctl.admin.purge import Purge
from seqctl.admin.reading import read_in_batches
from seqctl.cli import flags, inputs, moving, output, views
from seqctl.cli.message_views import Id, Queue, Queues, as_json, table
from seqctl.cli.progress import run_batches
from seqctl.cli.writes import Write, report, write_flags
from seqctl.db.parameters import to_json
from seqctl.errors import NotFoundError
from seqctl.messages.driver import Driver
from seqctl.monitor import names
from seqctl.policy import consumers
from seqctl.policy.text import plural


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
    report(f"{done.capitalize()} message {id} of {found[0].queue}.", **as_json(found[0]), **{done: True})
    if not flags.given.json:
        output.show([views.payload(found[0].raw)])


def release(id: Id, delay: inputs.Delay = None) -> None:
    """Make a message visible again.

    Example:
      seqctl queues release 42 --delay 30s
    """
    delay_ms = inputs.duration(delay) or 0
    _change(id, "released", lambda driver: driver.release(id, delay_ms))


def delete(id: Id) -> None:
    """Delete a message, and print it.

    Example:
      seqctl queues delete 42
    """
    _change(id, "deleted", lambda driver: driver.delete(id))


def archive(id: Id, reason: Annotated[str, typer.Option(metavar="R", help="Why it gave up.")]) -> None:
    """Make a message a dead letter.

    Example:
      seqctl queues archive 42 --reason 'customer is gone'
    """
    _change(id, "archived", lambda driver: driver.archive(id, reason))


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
    if chosen.count and write.confirm(
        f"delete {what}", [f"{what}:", *table((m, None) for m in chosen.sample)]
    ):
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
