"""Choosing dead letters or jobs on the command line."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import typer

from seqctl.admin.selection import Selection
from seqctl.app import App
from seqctl.cli import inputs, output
from seqctl.errors import InvalidInputError, NotFoundError
from seqctl.monitor import names
from seqctl.policy.ids import NumberSet
from seqctl.records import AdminStore, Record

S = TypeVar("S", bound=AdminStore)
Once = list[str] | None  # a list, so that a repeated flag can be refused: the parser would keep only the last


class Chosen(NamedTuple):
    selection: Selection
    all: bool


def select_flags(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="Ids, or - to read them from stdin.")
    ] = None,
    queue: Annotated[Once, typer.Option("--queue", "-q", metavar="Q", help="Only this queue.")] = None,
    cause: Annotated[Once, typer.Option(metavar="ID", help="Only this cause, as `causes` shows it.")] = None,
    error: Annotated[Once, typer.Option(metavar="TEXT", help="Only errors that hold this text.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="PATH=VALUE", help="Only such payloads: user.id=7.")
    ] = None,
    since: Annotated[
        Once, typer.Option(metavar="T", help="Failed or finished since this time, or this long ago.")
    ] = None,
    until: Annotated[
        Once, typer.Option(metavar="T", help="Failed or finished before this time, or this long ago.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="At most this many, in the order of `list`.")
    ] = None,
    all: Annotated[bool, typer.Option("--all", help="Every one that matches.")] = False,
) -> Chosen:
    listed = inputs.read_ids(ids) if ids else None
    filters = once(queue=queue, cause=cause, error=error, since=since, until=until)
    return Chosen(Selection(listed, where=where or (), limit=limit, **filters), all)


def once(**flags: Once) -> dict[str, Any]:
    for name, values in flags.items():
        if len(set(values or ())) > 1:
            raise InvalidInputError(f"--{name} is given twice. Run the command once for each.")
    return {name: values[0] if values else None for name, values in flags.items()}


@dataclass(frozen=True)
class Kind(Generic[S]):
    """What differs between dead letters and jobs."""

    command: str
    noun: str
    missing: str  # what an unknown id means
    select_flags: Callable[..., Chosen]
    open: Callable[[], tuple[App, S]]
    table: Callable[[Iterable[Any], int], Iterator[output.Line]]
    default_state: str | None = None
    list_order: str = "by id"

    def given_up(self, selection: Selection) -> Selection:
        """Without ids or --state, a command is about failed jobs, not all of them."""
        return selection if selection.ids or selection.state else replace(selection, state=self.default_state)

    def records(self, app: App, store: AdminStore, selection: Selection) -> Iterator[Record]:
        """Raises at the end if an id was not found, or if nothing matched because a name is misspelt."""
        seen, found = NumberSet(), False
        for record in selection.records(store):
            found = True
            if selection.ids:
                seen.add(hash(record.id))
            yield record
        if not found:
            names.require(app.stores, app.settings, queue=selection.queue, type=selection.type)
        if selection.ids and not selection.narrowed:
            self.refuse_missing(store, [id for id in selection.ids if hash(id.strip()) not in seen])

    def refuse_missing(self, store: AdminStore, ids: Sequence[str]) -> None:
        if ids:
            shown = ", ".join(id[:40] for id in ids[:5]) + (
                f" and {len(ids) - 5:,} more" if len(ids) > 5 else ""
            )
            raise NotFoundError(f"No {self.noun} {shown}: {self.missing}.{store.id_advice(ids[0])}")

    def one(self, store: AdminStore, id: str) -> Any:
        record = next(Selection([id]).records(store), None)
        self.refuse_missing(store, [] if record else [id])
        return record
