"""seqctl init"""

from dataclasses import replace
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import tomli_w
import typer

from seqctl.cli import flags, output
from seqctl.cli.app_store import name_in_source, refuse_other_store
from seqctl.db import dsn, schema
from seqctl.errors import InvalidInputError, MissingTablesError
from seqctl.handlers.loading import split_spec
from seqctl.settings import FILE_NAME, VARIABLES, Settings, load_settings, settings_path
from seqctl.stores import AWAITED, Stores

commands = flags.new_app()

EMBEDDED_DSN = "sqlite:///seqctl.db"
_COMMON_FOLDERS = (
    "app",
    "backend",
    "code",
    "config",
    "current",
    "etc",
    "project",
    "root",
    "seqctl",
    "src",
    "srv",
    "workspace",
)


def template(name: str) -> str:
    return files("seqctl.cli").joinpath("templates", f"{name}.txt").read_text()


def write_new(path: Path, text: str) -> bool:
    """Returns False, and writes nothing, if the file exists."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if path.exists():
            return False
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}.") from None
    return True


@flags.command(commands)
def init(
    app: Annotated[str | None, typer.Option(metavar="A", help="module:attribute; written if absent.")] = None,
    sql: Annotated[bool, typer.Option("--sql", help="Only print the SQL that it would run.")] = False,
) -> None:
    """Write seqctl.toml, and create or upgrade the tables.

    With no store set, it makes an embedded SQLite one. It names the app after its folder. It overwrites no file,
    and writes no password.
    Stop the workers of 0.1.0 before an upgrade.

    Example:
      seqctl init --app tasks:app
    """
    flags.note(app=app)
    given = dict(flags.given.settings)
    app = given.get("app")
    config = given.pop("config", None)
    path = settings_path(config) or Path(FILE_NAME)
    settings = load_settings(config, must_exist=False, **given)
    if sql:
        if settings.db_dsn:
            refuse_other_store(settings, flags.given.settings)
        _print_sql(settings)
        return
    starter = _starter(app) if app else None
    saved = {
        name: value for name, value in given.items() if not (name.endswith("_dsn") and _has_password(value))
    }
    if dsn.kind_of(saved.get("db_dsn", "")) == "sqlite" and path.absolute().parent != Path.cwd():
        # Save the absolute path, since a relative one would be read from the settings file's folder.
        saved["db_dsn"] = f"sqlite:///{dsn.sqlite_path(saved['db_dsn'])}"
    if not (settings.db_dsn or settings.backend or settings.redis_dsn):
        if path.exists():
            raise InvalidInputError(
                f'{path} names no store. Add db_dsn = "{EMBEDDED_DSN}" to it, or set SEQ_DB_DSN.'
            )
        saved["db_dsn"] = EMBEDDED_DSN
        settings = replace(settings, db_dsn=f"sqlite:///{path.absolute().parent / 'seqctl.db'}")
    is_new = starter is not None and not starter[0].exists()
    refuse_other_store(settings, flags.given.settings, may_import=not is_new)
    if name := name_in_source(settings) or _project_name(path.absolute().parent):
        saved = {"name": name, **saved}
    stores = Stores(settings)
    flags.announce(stores)
    changed = stores.prepare(upgrade=True)
    written = [str(path)] * write_new(path, tomli_w.dumps(saved))
    if starter and write_new(*starter):
        written.append(str(starter[0]))
    if flags.given.json:
        output.show_json({"store": stores.label, "written": written, "migrated": changed})
        return
    tables = "Created or upgraded the tables." if changed else "The tables are up to date."
    output.show([*(f"Wrote {name}." for name in written), *[tables] * bool(stores.db)])
    if stores.awaits_open_sequence():
        output.hint(AWAITED)
    for unsaved in given.keys() - saved.keys():
        output.hint(f"The DSN has a password, so it is not saved. Export it as {VARIABLES[unsaved]}.")
    if str(path) in written and not name:
        output.hint(f'Add name = "..." to {path}, so that this app is told apart from others in its store.')
    if str(path) not in written and given:
        output.hint(f"{path} exists, so it is unchanged. Edit it to keep these flags.")
    first = 'seqctl jobs add hello \'{"name": "world"}\', then ' * bool(
        starter and str(starter[0]) in written
    )
    output.hint(f"Next: {first}seqctl worker" if settings.app else "Next: seqctl worker --help")


def _project_name(folder: Path) -> str | None:
    """The folder's name, unless unrelated apps would share it, or one app would get another with each release."""
    name = folder.name
    is_own = name.lower() not in _COMMON_FOLDERS and any(map(str.isalpha, name)) and name.isprintable()
    return name[:128] if is_own else None


def _has_password(text: str) -> bool:
    kind = dsn.kind_of(text)
    if kind is None:
        raise InvalidInputError("A DSN starts with postgresql://, sqlite:/// or redis://.")
    if kind == "postgres":
        return any("password" in name for name in dsn.postgres_params(text))
    return kind == "redis" and ("password" in text or bool(dsn.split_url(text, "Redis")[1]))


def _starter(spec: str) -> tuple[Path, str] | None:
    """A module to start from, unless one of that name exists."""
    module, attribute = split_spec(spec)
    parts = module.split(".")
    path = Path(*parts)
    if path.is_dir() or (not Path(parts[0]).exists() and find_spec(parts[0])):
        return None
    return path.with_suffix(".py"), template("starter").replace("APP", attribute)


def _print_sql(settings: Settings) -> None:
    """What this database lacks; everything, for Postgres, when no store is set."""
    dialect: Any = "postgres"
    layout, messages = schema.Layout(), True
    if settings.db_dsn:
        stores = Stores(settings)
        assert stores.db is not None
        flags.announce(stores)
        dialect, messages = stores.db.dialect, stores.makes_message_tables
        try:
            layout = schema.inspect(stores.db)
        except MissingTablesError:
            output.hint("The file does not exist yet.")
    statements = [f"{query.sql};" for query in schema.statements(dialect, layout, messages=messages)]
    if flags.given.json:
        output.show_json_array(statements)
    else:
        print(
            "\n\n".join(["begin;", *statements, "commit;"]) if statements else "-- The tables are up to date."
        )
