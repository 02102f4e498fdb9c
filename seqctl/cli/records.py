"""The commands that `dead` and `jobs` share: list, causes, export, import and remove."""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import typer

from seqctl.admin import export as exporting
from seqctl.admin import importing
from seqctl.admin.selection import Group, group_by_cause, parse_path
from seqctl.cli import changing, flags, inputs, output, views
from seqctl.cli.progress import run_batches
from seqctl.cli.selecting import Chosen, Kind, S
from seqctl.cli.writes import Write, report, write_flags
from seqctl.errors import InvalidInputError, NotFoundError
from seqctl.jobs.record import FINISHED
from seqctl.policy.text import plural
from seqctl.records import Record

LIST_LIMIT = 50


def add_shared_commands(commands: typer.Typer, kind: Kind[S]) -> None:
    gave_up = f"{kind.default_state or ''} {kind.noun}s".strip()
    words = {"group": kind.command, "nouns": f"{kind.noun}s", "gave_up": gave_up, "order": kind.list_order}
    selecting = flags.sharing(chosen=kind.select_flags)

    @flags.command(commands, "list", **words)
    @selecting
    def list_(chosen: Chosen) -> None:
        """List {nouns} {order}.

        Shows 50 unless --limit or --all is given.

        Example:
          seqctl {group} list --error timeout --since 2h
        """
        app, store = kind.open()
        limit = chosen.selection.limit or (None if chosen.all or chosen.selection.ids else LIST_LIMIT)
        records = kind.records(app, store, replace(chosen.selection, limit=limit and limit + 1))
        first = list(islice(records, 1))
        errors: list[NotFoundError] = []
        shown = islice(_until_missing(chain(first, records), errors), limit)
        if flags.given.json:
            output.show_json_array(record.as_json() for record in shown)
        elif first:
            output.show(kind.table(shown, store.now()))
        else:
            output.say(
                f"No {kind.noun} matches." if chosen.selection.filtered else f"There are no {kind.noun}s."
            )
        if errors:
            raise errors[0]
        if limit and next(records, None):
            output.hint(f"Only the first {limit:,} are shown. Add --limit N or --all for more.")

    @flags.command(commands, **words)
    @selecting
    def causes(
        chosen: Chosen,
        by: Annotated[
            str | None,
            typer.Option(metavar="PATH", help="Split each cause by this part of the payload: user.id."),
        ] = None,
    ) -> None:
        """Group {gave_up} by error.

        URLs, ids, addresses and durations are masked, and status codes kept. --cause takes the id shown.

        Example:
          seqctl {group} causes --since 1h
        """
        value_of = None if by is None else parse_path(by)
        app, store = kind.open()
        selection = kind.given_up(chosen.selection)
        if selection.state in FINISHED:
            raise InvalidInputError("A finished job keeps no error. Use --state failed, retrying or any.")
        selection = replace(selection, has_error=selection.state == "any")
        groups = group_by_cause(kind.records(app, store, selection), value_of)
        if flags.given.json:
            output.show_json_array(group.as_json() for group in groups)
        elif groups:
            shown = groups if chosen.all else groups[:LIST_LIMIT]
            output.show(_causes_by(by, shown, store.now()) if by else views.causes(shown, store.now()))
            if len(shown) < len(groups):
                output.hint(
                    f"Only the first {len(shown)} of {len(groups):,} causes are shown. Add --all for more."
                )
            output.hint(f"Next: seqctl {kind.command} list {_filters_for(groups[0], selection.state, by)}")
        else:
            state = chosen.selection.state
            nouns = gave_up if state in (None, "any") else f"{state} {kind.noun}s"
            output.say(f"No {nouns} match." if chosen.selection.filtered else f"There are no {nouns}.")

    @flags.command(commands, **words)
    @selecting
    def export(
        chosen: Chosen,
        file: Annotated[
            str, typer.Option("--output", "-o", metavar="F", help="A new file; - is stdout.")
        ] = "-",
    ) -> None:
        """Write {gave_up} as JSON Lines.

        A file gets its name only when it is whole. Import notices an export that was cut short.

        Example:
          seqctl {group} export --since 1d -o saved.jsonl
        """
        app, store = kind.open()
        records = kind.records(app, store, kind.given_up(chosen.selection))
        if file == "-":
            errors: list[NotFoundError] = []
            count = exporting.to_stream(store, _until_missing(records, errors), sys.stdout.buffer)
            output.hint(f"Exported {plural(count, kind.noun)}.")
            if errors:
                raise errors[0]
        else:
            count = len(exporting.to_file(store, records, Path(file)))
            report(f"Exported {plural(count, kind.noun)} to {file}.", exported=count, file=file)

    @flags.command(commands, "import", **words)
    def import_(
        file: Annotated[str, typer.Argument(metavar="F", help="An export; - is stdin.")],
        again: Annotated[
            bool, typer.Option("--again", help="Also add those that have gone, or were imported before.")
        ] = False,
        partial: Annotated[bool, typer.Option("--partial", help="Accept a file that was cut short.")] = False,
    ) -> None:
        """Restore an export, into this store or another.

        What `remove --export` took, or another store has, is added under new ids. What is still here takes the
        file's payload. What has gone since a plain export is skipped. Importing a file twice adds nothing.

        Example:
          seqctl {group} import saved.jsonl
        """
        _, store = kind.open()
        with (
            inputs.opened(file) as (stream, name),
            importing.prepare(store, stream, name, again=again, partial=partial) as (lines, lacks_end),
        ):
            rest = "Run it again for the rest: nothing is doubled."
            run_batches(
                "Import", lines.total, lines.run(), "A second --again adds these again." if again else rest
            )
        _report_import(lines.tally, kind.noun)
        if lacks_end:
            output.hint(f"{name} lacks the last line of its export: it was filtered, or cut short.")
        if not lines.total:
            output.hint(f"{name} is empty: its export matched nothing, or was cut short.")

    @flags.command(commands, **words)
    @flags.sharing(chosen=kind.select_flags, write=write_flags)
    def remove(
        chosen: Chosen,
        write: Write,
        export: Annotated[
            Path | None, typer.Option(metavar="F", help="First save them to this new file.")
        ] = None,
    ) -> None:
        """Delete {gave_up} for good.

        Example:
          seqctl {group} remove --error 'HTTP 410' --export gone.jsonl
        """
        changing.remove(kind, chosen, write, export)


def _causes_by(path: str, groups: Sequence[Group], now: int) -> Iterator[output.Line]:
    def cells(group: Group) -> list[output.Span]:
        value = ("(none)", output.DIM) if group.value is None else _as_typed(group.value)
        when = views.relative(group.last_at, now)
        return [(group.cause, output.COMMAND), value, f"{group.count:,}", when, group.pattern]

    headers = ["CAUSE", path, "COUNT", "LAST", "ERROR"]
    return output.table(headers, map(cells, groups), right=["COUNT"], cut=[path, "ERROR"])


def _as_typed(value: object) -> str:
    """A part of a payload as --where takes it."""
    is_plain = isinstance(value, str) and value[:1].isalnum() and value.isprintable()
    return str(value) if is_plain else json.dumps(value)


def _filters_for(group: Group, state: str | None, by: str | None) -> str:
    filters = ["--cause", group.cause] + ["--state", state or ""] * (state not in (None, "failed"))
    if by and group.value is not None:
        filters += ["--where", f"{by}={_as_typed(group.value)}"]
    return shlex.join(filters)


def _report_import(tally: importing.Tally, noun: str) -> None:
    text = f"Added {plural(tally.added, noun)}, updated {tally.updated:,}, skipped {tally.skipped:,}."
    report(text, added=tally.added, updated=tally.updated, skipped=tally.skipped)
    if tally.unchanged:
        output.hint(f"{tally.unchanged:,} still in the store: with that payload already, or running.")
    if tally.gone:
        output.hint(f"{tally.gone:,} gone since the export: done, retried, moved or removed.")
    if tally.imported_before:
        output.hint(f"{tally.imported_before:,} imported before.")
    if tally.gone or tally.imported_before:
        output.hint("To add those all the same, use --again.")


def _until_missing(records: Iterator[Record], errors: list[NotFoundError]) -> Iterator[Record]:
    """Lets a listing finish before an id that was not found is reported."""
    try:
        yield from records
    except NotFoundError as error:
        errors.append(error)
