"""seqctl running"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from seqctl.cli import flags, output
from seqctl.cli.output import BAD, DIM, TITLE, WARN, Line, Span
from seqctl.errors import NotFoundError, SeqctlError, StoreError, UnreachableError
from seqctl.monitor.running import ANSWER_WITHIN_S, Item, RunningWork
from seqctl.policy.text import plural
from seqctl.policy.units import format_age, format_duration
from seqctl.worker.registry import MAX_RUNNING, WorkerRecord
from seqctl.worker.stacks import MAX_STACKS

commands = flags.new_app()

_MOST_NAMED = 5
_NOUNS = {"jobs": "job", "messages": "message", "schedules": "tick"}
_MAY_BE_STUCK = "It may have been killed or frozen, or be in a C call that holds the GIL."


@flags.command(commands)
def running(
    id: Annotated[
        str | None, typer.Argument(metavar="ID", help="Only this job, message or schedule.")
    ] = None,
    stack: Annotated[bool, typer.Option("--stack", help="Ask the workers where each handler is.")] = False,
) -> None:
    """Show what runs now, on which worker and for how long.

    It includes handlers that go on after their timeout. The list is up to a second old.

    Example:
      seqctl running 1042 --stack
    """
    work = RunningWork(flags.connect().stores.database("Records of running work"), id)
    problem = _add_stacks(work) if stack else None
    if id is not None and not work.items:
        raise problem or NotFoundError(_not_running(id, work, asked=stack))
    if flags.given.json:
        output.show_json_array(item.as_json() for item in work.items)
    elif work.items:
        output.show([*_table(work.items), *_stacks(work.items)])
    else:
        output.show(
            ["Nothing is running on the workers that answer." if work.last_seen else "Nothing is running."]
        )
    for note in _notes(work, id, asked=stack and not problem):
        output.hint(note)
    if problem:
        raise problem


def _add_stacks(work: RunningWork) -> SeqctlError | None:
    """Returns what went wrong, to be raised once the list is shown."""
    try:
        silent = work.add_stacks()
    except UnreachableError:
        raise
    except StoreError as error:
        return StoreError(
            "--stack asks the workers by a write to the store, so a read-only role can only list what runs.\n"
            f"{error}"
        )
    if not silent:
        return None
    names = ", ".join(map(_name, silent[:_MOST_NAMED])) + " and others" * (len(silent) > _MOST_NAMED)
    return SeqctlError(f"Worker {names} did not answer within {ANSWER_WITHIN_S} s. {_MAY_BE_STUCK}")


def _name(worker: WorkerRecord) -> str:
    return f"{worker.id} ({worker.report.host}, pid {worker.report.pid})"


def _silent(worker: WorkerRecord) -> str:
    return f"{_name(worker)} has not answered for {format_duration(worker.heartbeat_age_ms)}"


def _not_running(id: str, work: RunningWork, *, asked: bool) -> str:
    if work.last_seen:
        item = work.last_seen[-1]
        return f"Worker {_silent(item.worker)}. It was running {_title(item)}. {_MAY_BE_STUCK}"
    if work.cut and not asked:
        return (
            f"{id[:40]!r} is not among the {MAX_RUNNING:,} that each worker lists. Add --stack to ask them."
        )
    return f"Nothing with the id {id[:40]!r} is running. See: seqctl running"


def _notes(work: RunningWork, id: str | None, *, asked: bool) -> Iterator[str]:
    if asked and (missing := sum(item.stack is None for item in work.items)):
        why = "ended meanwhile, or not yet begun"
        if len(work.items) > MAX_STACKS:
            why += f", or beyond a worker's longest {MAX_STACKS}. Give an id to ask for one"
        yield f"No stack for {missing:,}: {why}."
    if waiting := sum(item.work.holds_retry for item in work.items):
        yield f"{waiting:,} of these cannot start again until the code that is still running ends."
    if id is not None:
        return
    if left_out := sum(worker.report.running_left_out for worker in work.cut):
        yield f"{left_out:,} more are running. Each worker lists only its longest {MAX_RUNNING:,}."
    held = Counter(item.worker.id for item in work.last_seen)
    silent = sorted(
        {i.worker.id: i.worker for i in work.last_seen}.values(), key=lambda w: w.heartbeat_age_ms
    )
    for worker in silent[:_MOST_NAMED]:
        yield f"Not listed: worker {_silent(worker)}. It was running {plural(held[worker.id], 'item')}."
    if len(silent) > _MOST_NAMED:
        yield f"Nor have {len(silent) - _MOST_NAMED:,} more."


def _title(item: Item) -> str:
    work = item.work
    return (
        f"{_NOUNS.get(work.kind, work.kind)} {work.name} {work.id if work.id != work.name else ''}".rstrip()
    )


def _age(item: Item) -> Span:
    age = format_age(item.age_ms)
    if item.work.hung or item.past_timeout:
        return (f"{age}, {'hung' if item.work.hung else 'timed out'}", BAD)
    return (f"{age}, stopping", WARN) if item.work.abandoned else age


def _table(items: Sequence[Item]) -> Iterator[Line]:
    rows = (
        [
            item.work.id,
            item.work.queue,
            item.work.name,
            f"{item.work.attempt:,}",
            _age(item),
            f"{item.worker.report.host.partition('.')[0]}:{item.worker.report.pid}",
        ]
        for item in items
    )
    headers = ["ID", "QUEUE", "TYPE", "TRY", "FOR", "HOST:PID"]
    return output.table(headers, rows, right=["TRY"], cut=["QUEUE", "TYPE", "HOST:PID"])


def _stacks(items: Sequence[Item]) -> Iterator[Line]:
    """Each distinct stack once, since many handlers usually wait at the same place."""
    alike: dict[str, list[Item]] = {}
    for item in items:
        if item.stack:
            alike.setdefault(item.stack, []).append(item)
    for stack, (first, *others) in alike.items():
        more = f" and {len(others):,} more at the same place" if others else ""
        yield ""
        yield [(_title(first), TITLE), (f" on worker {first.worker.id}{more}", DIM)]
        yield from (f"  {line}" for line in stack.split("\n"))
