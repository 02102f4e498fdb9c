"""The global flags, and declaring commands so that they all take them."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from seqctl.cli import output, streams
from seqctl.cli.help import PlainCommand
from seqctl.cli.invocation import Given
from seqctl.cli.invocation import given as given
from seqctl.errors import InvalidInputError, UnreachableError, suggestion

if TYPE_CHECKING:
    from seqctl.app import App
    from seqctl.messages.driver import Driver
    from seqctl.settings import Settings
    from seqctl.stores import Stores

_MAX_DIGITS = 15
# The nearest name would mislead: whoever types `workers` wants to see them, and `worker` starts one.
_ELSEWHERE = {"help": "--help", "workers": "queues workers", "stats": "queues stats"}

Command = Callable[..., Any]
AppFlag = Annotated[str | None, typer.Option(metavar="A", help="Your App, as module:attribute (SEQ_APP).")]
OfAppFlag = Annotated[str | None, typer.Option(metavar="APP", help="The app's name, if several have one.")]
ConcurrencyFlag = Annotated[
    int | None, typer.Option(metavar="N", help="Handlers at once, per queue (SEQ_CONCURRENCY).")
]


def reset(arguments: Sequence[str]) -> None:
    vars(given).update(vars(Given(arguments)))


def note(**values: Any) -> None:
    """Take in the settings that flags gave."""
    given.settings |= {name: value for name, value in values.items() if value is not None}


def _global_flags(
    db: Annotated[
        str | None, typer.Option(metavar="DSN", help="Postgres or SQLite database (SEQ_DB_DSN).")
    ] = None,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where messages live (SEQ_QUEUE).")
    ] = None,
    redis: Annotated[str | None, typer.Option(metavar="DSN", help="Redis server (SEQ_REDIS_DSN).")] = None,
    config: Annotated[str | None, typer.Option(metavar="FILE", help="Settings file (SEQ_CONFIG).")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Print tracebacks.")] = False,
) -> None:
    note(db_dsn=db, backend=backend, redis_dsn=redis, config=config)
    if config is not None:  # run by a handler: the worker's flags were not meant to override this file
        from seqctl.settings import SET_BY_FLAGS

        os.environ.pop(SET_BY_FLAGS, None)
    given.json |= json
    given.debug |= debug


GLOBAL_FLAGS = tuple(inspect.signature(_global_flags).parameters)


def _refuse_huge_numbers(arguments: dict[str, Any]) -> None:
    """Python's integers have no limit, but those of the stores and of its own C functions do."""
    for name, value in arguments.items():
        if isinstance(value, int) and abs(value) >= 10**_MAX_DIGITS:
            raise InvalidInputError(
                f"--{name.replace('_', '-')} takes a number of at most {_MAX_DIGITS} digits."
            )


def sharing(**groups: Command) -> Callable[[Command], Command]:
    """Give a command the parameters of other functions. Each one's result becomes the argument of its name."""

    def decorate(function: Command) -> Command:
        own = inspect.signature(function).parameters
        shared = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @wraps(function)
        def command(**arguments: Any) -> Any:
            _refuse_huge_numbers(arguments)
            results = {name: groups[name](**{p: arguments.pop(p) for p in shared[name]}) for name in groups}
            return function(**arguments, **{name: result for name, result in results.items() if name in own})

        names = [*own, *(name for name in groups if name not in own)]
        parameters = [p for name in names for p in (shared[name].values() if name in shared else [own[name]])]
        command.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        del command.__wrapped__
        return command

    return decorate


class Group(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in (known := self.list_commands(ctx)):
            if ctx.parent is None and args[0] in _ELSEWHERE:
                advice = f" See: seqctl {_ELSEWHERE[args[0]]}"
            else:
                advice = suggestion(args[0], known) or f" See: {ctx.command_path} --help"
            raise InvalidInputError(f"There is no command {args[0]!r}.{advice}")
        return super().resolve_command(ctx, args)


def new_app(cls: type[Group] = Group, **options: Any) -> typer.Typer:
    return typer.Typer(
        cls=cls,
        add_completion=False,
        rich_markup_mode=None,  # plain help: nothing in it is read as markup, and piped it has no boxes
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        **options,
    )


def _declare(
    register: Callable[..., Callable[[Command], Command]], function: Command, **words: str
) -> Command:
    @wraps(function)
    def guarded(**arguments: Any) -> Any:
        try:
            function(**arguments)
            if not sys.stdout.closed:  # a handler can close it
                sys.stdout.flush()
        except BrokenPipeError:  # in the middle of an export, which must not pass for a whole one
            streams.discard(sys.stdout.fileno())
            raise typer.Exit(1) from None

    text, _, example = inspect.cleandoc(function.__doc__ or "").format(**words).partition("Example:")
    summary = text.partition("\n\n")[0]
    register(help=text.strip(), short_help=summary, epilog=f"\b\nExample:{example}")(
        sharing(_=_global_flags)(guarded)
    )
    return function


def command(app: typer.Typer, name: str | None = None, **words: str) -> Callable[[Command], Command]:
    """Declare a command. Its docstring is its help, with `words` filled in, and ends with an example."""
    return lambda function: _declare(partial(app.command, name, cls=PlainCommand), function, **words)


def callback(app: typer.Typer) -> Callable[[Command], Command]:
    return lambda function: _declare(app.callback, function)


def settings() -> "Settings":
    from seqctl.settings import load_settings

    return load_settings(**given.settings)


def announce(stores: "Stores") -> None:
    for line in (f"Store: {stores.label}", *stores.caveats):
        output.hint(line)


def connect(*, messages: bool = False, reachable: bool = True) -> "App":
    """An app with no handlers, on the store that the settings name. Says which store that is."""
    from seqctl.app import App
    from seqctl.cli.app_store import name_in_source, refuse_other_store

    app = App()
    app.configure(**given.settings)
    app.configure(name=name_in_source(app.settings))
    refuse_other_store(app.settings, given.settings)
    if app.stores.messages_are_private and (messages or not app.settings.db_dsn):
        raise InvalidInputError(
            "With SEQ_QUEUE=memory the queues are inside the worker's process, where no command can see them.\n"
            "Use app.driver there, or switch to a store with: unset SEQ_QUEUE; seqctl init"
        )
    announce(app.stores)
    given.db_dsn = app.settings.db_dsn
    try:
        app.stores.layout()
    except UnreachableError:
        if reachable:
            raise
    return app


def driver() -> "Driver":
    return connect(messages=True).driver
