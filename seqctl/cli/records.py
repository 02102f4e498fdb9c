"""The commands that `dead` and `jobs` share: list, causes, export, import and remove."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import typer

from seqctl.admin import transfer
from seqctl.admin.selection import group_by_cause
from seqctl.cli import changing, flags, inputs, output, views
from seqctl.cli.progress import progress
from seqctl.cli.selecting import Chosen, Kind
from seqctl.cli.writes import Write, report, write_flags
from seqctl.errors import NotFoundError
from seqctl.policy.text import plural
from seqctl.records import Record

LIST_LIMIT = 50


def add_shared_commands(commands: typer.Typer, kind: Kind) -> None:
    gave_up = f"{kind.default_state or ''} {kind.noun}s".strip()
    words = {"group": kind.command, "nouns": f"{kind.noun}s", "gave_up": gave_up}
    selecting = flags.sharing(chosen=kind.select_flags)

    @flags.command(commands, "list", **words)
    @selecting
    def list_(chosen: Chosen) -> None:
        """List {nouns} by id (on Redis, queue by queue, as they died).

        Shows 50 unless --limit or --all is given.

        Example:
          seqctl {group} list --error timeout --since 2h
        """
        app, shelf = kind.open()
        limit = chosen.selection.limit or (None if chosen.all or chosen.selection.ids else LIST_LIMIT)
        records = kind.records(app, shelf, replace(chosen.selection, limit=limit and limit + 1))
        first = list(islice(records, 1))
        errors: list[NotFoundError] = []
        shown = islice(_until_missing(chain(first, records), errors), limit)
        if flags.given.json:
            output.show_json_array(record.as_json() for record in shown)
        elif first:
            output.show(kind.table(shown, shelf.now()))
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
    def causes(chosen: Chosen) -> None:
        """Group {gave_up} by error.

        URLs, ids, addresses and durations are masked, and status codes kept. --cause takes the id shown.

        Example:
          seqctl {group} causes --since 1h
        """
        app, shelf = kind.open()
        groups = group_by_cause(kind.records(app, shelf, kind.given_up(chosen.selection)))
        if flags.given.json:
            output.show_json_array(group.as_json() for group in groups)
        elif groups:
            shown = groups if chosen.all else groups[:LIST_LIMIT]
            output.show(views.causes(shown, shelf.now()))
            if len(shown) < len(groups):
                output.hint(
                    f"Only the first {len(shown)} of {len(groups):,} causes are shown. Add --all for more."
                )
            output.hint(f"Next: seqctl {kind.command} list --cause {groups[0].cause}")
        else:
            nouns = f"{state} {kind.noun}s" if (state := chosen.selection.state) else gave_up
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

        Example:
          seqctl {group} export --since 1d -o saved.jsonl
        """
        app, shelf = kind.open()
        records = kind.records(app, shelf, kind.given_up(chosen.selection))
        if file == "-":
            output.hint(f"Exported {plural(len(transfer.export(records, sys.stdout.buffer)), kind.noun)}.")
        else:
            count = len(transfer.export_to(records, Path(file)))
            report(f"Exported {plural(count, kind.noun)} to {file}.", exported=count, file=file)

    @flags.command(commands, "import", **words)
    def import_(
        file: Annotated[str, typer.Argument(metavar="F", help="An export; - is stdin.")],
        again: Annotated[
            bool, typer.Option("--again", help="Also add those that were imported before.")
        ] = False,
    ) -> None:
        """Read back an export, into this store or another.

        Those still in the store take their edited payloads, and the rest are added under new ids. Importing
        a file twice adds nothing.

        Example:
          seqctl {group} import saved.jsonl
        """
        app, shelf = kind.open()
        if app.stores.messages_in_db:
            app.stores.database("Imports")
        importing = transfer.Import(shelf, again=again)
        with (
            inputs.checked_file(file, importing.parse) as (total, batches),
            progress(
                "Import",
                total,
                "With --again, a second run adds these again."
                if again
                else "Run it again for the rest: nothing is doubled.",
            ) as advance,
        ):
            for batch in batches:
                importing.store(batch)
                advance(len(batch))
            importing.finish()
        tally = importing.tally
        added = plural(tally["added"], kind.noun)
        report(f"Added {added}, updated {tally['updated']:,}, skipped {tally['skipped']:,}.", **tally)
        if others := tally["skipped"] - importing.seen_before:
            output.hint(f"{others:,} in the store: running, or with that payload. Nothing else is edited.")
        if importing.seen_before:
            output.hint(
                f"{importing.seen_before:,} imported before: here under new ids, or done or removed since. "
                "To edit those that are here, export them again. To add them all the same, use --again."
            )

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


def _until_missing(records: Iterator[Record], errors: list[NotFoundError]) -> Iterator[Record]:
    """Lets a listing finish before an id that was not found is reported."""
    try:
        yield from records
    except NotFoundError as error:
        errors.append(error)
