"""The entry point: finds the command, and turns errors into messages and exit codes."""

import gc
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer

from seqctl.cli import flags, output, streams
from seqctl.errors import SeqctlError
from seqctl.policy.text import keep_secret, printable, redact
from seqctl.version import __version__

# Each is a module of this package with a Typer app named `commands`, imported only when it is called.
COMMANDS = (
    "demo",
    "init",
    "worker",
    "status",
    "history",
    "running",
    "tail",
    "queues",
    "dead",
    "jobs",
    "types",
    "schedules",
    "health",
    "alerts",
    "serve",
    "backoff",
    "completion",
)

_URL_WITH_PASSWORD = re.compile(r"""(--[\w-]+=)?[\s'"]*[\w+:]+://[^:/@]*:(?P<password>.+)@""")


class _LazyGroup(flags.Group):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = typer.main.get_command(import_module(f"seqctl.cli.{cmd_name}").commands)
        command.name = cmd_name
        return command


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"seqctl {__version__}")
        raise typer.Exit


root = flags.new_app(cls=_LazyGroup, no_args_is_help=True)


@flags.callback(root)
def seqctl(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_show_version, help="Print the version.")
    ] = False,
    app: flags.AppFlag = None,
    concurrency: flags.ConcurrencyFlag = None,
) -> None:
    """A queue worker and operations CLI for Postgres, Redis and SQLite.

    Example:
      seqctl demo && cd seqctl-demo && seqctl status
    """
    flags.note(app=app, concurrency=concurrency)


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    flags.reset(arguments)
    for argument in arguments:  # an error may quote a misplaced DSN in a form that no longer looks like one
        if url := _URL_WITH_PASSWORD.match(argument):
            keep_secret(url["password"])
    try:
        code = typer.main.get_command(root).main(list(arguments), "seqctl", standalone_mode=False)
        return code if isinstance(code, int) else 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except typer.TyperException as error:
        return _usage_error(error)
    except streams.StdoutError:  # in the middle of an export, say; `main` gives the reason
        return 1
    except Exception as error:
        if flags.given.debug:
            import traceback

            output.say(*redact(traceback.format_exc()).splitlines())
        elif isinstance(error, SeqctlError):
            output.fail(str(error))
        else:
            output.fail(f"Unexpected {type(error).__name__}: {printable(str(error))}. --debug shows where.")
        return error.exit_code if isinstance(error, SeqctlError) else 1


def _usage_error(error: Any) -> int:
    context = getattr(error, "ctx", None)
    if type(error).__name__ == "NoArgsIsHelpError":
        print(error.format_message())
    else:
        output.fail(
            f"{printable(error.format_message())}\nSee: {context.command_path if context else 'seqctl'} --help"
        )
    return 2


def main() -> None:
    if os.getpid() == 1:
        from seqctl.worker.reaper import fork_under_reaper

        fork_under_reaper()
    stdout = streams.install()
    gc.set_threshold(10_000)  # imports and batches make many objects and few cycles
    code = run(sys.argv[1:])
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if stdout.error and stdout.error.errno not in streams.NO_READER:
        output.fail(
            f"Cannot write to stdout: {stdout.error.strerror}.\n"
            "The output is incomplete, but any change that the command made stands."
        )
        code = code or 1
    if flags.given.exit_hard:
        flags.given.before_exit()
        os._exit(code)
    gc.freeze()  # saves the interpreter a last collection of everything that was imported
    sys.exit(code)
