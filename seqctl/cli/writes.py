"""The rules for a write by filter: show what it would touch, then ask."""

import sys
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import typer

from seqctl.cli import flags, output
from seqctl.errors import InvalidInputError, SeqctlError


class Write(NamedTuple):
    dry_run: bool
    yes: bool

    def confirm(self, what: str, preview: Iterable[output.Line], *, needs_all: bool = False) -> bool:
        """Whether to go ahead. `what` reads like "requeue 3 dead letters"."""
        output.say(*preview)
        if self.dry_run or self.yes:
            return not self.dry_run
        if not sys.stdin.isatty():
            answer = "--yes --all" if needs_all else "--yes"
            raise InvalidInputError(f"There is no terminal to ask on. Add {answer} to {what}, or --dry-run.")
        if not typer.confirm(f"{what[0].upper()}{what[1:]}?", err=True):
            raise SeqctlError("Not confirmed, so nothing changed.")
        return True


def write_flags(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> Write:
    return Write(dry_run, yes)


def report(text: str, **result: Any) -> None:
    """What a command did, as a sentence or as JSON."""
    if flags.given.json:
        output.show_json(result)
    else:
        output.show(output.wrapped(text))
