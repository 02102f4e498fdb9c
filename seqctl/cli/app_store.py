"""Refusing to act on one store when the user's `App(...)` names another, and taking the name that it gives.

Most commands do not import the app, which may be slow or broken just when they are needed. So the arguments of its
`App(...)` are read from its source.
"""

import ast
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from seqctl.app import App
from seqctl.cli import output
from seqctl.errors import InvalidInputError, SeqctlError
from seqctl.handlers.loading import load_attribute, split_spec
from seqctl.settings import Settings, load_settings

_POSITIONAL = ("db_dsn", "backend", "redis_dsn")
_NAMES_A_STORE = (*_POSITIONAL, "config")
_GETENV = ("os.getenv", "getenv", "os.environ.get", "environ.get")


class _ComputedError(Exception):
    """Only running the app would give this value."""


def refuse_other_store(settings: Settings, flags: Mapping[str, Any], *, may_import: bool = False) -> None:
    """Raise if a worker with these flags would not use the store in `settings`."""
    if not settings.app:
        return
    try:
        arguments = _arguments(settings, _NAMES_A_STORE)
    except InvalidInputError:  # a malformed name stops the worker, but need not stop a look at the store
        return
    except _ComputedError:
        if not may_import and "db_dsn" not in flags:
            output.hint(f"{settings.app} computes its store. Check that it is this one.")
        arguments = None
    if arguments:
        refuse_mismatch(settings, load_settings(**{**arguments, **flags}, must_exist=False))
    elif arguments is None and may_import and (app := _imported(settings)):
        app.configure(**{name: value for name, value in flags.items() if name in _POSITIONAL})
        refuse_mismatch(settings, app.settings)


def name_in_source(settings: Settings) -> str | None:
    """The `name` that `App(...)` is given, if its source shows that. Workers use it, so commands must too."""
    with suppress(InvalidInputError, _ComputedError):
        return ((settings.app and _arguments(settings, ["name"])) or {}).get("name")
    return None


def refuse_mismatch(settings: Settings, of_app: Settings) -> None:
    if is_another_store(settings, of_app):
        raise InvalidInputError(
            f"{settings.app} and the settings name different stores:\n"
            f"  App(...):  {of_app.store_name()}\n"
            f"  settings:  {settings.store_name() or 'none'}\n"
            "Name the store only in SEQ_DB_DSN or seqctl.toml, and call App() without it.\n"
            "To choose for one command, pass --db (and --backend, --redis)."
        )


def is_another_store(settings: Settings, of_app: Settings) -> bool:
    """Messages in memory are in no store, so then only the databases are compared."""
    if of_app.backend == "memory":
        return bool(of_app.db_dsn) and of_app.database_name() != settings.database_name()
    return of_app.store_name() not in ("", settings.store_name())


def _imported(settings: Settings) -> App | None:
    try:
        with redirect_stdout(sys.stderr):
            app = load_attribute(settings.app or "", settings.path and settings.path.parent)
    except SeqctlError as error:
        output.hint(f"Could not check which store {settings.app} uses. {error}")
        return None
    return app if isinstance(app, App) else None


def _arguments(settings: Settings, wanted: Sequence[str]) -> dict[str, Any] | None:
    """These arguments of `attribute = App(...)`. None if the source has no such line."""
    module, attribute = split_spec(settings.app or "")
    path = Path(*module.split("."))
    folders = [Path.cwd(), *([settings.path.parent] if settings.path else [])]
    for file in (folder / name for folder in folders for name in (f"{path}.py", path / "__init__.py")):
        with suppress(OSError, SyntaxError, ValueError, RecursionError):
            names = _assignments(ast.parse(file.read_bytes()))
            call = names.get(attribute)
            if not (isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] == "App"):
                return None
            nodes = dict(zip(_POSITIONAL, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
            if None in nodes:  # **options
                raise _ComputedError
            values = {name: _value(nodes[name], names) for name in wanted if name in nodes}
            return {name: value for name, value in values.items() if value is not None}
    return None


def _assignments(module: ast.Module) -> dict[str, ast.expr]:
    """The names that are assigned at the top of a module, and nowhere else."""
    stored = [n.id for n in ast.walk(module) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    found = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if stored.count(name) == 1:
                    found[name] = value
    return found


def _value(node: ast.expr, names: Mapping[str, ast.expr]) -> str | None:
    """A literal, a constant of the module, or a variable that is set in the environment."""
    match node:
        case ast.Constant(str() | None as value):
            return value
        case ast.Name(name) if name in names:
            return _value(names[name], names)
        case ast.Subscript(mapping, key) if ast.unparse(mapping) in ("os.environ", "environ"):
            return _variable(_value(key, names))
        case ast.Call(function, [key, *_]) if ast.unparse(function) in _GETENV:
            return _variable(_value(key, names))
    raise _ComputedError


def _variable(name: str | None) -> str:
    if not (name and os.environ.get(name)):  # the app may set it itself, as from a .env file
        raise _ComputedError
    return os.environ[name]
