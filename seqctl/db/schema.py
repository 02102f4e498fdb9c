"""Which of our tables a database has, and creating or upgrading them."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.db.queries import Dialect, Query, Rows, Statement, load_queries, split_script
from seqctl.errors import InvalidInputError, LockedError, MissingTablesError, StoreError
from seqctl.policy.text import printable
from seqctl.version import __version__

_FOLDER = Path(__file__).parent / "migrations"
# Each version has a folder, whose files run in the order of their names.
VERSION = len(list(_FOLDER.glob("[0-9]*")))
# A seqctl whose VERSION is at least this may use a store that we made. Raise it only for a migration that
# older versions cannot work beside.
OLDEST_COMPATIBLE = 2
MIGRATION = "migration"  # the name of every statement that may take as long as it needs
_V1_LOST_AFTER_US = 5_000_000  # how long 0.1.0 counts a silent worker as live
_MAX_WORKERS_NAMED = 10


class Layout(NamedTuple):
    version: int = 0  # of schema seqctl; 0 when it is absent or forbidden
    messages: bool = False  # seq.queue_messages and seq.queue_dead
    job_locks: bool = False  # open-sequence's scheduler
    forbidden: bool = False  # schema seqctl is there, and this role may not read it


def inspect(db: Database, *, partly: bool = False) -> Layout:
    """Reads only. `partly` allows for a role that was granted open-sequence's tables, and not ours."""
    return _read_layout(db, db.rows, partly=partly)


def _read_layout(db: Database, rows: Callable[[Statement], Rows], *, partly: bool = False) -> Layout:
    queries = db.queries("db")
    ((ours, messages, job_locks, forbidden),) = rows(queries("tables"))
    version = rows(queries("version"))[0][0] if ours and not (partly and forbidden) else 0
    if version > VERSION and (oldest := rows(queries("oldest_compatible"))[0][0]) > VERSION:
        raise InvalidInputError(
            f"{db.label} has schema version {version}, which needs a seqctl that knows version {oldest}. "
            f"This is seqctl {__version__}, which knows {VERSION}. Upgrade seqctl."
        )
    return Layout(version, bool(messages), bool(job_locks), bool(forbidden))


def refuse_outdated(db: Database, layout: Layout) -> None:
    if 0 < layout.version < VERSION:
        raise MissingTablesError(
            f"{db.label} has schema version {layout.version}, and this seqctl needs {VERSION}.\n"
            "Stop the old workers, then run: seqctl init"
        )


def _step(dialect: Dialect, name: str, **blocks: object) -> str:
    return load_queries("db", dialect).build(name, {k: str(v) for k, v in blocks.items()}).sql + ";"


def _compile(dialect: Dialect, scripts: list[str]) -> list[Query]:
    parts = (part for script in scripts for part in split_script(script, dialect))
    return [query for part in parts if (query := Query(part, dialect, name=MIGRATION, report=True)).sql]


def _take_turn(dialect: Dialect) -> list[str]:
    return [_step(dialect, name) for name in ("wait_without_limit", "lock_schema", "limit_lock_waits")]


def _upgrade(dialect: Dialect, layout: Layout, migrations: list[str]) -> list[str]:
    from_v1 = layout.version == 1
    return [
        _step(dialect, "lock_tables"),
        _step(dialect, "require_version", version=layout.version),
        _step(dialect, "require_no_workers", lost_after=_V1_LOST_AFTER_US) if from_v1 else "",
        _step(dialect, "remember_tables"),
        *migrations,
        _step(dialect, "mark_v1_messages") if from_v1 and layout.messages else "",
        _step(dialect, "copy_grants"),
    ]


def statements(dialect: Dialect, layout: Layout, *, messages: bool) -> list[Query]:
    """What brings this layout up to date, in one transaction. Tables that exist in schema seq are never altered."""
    scripts = [
        path.read_text()
        for version in range(layout.version + 1, VERSION + 1)
        for path in sorted((_FOLDER / f"{version:04d}").glob(f"*.{dialect}.sql"))
    ]
    if scripts:
        if layout.version:
            scripts = _upgrade(dialect, layout, scripts)
        else:
            scripts.insert(0, _step(dialect, "create_schema", schema="seqctl"))
        scripts.append(_step(dialect, "record_version", version=VERSION, oldest_compatible=OLDEST_COMPATIBLE))
    if messages and not layout.messages:
        scripts.append(_step(dialect, "create_schema", schema="seq"))
        scripts.append((_FOLDER / f"messages.{dialect}.sql").read_text())
    return _compile(dialect, _take_turn(dialect) + scripts) if scripts else []


def migrate(db: Database, *, messages: bool, upgrade: bool = False) -> bool:
    """Create the tables, or with `upgrade` also upgrade them. Returns whether anything changed.

    An up-to-date schema is only read, so a role that may create nothing can call this.
    """

    def pending(layout: Layout) -> list[Statement]:
        if not upgrade:
            refuse_outdated(db, layout)
        return [(query, {}) for query in statements(db.dialect, layout, messages=messages)]

    with suppress(LockedError):  # another process is upgrading, and we wait for it below
        if not pending(inspect(db)):
            return False
    try:
        with db.transaction() as run:
            run(*((query, {}) for query in _compile(db.dialect, _take_turn(db.dialect))))
            layout = _read_layout(db, lambda statement: run(statement)[0])
            changes = pending(layout)
            if layout.version == 1:  # before any table is locked, so that a refusal holds up no work
                (live,) = run(db.queries("db")("v1_workers", lost_after=_V1_LOST_AFTER_US))
                _refuse_live_workers(db, live)
            run(*changes, commit=True)
    except LockedError:
        raise LockedError(
            f"{db.label}: an open transaction is using seqctl's tables, so nothing changed.\n"
            "End it (pg_stat_activity lists it), then run: seqctl init"
        ) from None
    return bool(changes)


def _refuse_live_workers(db: Database, workers: Rows) -> None:
    if not workers:
        return
    lines = [f"Cannot upgrade {db.label} while workers of seqctl 0.1.0 are live:"]
    for id, text in workers[:_MAX_WORKERS_NAMED]:
        report = json.loads(text)
        lines.append(printable(f"  {id} on {report.get('host')}, pid {report.get('pid')}"))
    if len(workers) > _MAX_WORKERS_NAMED:
        lines.append(f"  and {len(workers) - _MAX_WORKERS_NAMED} more")
    lines.append("Stop them (a killed one counts for 5 s more), then run: seqctl init")
    raise StoreError("\n".join(lines))
