"""Flags, the environment and seqctl.toml, as one frozen Settings."""

import os
import stat
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from seqctl.db import dsn
from seqctl.errors import InvalidInputError, suggestion
from seqctl.policy import options
from seqctl.policy.options import Options
from seqctl.policy.text import keep_secret

FILE_NAME = "seqctl.toml"
UNNAMED = "default"  # the name of an app that has none
BACKENDS = ("postgres", "redis", "sqlite", "memory")
VARIABLES = {
    "db_dsn": "SEQ_DB_DSN",
    "backend": "SEQ_QUEUE",
    "redis_dsn": "SEQ_REDIS_DSN",
    "app": "SEQ_APP",
    "concurrency": "SEQ_CONCURRENCY",
    "db_pool": "SEQ_DB_POOL",
}
# Lists the variables that a worker set from its flags. In the processes that inherit them, they rank as flags.
SET_BY_FLAGS = "SEQ_SET_BY_FLAGS"
_TABLES = {"queues": options.QUEUE_TABLE, "types": options.TYPE_TABLE, "schedules": options.SCHEDULE_TABLE}
_MAX_FILE_BYTES = 1 << 20


class AppName(NamedTuple):
    """Who a worker says that it is."""

    name: str = UNNAMED
    former: str = UNNAMED
    loaded_from: str = ""  # its `module:attribute`, if the name is from seqctl.toml, which two apps may share

    @property
    def earlier(self) -> list[str]:
        """The names under which older versions of the app may have stored types and schedules."""
        return [] if self.name == UNNAMED else list(dict.fromkeys([self.former, UNNAMED]))


@dataclass(frozen=True)
class Settings:
    db_dsn: str | None = field(default=None, repr=False)
    backend: str | None = None
    redis_dsn: str | None = field(default=None, repr=False)
    app: str | None = None  # where to import it from
    name: str = UNNAMED  # the app's, under which its types and schedules are stored
    former_name: str = UNNAMED  # the name that seqctl.toml gives this app, if App(name=...) has replaced it
    concurrency: int | None = None
    db_pool: int = 10  # connections for row checks
    sequence_sweeps: bool = False
    open_sequence: bool = False  # it owns schema seq
    notify: bool = True  # whether an enqueue sends NOTIFY, which rules out two-phase commit
    queues: Mapping[str, Options] = field(default_factory=dict, repr=False)
    types: Mapping[str, Options] = field(default_factory=dict, repr=False)
    schedules: Mapping[str, Options] = field(default_factory=dict)
    network: Options = field(default_factory=dict, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    path: Path | None = None  # the seqctl.toml that was read
    overridden: frozenset[str] = frozenset()  # the names that a flag or variable set

    @property
    def app_name(self) -> AppName:
        is_from_file = self.name != UNNAMED and "name" not in self.overridden
        return AppName(self.name, self.former_name, (self.app or "") if is_from_file else "")

    def database_name(self) -> str:
        return dsn.store_name(self.db_dsn) if self.db_dsn else ""

    def store_name(self) -> str:
        """Where work is kept, without secrets. Empty if nothing is set."""
        redis = dsn.store_name(self.redis_dsn) if self.redis_dsn and self.backend == "redis" else ""
        return " and ".join(filter(None, [self.database_name(), redis]))

    def concurrency_of(self, queue: str, default: int, declared: int | None = None) -> int:
        """A consumer's own number beats the general one, which may have been raised for other queues."""
        table = None if "concurrency" in self.overridden else self.queues.get(queue, {}).get("concurrency")
        return table or declared or self.concurrency or default


def settings_path(config: str | Path | None) -> Path | None:
    """The file that the flag or the variable names."""
    if config == "":
        raise InvalidInputError("--config is empty. Name a file, or leave it out.")
    named = config or os.environ.get("SEQ_CONFIG")
    return Path(named) if named else None


def load_settings(config: str | Path | None = None, *, must_exist: bool = True, **flags: Any) -> Settings:
    """Each setting from its flag, else its variable, else seqctl.toml. `must_exist` is about a file that is named."""
    named = settings_path(config)
    path = Path(named or FILE_NAME).absolute()
    found = bool(named and must_exist) or path.exists()
    values = _read(path) if found else {}
    given = {}
    for name, variable in VARIABLES.items():
        if flags.get(name) is not None:
            given[name] = options.check(name, flags[name])
        elif text := os.environ.get(variable, "").strip():
            number = name in ("concurrency", "db_pool") and text.isdecimal() and len(text) < 10
            given[name] = options.check(name, int(text) if number else text, f" ({variable})")
    if flags.get("name") is not None:
        given["name"] = options.check("name", flags["name"])
    for source in (values, given):
        if "backend" in source:
            source["backend"] = _backend(source["backend"])
    if named:
        inherited = os.environ.get(SET_BY_FLAGS, "").split()
        flagged = {name for name in given if flags.get(name) is not None or VARIABLES[name] in inherited}
        _refuse_two_stores(named, values, given, flagged)
    # A file that names another app has its name for that one.
    is_for_this_app = "app" not in values or given.get("app") in (None, values["app"])
    if is_for_this_app and "name" in values and given.get("name") not in (None, values["name"]):
        values["former_name"] = values["name"]
    values |= given
    for name in ("admin_key", "admin_token"):
        values[name] = os.environ.get(f"SEQ_{name.upper()}", "").strip() or None
        keep_secret(values[name])
    return Settings(**values, path=path if found else None, overridden=frozenset(given))


def _refuse_two_stores(path: Path, in_file: Options, given: Options, flagged: set[str]) -> None:
    """Whoever names a file means its store. If a variable won, a purge meant for staging could hit production."""
    from_variables = {name: value for name, value in given.items() if name not in flagged}
    kind = dsn.kind_of(in_file.get("db_dsn", ""))
    names = ["db_dsn", "backend"]
    if (given.get("backend") or in_file.get("backend")) == "redis":
        names.append("redis_dsn")
    differing = [
        name
        for name in names
        if name in in_file and name in from_variables and not _same(name, in_file[name], from_variables[name])
    ]
    # A file that names only a database keeps its messages there, unless the environment names that database too.
    only_a_database = kind and not in_file.keys() & {"backend", "redis_dsn"}
    if only_a_database and from_variables.get("backend") == "redis" and "db_dsn" not in given:
        differing.append("backend")
    if not differing:
        return
    stores = [
        Settings(source.get("db_dsn"), source.get("backend", "redis"), source.get("redis_dsn")).store_name()
        or source["backend"]
        for source in (in_file, from_variables)
    ]
    for index, source in enumerate((in_file, from_variables)):
        if "backend" in differing and "backend" in source:
            stores[index] += f" (backend {source['backend']})"
    raise InvalidInputError(
        f"{path} and the environment name different stores:\n"
        f"  the file:         {stores[0]}\n"
        f"  the environment:  {stores[1]}\n"
        f"To use the file's, run: unset {' '.join(VARIABLES[name] for name in differing)}\n"
        "To use the other, pass --db (and --backend, --redis), or name no file."
    )


def _same(name: str, one: str, other: str) -> bool:
    return one == other or (name != "backend" and dsn.store_name(one) == dsn.store_name(other))


def _backend(name: str) -> str:
    if name.lower() not in BACKENDS:
        shown = "a DSN" if ":" in name or "=" in name else repr(name[:40])
        raise InvalidInputError(
            f"The backend (SEQ_QUEUE) is one of {', '.join(BACKENDS)}, not {shown}."
            + suggestion(name, BACKENDS)
        )
    return name.lower()


def _document(path: Path) -> dict[str, Any]:
    try:
        status = path.stat()
        # Reading a pipe or device may never end.
        if not stat.S_ISREG(status.st_mode) and str(path) != os.devnull:
            raise InvalidInputError(f"{path} is a folder, pipe or device. Name a TOML file.")
        if status.st_size > _MAX_FILE_BYTES:
            raise InvalidInputError(f"{path} is over the limit of 1 MiB. Is it the right file?")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 with no byte order mark decodes, but is half NUL
        raise InvalidInputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}.") from None


def _read(path: Path) -> dict[str, Any]:
    document = _document(path)
    sections = {name: document.pop(name) for name in (*_TABLES, "network") if name in document}
    known = (*VARIABLES, "name", "sequence_sweeps", "open_sequence", "notify", *_TABLES, "network")
    values = options.check_all(document, known, f" in {path.name}")
    if "network" in sections:
        values["network"] = _table(sections.pop("network"), ("probe", "every_ms"), "network", path)
    for section, tables in sections.items():
        if not isinstance(tables, dict):
            raise InvalidInputError(f"Write {section} in {path.name} as tables: [{section}.NAME].")
        for name in tables:
            options.check("queue" if section == "queues" else "name", name, f" in [{section}]")
        values[section] = {
            name: _table(table, _TABLES[section], f"{section}.{name}", path) for name, table in tables.items()
        }
    # A SQLite path is relative to the file that names it, so --config finds the same store from anywhere.
    scheme, _, file = values.get("db_dsn", "").partition(":///")
    if scheme.lower() == "sqlite" and file and not file.startswith((":", "~")):
        values["db_dsn"] = f"sqlite:///{path.parent / file}"
    return values


def _table(table: Any, allowed: Collection[str], title: str, path: Path) -> Options:
    if not isinstance(table, dict):
        raise InvalidInputError(f"{title} in {path.name} must be a table: write [{title}].")
    for key, value in table.items():
        if isinstance(value, dict) and key not in allowed and "." in title:
            section, _, name = title.partition(".")
            raise InvalidInputError(f'A name with a dot needs quotes: write [{section}."{name}.{key}"].')
    return options.check_all(table, allowed, f" in [{title}] of {path.name}")
