"""seqctl dead"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated

import typer

from seqctl.admin import changes
from seqctl.admin.edit import replace_payload
from seqctl.app import App
from seqctl.cli import changing, editing, flags, output, records, selecting, views
from seqctl.cli.writes import Write, report, write_flags
from seqctl.messages.dead import DeadLetter, DeadLetters
from seqctl.policy import options
from seqctl.policy.causes import cause_of
from seqctl.policy.text import headline
from seqctl.records import Scope, shown_error

commands = flags.new_app(no_args_is_help=True)


@flags.callback(commands)
def dead() -> None:
    """Look into dead letters, and move them back.

    Example:
      seqctl dead causes
    """


def _open() -> tuple[App, DeadLetters]:
    app = flags.connect(messages=True)
    return app, app.driver.dead


def _table(letters: Iterable[DeadLetter], now: int) -> Iterator[output.Line]:
    rows = (
        [
            d.id,
            d.queue,
            str(d.read_count),
            views.relative(d.gave_up_at or 0, now),
            headline(d.error),
            views.payload(d.raw),
        ]
        for d in letters
    )
    headers = ["ID", "QUEUE", "READS", "DIED", "REASON", "PAYLOAD"]
    return output.table(headers, rows, right=["READS"], cut=["REASON", "PAYLOAD"])


KIND = selecting.Kind(
    "dead",
    "dead letter",
    "requeued, removed or never existed",
    selecting.select_flags,
    _open,
    _table,
    list_order="by id (on Redis, queue by queue, as they died)",
)
records.add_shared_commands(commands, KIND)


@flags.command(commands)
def show(id: Annotated[str, typer.Argument(metavar="ID")]) -> None:
    """Show one dead letter in full.

    Example:
      seqctl dead show 42
    """
    _, store = _open()
    letter: DeadLetter = KIND.one(store, id)
    cause, now = cause_of(letter.error).id, store.now()
    if flags.given.json:
        output.show_json(letter.as_json() | {"cause": cause})
        return
    facts = [
        ("Dead letter", letter.id),
        ("Queue", letter.queue),
        ("Reads", str(letter.read_count)),
        ("Created", views.moment(letter.created_at, now)),
        ("Died", views.moment(letter.gave_up_at, now)),
        ("Cause", cause),
    ]
    reason = views.block("Reason", shown_error(letter.error) or "(none given)")
    output.show([*output.fields(facts), *reason, *views.payload_block(letter.raw)])


@flags.command(commands)
@flags.sharing(chosen=selecting.select_flags, write=write_flags)
def requeue(
    chosen: selecting.Chosen,
    write: Write,
    rate: changing.Rate = None,
    to: Annotated[str | None, typer.Option(metavar="Q", help="Send them to this queue instead.")] = None,
) -> None:
    """Move dead letters back to their queue.

    Each takes a new id, and its read count starts again.

    Example:
      seqctl dead requeue --error 'HTTP 503' --rate 20/s
    """
    step_ms, to = changing.step_ms(rate), None if to is None else options.check("queue", to, " (--to)")
    act = partial(changes.requeue, step_ms=step_ms, to=to)
    changing.apply(KIND, changing.Change("requeue", act, step_ms=step_ms, to=to), chosen, write)


@flags.command(commands)
def edit(
    id: Annotated[str, typer.Argument(metavar="ID")],
    payload: editing.NewPayload = None,
    requeue: Annotated[bool, typer.Option("--requeue", help="Then move it back to its queue.")] = False,
) -> None:
    """Replace a dead letter's payload.

    It refuses if someone else has changed the dead letter meanwhile, and then keeps your edit in a file.

    Example:
      seqctl dead edit 42 '{{"to": "ada@example.com"}}' --requeue
    """
    _, store = _open()
    letter: DeadLetter = KIND.one(store, id)
    with editing.new_payload(letter, payload, KIND.command, ["--requeue"] * requeue, allow_nul=False) as raw:
        replace_payload(store, letter, raw)
    with editing.after_edit(f"dead letter {letter.id}"):
        requeued = requeue and bool(sum(store.retry(Scope([letter.number], letter.queue))))
    done = "Edited and requeued" if requeued else "Edited"
    report(f"{done} dead letter {letter.id}.", id=letter.id, edited=True, requeued=requeued)
