"""Requeue, retry, move and remove: preview, ask, act on exactly what was previewed, and say what really changed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Generic

import typer

from seqctl.admin import changes, export
from seqctl.admin.changes import Step
from seqctl.admin.selection import Preview, preview, unmatched
from seqctl.cli import output
from seqctl.cli.progress import progress
from seqctl.cli.selecting import Chosen, Kind, S
from seqctl.cli.writes import Write, report
from seqctl.errors import InvalidInputError, StoreError
from seqctl.jobs.record import FINISHED
from seqctl.monitor import names
from seqctl.policy.text import plural
from seqctl.policy.units import format_duration, parse_rate
from seqctl.records import Scope

Rate = Annotated[str | None, typer.Option(metavar="N/s", help="Stagger the due times, such as 20/s.")]

_PAST = {"requeue": "requeued", "retry": "retried", "remove": "removed", "move": "moved"}
# Why a change left some of what matched, by the field of `Step` that counts them.
_LEFT = {
    "key_taken": " failed: another job has the same dedupe key.",
    "finished_late": " failed: each finished its work after its timeout.",
    "left_with_key": ": a job with the same order key is running, or was not selected. "
    "Run it again when that has ended, with every job of the key.",
}


@dataclass(frozen=True)
class Change(Generic[S]):
    verb: str
    act: Callable[[S, Scope], Iterator[Step]]
    only_state: str | None = None
    export: Path | None = None
    step_ms: float = 0
    to: str | None = None
    takes: Callable[[Any], bool] = bool  # which of the selected records it applies to
    others: str = "had not failed"  # what is true of the rest
    reasons_left: tuple[str, ...] = ()  # keys of _LEFT


def step_ms(rate: str | None) -> float:
    return 0 if rate is None else parse_rate(rate)


def remove(kind: Kind[S], chosen: Chosen, write: Write, file: Path | None) -> None:
    if file == Path("-"):
        raise InvalidInputError("--export needs a file, so that it is on disk before anything is deleted.")
    if file:
        export.refuse_existing(file)
    change = Change[S]("remove", lambda store, scope: changes.remove(store, scope, save_to=file), export=file)
    apply(kind, change, chosen, write)


def apply(kind: Kind[S], change: Change[S], chosen: Chosen, write: Write) -> None:
    if chosen.selection.state in (*FINISHED, "any"):
        raise InvalidInputError(
            f"A job that has finished cannot be changed, so --state {chosen.selection.state} is only for "
            "list and export."
        )
    unbounded = not (chosen.selection.ids or chosen.selection.filtered or chosen.all)
    if unbounded and write.yes and not write.dry_run:
        raise InvalidInputError(
            f"With no id or filter this means every {kind.noun}. Add --all if you mean that."
        )
    app, store = kind.open()
    if change.to is not None and (warning := names.misspelt_queue(app.stores, app.settings, change.to)):
        output.say((warning, output.WARN))
    selection = kind.given_up(chosen.selection)
    state = change.only_state or selection.state
    found = preview(filter(change.takes, replace(selection, state=state).records(store)))
    matched, noun = len(found.numbers), f"{state or ''} {kind.noun}".strip()
    if not matched:
        names.require(app.stores, app.settings, queue=selection.queue, type=selection.type)
    passed_over, not_found = unmatched(store, selection, matched)

    done = Step(0)
    question = f"{change.verb} {plural(matched, noun)}" + f" to {change.to}" * (change.verb == "move")
    by_id = selection.ids and not write.dry_run
    shown = _preview(kind, store.now, found, noun)
    if matched and by_id and change.verb == "remove":
        # There is no prompt, so print what will be removed: the id may have been meant for something else.
        output.say(*shown)
    if matched and (by_id or write.confirm(question, shown, needs_all=unbounded)):
        done = _run(change, matched, change.act(store, found.scope(state)))

    changed, left = done.changed, {reason: getattr(done, reason) for reason in change.reasons_left}
    in_place = found.queues.get(change.to or "", 0) if change.verb == "move" else 0
    overtaken = 0 if write.dry_run else max(0, matched - changed - in_place - sum(left.values()))
    if write.dry_run:
        text = f"Would {question}. Nothing changed."
    else:
        text = _outcome(change, changed, kind.noun) if matched else f"No {noun} matches, so nothing changed."
    if not matched and state and not (change.only_state or chosen.selection.state):
        text += " For other jobs, add --state."
    text += "".join(f" Left {count:,}{_LEFT[reason]}" for reason, count in left.items() if count)
    if in_place:
        text += f" {in_place:,} already in {change.to}."
    if overtaken:
        text += f" Skipped {overtaken:,} that changed after the preview."
    if passed_over:
        text += f" Skipped {passed_over:,} that {'the filter leaves out' if selection.narrowed else change.others}."
    skipped = overtaken + passed_over + in_place + sum(left.values())
    counts = {"matched": matched, "changed": changed, _PAST[change.verb]: changed, "skipped": skipped}
    report(text, **counts, **left, not_found=not_found, dry_run=write.dry_run)
    if done.key_taken or done.finished_late:
        output.hint("To run one of those all the same, name it alone: seqctl jobs retry ID")
    kind.refuse_missing(store, not_found)
    missed = overtaken or any(left.values()) or (passed_over and not selection.narrowed)
    if done.left_with_key or (selection.ids and missed):
        raise typer.Exit(1)


def _run(change: Change[Any], total: int, steps: Iterator[Step]) -> Step:
    done = Step(0)
    try:
        with progress(change.verb.capitalize(), total, "The rest are untouched.", closing=steps) as advance:
            for step in steps:
                done = Step(*map(sum, zip(done, step, strict=True)))
                advance(step.changed)
    except (StoreError, KeyboardInterrupt):
        if change.export:
            output.hint(f"{change.export} is whole, but not everything in it was removed.")
        raise
    return done


def _preview(kind: Kind[S], now: Callable[[], int], found: Preview, noun: str) -> Iterator[output.Line]:
    places = [f"{queue} ({count:,})" for queue, count in found.queues.items()]
    where = (
        ", ".join(places[:8]) + ", ..." * (len(places) > 8) if len(places) > 1 else next(iter(found.queues))
    )
    yield f"{plural(len(found.numbers), noun)} in {where}:"
    yield from kind.table(found.sample, now())
    if more := len(found.numbers) - len(found.sample):
        yield (f"and {more:,} more", output.DIM)


def _outcome(change: Change[Any], changed: int, noun: str) -> str:
    text = f"{_PAST[change.verb].capitalize()} {plural(changed, noun)}"
    if change.verb == "move":
        text += f" to {change.to}"
    if change.step_ms and changed > 1:
        text += f", due over the next {format_duration(change.step_ms * (changed - 1))}"
    return f"{text}, saved in {change.export}." if change.export else f"{text}."
