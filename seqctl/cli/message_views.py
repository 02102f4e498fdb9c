"""The commands of `seqctl queues` that look at messages, and count no read."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from shlex import quote
from typing import Annotated, Any

import typer

from seqctl.admin import peek as peeking
from seqctl.admin.selection import Selection, parse_where
from seqctl.cli import flags, output, views
from seqctl.cli.output import BAD, WARN
from seqctl.errors import NotFoundError
from seqctl.messages.dead import DeadLetter
from seqctl.messages.driver import Driver, Stored
from seqctl.messages.notes import Note
from seqctl.monitor import names
from seqctl.monitor.why_message import MessageReport, dead_reason
from seqctl.policy import options, payloads
from seqctl.policy.causes import cause_of
from seqctl.policy.text import headline
from seqctl.policy.units import format_time

Queue = Annotated[str, typer.Argument(metavar="Q", callback=lambda name: options.check("queue", name))]
Queues = Annotated[list[str] | None, typer.Argument(metavar="Q", help="Default: every queue.")]
Id = Annotated[str, typer.Argument(metavar="ID")]


def as_json(message: Stored) -> dict[str, Any]:
    payload = payloads.readable(message.raw)
    return {"id": message.id, "queue": message.queue, "payload": payload, "read_count": message.read_count}


def _details(message: Stored, note: Note | None) -> dict[str, Any]:
    return as_json(message) | {
        "visible_in_ms": max(0, message.due_in_us // 1000),
        "error": note and note.error,
        "failed_at": format_time(note.failed_at) if note and note.failed_at else None,
        "lost_reads": note.lost_reads if note else 0,
    }


def table(messages: Iterable[tuple[Stored, Note | None]], *, errors: bool = False) -> Iterator[output.Line]:
    def cells(message: Stored, note: Note | None) -> list[output.Span]:
        row: list[output.Span] = [message.id, str(message.read_count)]
        row += [views.relative(message.visible_at, message.seen_at), views.payload(message.raw)]
        return [*row, (headline(note and note.error), WARN)] if errors else row

    headers = ["ID", "READS", "VISIBLE", "PAYLOAD", *["LAST ERROR"] * errors]
    rows = (cells(message, note) for message, note in messages)
    return output.table(headers, rows, right=["READS"], cut=["PAYLOAD", "LAST ERROR"])


def peek(
    queue: Queue,
    where: Annotated[
        list[str] | None, typer.Option(metavar="PATH=VALUE", help="Only such payloads: user.id=7.")
    ] = None,
    retrying: Annotated[
        bool, typer.Option("--retrying", help="Only those that wait after a failure, the latest first.")
    ] = False,
    limit: Annotated[
        int, typer.Option("--limit", "--count", min=1, max=10_000, metavar="N", help="How many.")
    ] = 10,
) -> None:
    """Look at the next messages, without counting a read.

    Example:
      seqctl queues peek seq_email --where run_id=r1
    """
    tests = [parse_where(condition) for condition in where or ()]
    app = flags.connect(messages=True)
    if retrying and app.stores.messages_in_db and app.stores.layout().forbidden:
        app.stores.database("The errors of messages")  # raises, and says which grant is missing
    found = peeking.peek(app.driver, queue, limit + 1, tests, retrying=retrying)
    if not (first := list(islice(found, 1))):
        names.require(app.stores, app.settings, queue=queue)
        output.say(f"No message of {queue} matches." if tests or retrying else f"{queue} has no messages.")
    shown = islice(chain(first, found), limit)
    if flags.given.json:
        output.show_json_array(_details(message, note) for message, note in shown)
    elif first:
        errors = bool(first[0][1] and first[0][1].error) or bool(app.driver.notes.retrying(queue, 1))
        output.show(table(shown, errors=errors))
    if next(found, None):
        output.hint(f"Only the first {limit:,} are shown. Add --limit N for more.")
    elif (
        tests
        and retrying
        and len(app.driver.notes.retrying(queue, peeking.MOST_RETRYING)) == peeking.MOST_RETRYING
    ):
        output.hint(f"Only the latest {peeking.MOST_RETRYING:,} were searched. Without --retrying, all are.")


def _find(driver: Driver, id: str, command: str) -> Stored | DeadLetter:
    selection = Selection([id])  # refuses an empty id
    found = next(driver.find([id.strip()]), None) or next(selection.records(driver.dead), None)
    if isinstance(found, Stored | DeadLetter):
        return found
    advice = driver.dead.id_advice(id.strip()) or f"\nFor a job, run: seqctl jobs {command} {quote(id[:40])}"
    raise NotFoundError(f"No message {id[:40]}: handled, deleted, moved or never sent.{advice}")


def show(id: Id) -> None:
    """Show one message in full: its payload, and its last error.

    Example:
      seqctl queues show 42
    """
    app = flags.connect(messages=True)
    message = _find(app.driver, id, "show")
    if isinstance(message, DeadLetter):
        raise NotFoundError(f"Message {message.id} is a dead letter. See: {dead_reason(message).command}")
    report, now = MessageReport(app.stores, message), message.seen_at
    note, state = report.note, report.state
    error = note.error if note else None
    cause = error and cause_of(error).id
    if flags.given.json:
        times = {"created_at": format_time(message.created_at), "visible_at": format_time(message.visible_at)}
        output.show_json(_details(message, note) | {"state": state, **times, "cause": cause})
        return
    lost = f", of which {note.lost_reads:,} lost with a worker" if note and note.lost_reads else ""
    facts: list[tuple[str, output.Span | None]] = [
        ("Message", message.id),
        ("Queue", (report.pause.describe(message.queue, now), WARN) if report.pause else message.queue),
        ("State", (state, {"lost": BAD, "retrying": WARN}.get(state, ""))),
        ("Reads", f"{message.read_count:,}{lost}"),
        ("Created", views.moment(message.created_at, now)),
        ("Visible", views.moment(message.visible_at, now)),
        ("Failed", views.moment(note and note.failed_at, now)),
        ("Cause", cause),
    ]
    failure = views.block("Last error", error) if error else []
    output.show([*output.fields(facts), *failure, *views.payload_block(message.raw)])


def why(id: Id) -> None:
    """Say every reason that a message is not being handled, and what clears it.

    Example:
      seqctl queues why 42
    """
    app = flags.connect(messages=True)
    message = _find(app.driver, id, "why")
    if isinstance(message, DeadLetter):
        state, found = "dead", [dead_reason(message)]
    else:
        report = MessageReport(app.stores, message)
        state, found = report.state, report.reasons()
    views.show_reasons(f"Message {message.id} (queue {message.queue})", message.id, state, found)
