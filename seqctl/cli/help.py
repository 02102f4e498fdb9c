"""Help in plain words. Typer's own shows Python's types, as in `ID <list[str]>`, and ranges as `[x>=1]`."""

import re
from typing import Any

from typer.core import TyperCommand

_TYPE = re.compile(r" <.*>(\.\.\.)?$")
_RANGES = {r"(\d+)<=x<=(\d+)\]$": r"\1 to \2]", r"x>=(\d+)\]$": r"\1 or more]"}


def _in_plain_words(parameter: Any, ctx: Any) -> tuple[str, str] | None:
    if (record := parameter.get_help_record(ctx)) is None:
        return None
    name, text = record
    for pattern, replacement in _RANGES.items():
        text = re.sub(pattern, replacement, text)
    return _TYPE.sub("", name) + "..." * (parameter.nargs == -1), text


class PlainCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind, title in (("argument", "Arguments"), ("option", "Options")):
            of_kind = (parameter for parameter in self.get_params(ctx) if parameter.param_type_name == kind)
            if records := [record for parameter in of_kind if (record := _in_plain_words(parameter, ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)
