"""Where a worker's app comes from, so that a new interpreter can import it again."""

import ast
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from importlib import import_module
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from seqctl.client import Client
from seqctl.errors import InvalidInputError
from seqctl.handlers.loading import split_spec
from seqctl.settings import Settings
from seqctl.version import __version__
from seqctl.work.handler import Handler
from seqctl.worker.options import WorkerOptions

# What a script's `__name__` is in a child. multiprocessing uses the same, so code that allows for it works here too.
SCRIPT_ALIAS = "__mp_main__"
_GUARD = 'Put the code that enqueues and starts the worker under `if __name__ == "__main__":`.'


class NoChildError(InvalidInputError):
    """No child process can be made. The message gives the cause and the fix."""


class Host(Protocol):
    """What a child needs of an `App`."""

    @property
    def client(self) -> Client: ...

    def use(self, settings: Settings) -> Callable[[], None]: ...

    def close(self) -> None: ...


class Script(NamedTuple):
    path: str
    package: str | None  # for one that was run with `python -m`


class Origin(NamedTuple):
    version: str  # of seqctl
    argv: list[str]
    script: Script | None  # the program's `__main__`, if the app needs it
    modules: list[str]  # to import, in this order
    app_at: tuple[str, str] | None  # module and attribute; None if all its work is declared in settings
    settings: Settings
    options: dict[str, Any]  # the worker's, which select its handlers


def is_under_test(client: Client) -> bool:
    """Whether it is a `Harness`'s. A test's handlers run in the test's process, where its mocks are."""
    return bool(client.stores.db and client.stores.db.clock)


def find_origin(app: Host, client: Client, options: WorkerOptions) -> Origin:
    """Raises NoChildError if the app cannot be imported again."""
    if client.stores.messages_are_private:
        raise NoChildError(
            "With SEQ_QUEUE=memory, what a child sends would be lost. Keep messages in Postgres, SQLite or Redis."
        )
    if is_under_test(client):
        raise NoChildError("A child would not follow the test's clock.")
    loaded = sys.modules.copy()
    homes = {getattr(function, "__module__", None) for function in _functions(client)}
    app_at = _find_global(app, loaded) if homes else None
    if app_at:
        homes.add(app_at[0])
    if app_at and client.settings.app:
        homes.add(split_spec(client.settings.app)[0])
    # A module moves to the end of sys.modules once it has been imported, so the outermost import comes last.
    modules = [name for name in reversed(loaded) if name in homes and name != "__main__"]
    script = _script(loaded["__main__"]) if "__main__" in homes else None
    if script:
        sys.modules.setdefault(SCRIPT_ALIAS, loaded["__main__"])  # to unpickle the script's own classes
    given = {f.name: getattr(options, f.name) for f in fields(options) if f.name not in ("log", "supervisor")}
    return Origin(__version__, sys.argv, script, modules, app_at, client.settings, given)


def missing_handler(
    handlers: Iterable[Handler], in_child: Collection[tuple[str, str]]
) -> NoChildError | None:
    for handler in handlers:
        if (handler.kind.name, handler.name) not in in_child:
            return NoChildError(
                f"A child imports the app, and that does not declare {handler.name!r}. "
                "Declare it in code that runs on import."
            )
    return None


def _functions(client: Client) -> Iterator[object]:
    """All the user's code that the app has registered."""
    registry = client.registry
    yield from (function.call for function in registry.jobs.values())
    yield from (consumer.function.call for consumer in registry.consumers.values())
    yield from (s.action.call for s in registry.schedules.values() if hasattr(s.action, "call"))
    yield from chain.from_iterable(client.stores.events.listeners.values())


def _find_global(app: object, modules: dict[str, ModuleType]) -> tuple[str, str]:
    """The first module to have the app as a global variable, with the script as the last resort."""
    for name in sorted(modules, key=lambda name: name == "__main__"):
        if name != SCRIPT_ALIAS and issubclass(type(modules[name]), ModuleType):
            # Not vars(), which would make a lazy module load.
            for attribute, value in object.__getattribute__(modules[name], "__dict__").copy().items():
                if value is app:
                    return name, attribute
    raise NoChildError(
        "A child must import the app, and no module has it as a global variable. "
        "Create the app and its handlers at the top level of a module."
    )


def _script(main: ModuleType) -> Script:
    path = getattr(main, "__file__", None) or ""
    try:
        tree = ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        raise NoChildError(
            "A child must import the app, and its code is not in a file. Move it to a module or a script."
        ) from None
    tests = (ast.unparse(node.test) for node in tree.body if isinstance(node, ast.If))
    if not any("__name__" in test and "'__main__'" in test for test in tests):
        raise NoChildError(
            f"A child must import {Path(path).name}, which would run all of it again. {_GUARD}"
        )
    return Script(os.path.abspath(path), main.__package__)


class _Importing:
    """True while a template or child imports the app."""

    now = False


def refuse_worker_on_import() -> None:
    """A worker that started while a child imports its app would make children of its own, without end."""
    if _Importing.now:
        raise NoChildError(f"Importing the app starts a worker. {_GUARD}")


def load_origin(pickled: bytes) -> tuple[Host, Origin]:
    """In a new interpreter: import the app, and point it at the worker's stores."""
    origin: Origin = pickle.loads(pickled)
    if origin.version != __version__:  # the two might misread each other, and blame the work for it
        raise NoChildError(f"seqctl {__version__} has been installed since this worker started. Restart it.")
    sys.argv[:] = origin.argv
    _Importing.now = True
    try:
        if origin.script:
            _import_script(origin.script)
        for name in origin.modules:
            import_module(name)
    finally:
        _Importing.now = False
    app: Host | None = None
    if origin.app_at is None:
        app = import_module("seqctl").App()
    else:
        with suppress(AttributeError):
            app = getattr(sys.modules[origin.app_at[0]], origin.app_at[1])
    if app is None:
        raise NoChildError("Importing the app's module does not create it. Create it at the top level.")
    app.close()
    app.use(origin.settings)
    return app, origin


def _import_script(script: Script) -> None:
    module = sys.modules["__main__"] = sys.modules[SCRIPT_ALIAS] = ModuleType(SCRIPT_ALIAS)
    module.__file__, module.__package__ = script
    exec(compile(Path(script.path).read_bytes(), script.path, "exec"), vars(module))
