"""Requeue, retry and remove: preview, ask, act on exactly what was previewed, and say what really changed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from seqctl.admin import transfer
from seqctl.admin.selection import Preview, Selection, preview
from seqctl.cli import output
from seqctl.cli.progress import run_batches
from seqctl.cli.selecting import Chosen, Kind
from seqctl.cli.writes import Write, report
from seqctl.errors import InvalidInputError, StoreError
from seqctl.messages.dead import DeadLetters
from seqctl.monitor import names
from seqctl.policy.ids import number_of
from seqctl.policy.text import plural
from seqctl.policy.units import format_duration, parse_rate
from seqctl.records import AdminStore, Scope

Rate = Annotated[str | None, typer.Option(metavar="N/s", help="Stagger the due times, such as 20/s.")]

_PAST = {"requeue": "requeued", "retry": "retried", "remove": "removed"}


@dataclass(frozen=True)
class _Change:
    verb: str
    act: Callable[[AdminStore, Scope], Iterator[int]]
    only_state: str | None = None
    export: Path | None = None
    step_ms: float = 0
    to: str | None = None


def retry(
    kind: Kind, verb: str, chosen: Chosen, write: Write, rate: str | None, to: str | None = None
) -> None:
    step_ms = 0 if rate is None else parse_rate(rate)

    def act(shelf: AdminStore, scope: Scope) -> Iterator[int]:
        if isinstance(shelf, DeadLetters):
            return shelf.retry(scope, step_ms=step_ms, to=to)
        return shelf.retry(scope, step_ms=step_ms)

    _apply(kind, _Change(verb, act, kind.default_state, step_ms=step_ms, to=to), chosen, write)


def remove(kind: Kind, chosen: Chosen, write: Write, export: Path | None) -> None:
    if export == Path("-"):
        raise InvalidInputError("--export needs a file, so that it is on disk before anything is deleted.")
    if export:
        transfer.refuse_existing(export)
    _apply(kind, _Change("remove", lambda shelf, scope: shelf.remove(scope), export=export), chosen, write)


def _apply(kind: Kind, change: _Change, chosen: Chosen, write: Write) -> None:
    unbounded = not (chosen.selection.ids or chosen.selection.filtered or chosen.all)
    if unbounded and write.yes and not write.dry_run:
        raise InvalidInputError(
            f"With no id or filter this means every {kind.noun}. Add --all if you mean that."
        )
    app, shelf = kind.open()
    if change.to is not None and (warning := names.misspelt_queue(app.stores, app.settings, change.to)):
        output.say((warning, output.WARN))
    selection = kind.given_up(chosen.selection)
    state = change.only_state or selection.state
    found = preview(replace(selection, state=state).records(shelf))
    matched, noun = len(found.numbers), f"{state or ''} {kind.noun}".strip()
    if not matched:
        names.require(app.stores, app.settings, queue=selection.queue, type=selection.type)
    passed_over, not_found = _unmatched(shelf, selection, matched)

    changed = 0
    question = f"{change.verb} {plural(matched, noun)}"
    by_id = selection.ids and not write.dry_run
    if matched and (
        by_id or write.confirm(question, _preview(kind, shelf, found, noun), needs_all=unbounded)
    ):
        scope = Scope(
            found.numbers, next(iter(found.queues)) if len(found.queues) == 1 else None, None, state
        )
        if change.export:
            saved = transfer.export_to(chain.from_iterable(shelf.scan(scope)), change.export)
            scope = scope._replace(numbers=saved)
        try:
            changed = run_batches(change.verb.capitalize(), matched, change.act(shelf, scope))
        except StoreError:
            if change.export:
                output.hint(f"{change.export} is whole, but not everything in it was removed.")
            raise

    overtaken = 0 if write.dry_run else matched - changed
    if write.dry_run:
        text = f"Would {question}. Nothing changed."
    else:
        text = _outcome(change, changed, kind.noun) if matched else f"No {noun} matches, so nothing changed."
    if not matched and state and not (change.only_state or chosen.selection.state):
        text += " For other jobs, add --state."
    if overtaken:
        text += f" Skipped {overtaken:,} that changed after the preview."
    if passed_over:
        text += f" Skipped {passed_over:,} that {'the filter leaves out' if selection.narrowed else 'had not failed'}."
    counts = {
        "matched": matched,
        "changed": changed,
        _PAST[change.verb]: changed,
        "skipped": overtaken + passed_over,
    }
    report(text, **counts, not_found=not_found, dry_run=write.dry_run)
    kind.refuse_missing(not_found)
    if selection.ids and (overtaken or (passed_over and not selection.narrowed)):
        raise typer.Exit(1)


def _unmatched(shelf: AdminStore, selection: Selection, matched: int) -> tuple[int, list[str]]:
    """Of the ids given: how many exist but do not match, and which do not exist."""
    asked = {number_of(id): id for id in selection.ids or ()}
    if matched >= len(asked):
        return 0, []
    present = {record.number for record in Selection(selection.ids).records(shelf)}
    return len(present) - matched, [id for number, id in asked.items() if number not in present]


def _preview(kind: Kind, shelf: AdminStore, found: Preview, noun: str) -> Iterator[output.Line]:
    places = [f"{queue} ({count:,})" for queue, count in found.queues.items()]
    where = (
        ", ".join(places[:8]) + ", ..." * (len(places) > 8) if len(places) > 1 else next(iter(found.queues))
    )
    yield f"{plural(len(found.numbers), noun)} in {where}:"
    yield from kind.table(found.sample, shelf.now())
    if more := len(found.numbers) - len(found.sample):
        yield (f"and {more:,} more", output.DIM)


def _outcome(change: _Change, changed: int, noun: str) -> str:
    text = f"{_PAST[change.verb].capitalize()} {plural(changed, noun)}"
    if change.step_ms and changed > 1:
        text += f", due over the next {format_duration(change.step_ms * (changed - 1))}"
    return f"{text}, saved in {change.export}." if change.export else f"{text}."
