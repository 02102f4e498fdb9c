"""The files that are made from the parser: the completions and the command reference."""

from pathlib import Path

from seqctl.cli.completion import FILE_NAMES, script, walk
from seqctl.cli.flags import GLOBAL_FLAGS

CHECKOUT = Path(__file__).resolve().parent.parent

_INTRODUCTION = """# Commands

`make docs` makes this page from the parser.

Data goes to stdout; prompts, progress and hints go to stderr. Piped output has no colour and is never cut or
wrapped. With `--json`, a list is one array, times are ISO 8601 in UTC, and ids are strings.

Durations carry a unit: `500ms`, `90s`, `1h30m`, `7d`. A time without a zone is in UTC.

A write by id just happens. A write by filter shows the count and a sample, then asks; with no terminal it needs
`--yes` or `--dry-run`, and with no filter at all `--yes` also needs `--all`. It acts only on what it previewed.

| Exit code | Meaning |
|---|---|
| 0 | Done |
| 1 | Failed, not found, or a threshold crossed |
| 2 | Bad usage, input or settings |
| 3 | The store is unreachable |
| 130 | Interrupted |

## Global flags

They work before or after the command.
"""


def _flags(options):
    rows = []
    for option in options:
        value = "" if option.is_flag else f" {option.metavar}"
        default = f" Default: `{option.default}`." if option.default not in (None, False) else ""
        rows.append(
            f"| `{', '.join((*option.opts, *option.secondary_opts))}{value}` | {option.help}{default} |"
        )
    return ["| Flag | Meaning |", "|---|---|", *rows, ""] if rows else []


def _commands():
    root, *nodes = walk()
    lines = [_INTRODUCTION, *_flags(root.command.params)]
    for node in nodes:
        command = node.command
        if hasattr(command, "list_commands"):
            continue
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        usage = [(p.metavar if p.required else f"[{p.metavar}]") + "..." * (p.nargs == -1) for p in arguments]
        example = [line.strip() for line in command.epilog.splitlines()[2:]]
        lines += [f"## `{' '.join([node.path, *usage])}`", "", command.help, "", "```sh", *example, "```", ""]
        lines += _flags(p for p in command.params if p not in arguments and p.name not in GLOBAL_FLAGS)
    return "\n".join(lines)


def generated_files():
    completions = {CHECKOUT / "completions" / name: script(shell) for shell, name in FILE_NAMES.items()}
    return completions | {CHECKOUT / "docs" / "commands.md": _commands()}
