"""Which of our tables a database has, and creating or upgrading them."""

from pathlib import Path
from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.db.queries import Dialect, Query, Rows, split_script
from seqctl.errors import InvalidInputError

_FOLDER = Path(__file__).parent / "migrations"
VERSION = len(list(_FOLDER.glob("[0-9]*.postgres.sql")))


class Layout(NamedTuple):
    version: int = 0  # of schema seqctl; 0 when it is absent or forbidden
    messages: bool = False  # seq.queue_messages and seq.queue_dead
    job_locks: bool = False  # open-sequence's scheduler
    forbidden: bool = False  # schema seqctl is there, and this role may not read it


def _layout(db: Database, tables: Rows, version: Rows) -> Layout:
    layout = Layout(version[0][0] if version else 0, *map(bool, tables[0][1:]))
    if layout.version > VERSION:
        raise InvalidInputError(
            f"{db.label} has schema version {layout.version}, and this seqctl knows only {VERSION}. "
            "Upgrade seqctl."
        )
    return layout


def inspect(db: Database, *, partly: bool = False) -> Layout:
    """Reads only. `partly` allows for a role that was granted open-sequence's tables, and not ours."""
    queries = db.queries("db")
    tables = db.rows(queries("tables"))
    ours, *_, forbidden = tables[0]
    return _layout(db, tables, db.rows(queries("version")) if ours and not (partly and forbidden) else [])


def statements(dialect: Dialect, layout: Layout, *, messages: bool) -> list[Query]:
    """What brings a database with this layout up to date. Tables that exist in schema seq are never altered."""
    texts = [(_FOLDER / f"{n:04d}.{dialect}.sql").read_text() for n in range(layout.version + 1, VERSION + 1)]
    if layout.version == 1 and layout.messages:
        texts.append(
            "update seqctl.store set last_v1_message_id = coalesce((select max(id) from seq.queue_messages), 0);"
        )
    if texts:
        texts.append(f"update seqctl.schema_version set version = {VERSION};\n")
    if dialect == "postgres" and not layout.version:
        texts.insert(0, "create schema if not exists seqctl;\n")
    if messages and not layout.messages:
        texts.append((_FOLDER / f"messages.{dialect}.sql").read_text())
    return [Query(part, dialect, report=True) for text in texts for part in split_script(text, dialect)]


def migrate(db: Database, *, messages: bool) -> bool:
    """Create or upgrade the tables. Returns whether anything changed; an up-to-date schema runs no DDL."""
    if not statements(db.dialect, inspect(db), messages=messages):
        return False
    queries = db.queries("db")
    with db.transaction() as run:
        tables = run(queries("lock_schema"), queries("tables"))[1]
        layout = _layout(db, tables, run(queries("version"))[0] if tables[0][0] else [])
        pending = statements(db.dialect, layout, messages=messages)
        run(*((query, {}) for query in pending), commit=True)
    return bool(pending)
