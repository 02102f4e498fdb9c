"""Upgrading a store from schema version 1."""

import asyncio
import json
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import uuid4

import asyncpg
import psycopg
import pytest
import sqlalchemy

from seqctl import App, InvalidInputError, StoreError
from seqctl.cli.main import run
from seqctl.db import schema
from tests.formats.frozen import V1, load
from tests.support.programs import require
from tests.support.waiting import wait_for
from tests.support.workers import SEQCTL

ADVICE = "run: seqctl init"


@pytest.fixture(params=["postgres", "sqlite"])
def old(request):
    return load(request, V1, request.param)["db_dsn"]


@pytest.fixture
def old_postgres(request):
    return load(request, V1, "postgres")["db_dsn"]


@pytest.fixture
def role(postgres):
    """Makes a role, and returns its name."""

    def make():
        sql(postgres.dsn, f"create role {(name := f'r{uuid4().hex}')} login")
        return name

    return make


def connect(dsn):
    is_file = dsn.startswith("sqlite")
    return closing(sqlite3.connect(dsn.removeprefix("sqlite:///")) if is_file else psycopg.connect(dsn))


def sql(dsn, text):
    with connect(dsn) as conn:
        cursor = conn.execute(text.replace("seqctl.", "seqctl_") if dsn.startswith("sqlite") else text)
        rows = cursor.fetchall() if cursor.description else None
        conn.commit()
        return rows


def version(dsn):
    return sql(dsn, "select version from seqctl.schema_version")[0][0]


def add_worker(dsn, *, silent_s):
    at, report = int((time.time() - silent_s) * 1e6), json.dumps({"host": "web-3", "pid": 4711})
    sql(dsn, f"insert into seqctl.workers values ('0ld0ld0ld0ld', {at}, {at}, 0, '{report}')")


def printed_sql(dsn, capsys):
    capsys.readouterr()
    assert run(["init", "--sql", "--db", dsn]) == 0
    return capsys.readouterr().out


def psql(dsn, script):
    """What it wrote to stderr."""
    return subprocess.run([require("psql"), "-X", dsn], input=script, text=True, capture_output=True).stderr


@pytest.mark.parametrize(
    "command",
    ["status", "jobs add task", "queues send mail 1", "dead list", "worker -q mail --exec true", "health"],
)
def test_only_init_upgrades(old, command, capsys):
    assert run([*command.split(), "--db", old]) == 2
    assert ADVICE in capsys.readouterr().err
    assert version(old) == 1


def test_a_supervisor_ends_with_the_same_advice(old_postgres):
    command = [*SEQCTL, "worker", "-q", "mail", "--exec", "true", "--processes", "2", "--db", old_postgres]
    result = subprocess.run(command, text=True, capture_output=True, timeout=30)
    assert (result.returncode, ADVICE in result.stderr) == (2, True)


def test_a_producer_says_to_upgrade_and_needs_no_restart_afterwards(old):
    with closing(App(old)) as app, connect(old) as conn:
        for given in (None, conn):
            with pytest.raises(StoreError, match=ADVICE):
                app.enqueue("task", conn=given, dedupe_key="new")
        conn.rollback()
        assert run(["init", "--db", old]) == 0
        assert [app.enqueue("task"), app.enqueue("task", conn=conn, dedupe_key="new")] == ["7", "8"]


def test_the_advice_reaches_callers_whose_library_wraps_errors_or_is_async(old_postgres):
    async def with_asyncpg():
        conn = await asyncpg.connect(old_postgres)
        try:
            await App(old_postgres).aenqueue("task", conn=conn, dedupe_key="new")
        finally:
            await conn.close()

    with pytest.raises(StoreError, match=ADVICE):
        asyncio.run(with_asyncpg())
    url = old_postgres.replace("postgresql:", "postgresql+psycopg:")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.connect() as conn, pytest.raises(StoreError, match=ADVICE):
        App(old_postgres).enqueue("task", conn=conn, dedupe_key="new")


def test_a_live_worker_stops_the_upgrade_and_a_lost_one_does_not(old, capsys):
    add_worker(old, silent_s=-60)
    assert run(["init", "--db", old]) == 1
    assert "0ld0ld0ld0ld on web-3, pid 4711" in capsys.readouterr().err
    assert version(old) == 1
    sql(old, "delete from seqctl.workers")
    add_worker(old, silent_s=6)
    assert run(["init", "--db", old]) == 0
    assert version(old) == schema.VERSION


def test_an_old_worker_that_was_frozen_during_the_upgrade_cannot_claim(old_postgres, pgbouncer):
    assert run(["init", "--db", old_postgres]) == 0
    pooled = pgbouncer.route(old_postgres)
    assert run(["jobs", "add", "new", "--db", pooled]) == 0
    assert run(["worker", "--type", "new", "--exec", "true", "--burst", "--db", pooled]) == 0
    assert sql(old_postgres, "select id from seqctl.jobs where type = 'new'") == []
    for dsn in (old_postgres, pooled):
        with pytest.raises(psycopg.errors.UndefinedColumn):
            sql(dsn, "update seqctl.jobs set state = 'active', worker = 'old' where id = 5")


def test_of_ten_upgrades_at_once_one_does_it(old):
    def upgrade(_):
        with closing(App(old)) as app:
            return app.stores.prepare(upgrade=True)

    with ThreadPoolExecutor(10) as pool:
        assert sorted(pool.map(upgrade, range(10))) == [False] * 9 + [True]


def test_an_upgrade_that_fails_halfway_changes_nothing(old):
    sql(
        old,
        "drop index seqctl.seqctl_jobs_resting" if old.startswith("p") else "drop index seqctl_jobs_resting",
    )
    assert run(["init", "--db", old]) != 0
    assert sql(old, "select * from seqctl.schema_version") == [(1,)]


def test_an_upgrade_whose_connection_is_killed_can_be_run_again(old_postgres):
    waiting = """select pg_terminate_backend(pid) from pg_stat_activity
        where wait_event_type = 'Lock' and datname = current_database()"""
    with connect(old_postgres) as blocker, ThreadPoolExecutor() as pool:
        blocker.execute("lock table seq.queue_messages")  # which is read after the tables have changed
        upgrade = pool.submit(App(old_postgres).stores.prepare, upgrade=True)
        wait_for(lambda: sql(old_postgres, waiting))
        assert isinstance(upgrade.exception(), StoreError)
    assert version(old_postgres) == 1
    assert run(["init", "--db", old_postgres]) == 0
    assert sql(old_postgres, "select count(*) from seqctl.jobs") == [(6,)]


def test_the_printed_sql_has_the_same_checks_and_result(old_postgres, postgres, capsys):
    def dump(dsn):
        lines = subprocess.check_output([require("pg_dump"), "-s", dsn], text=True).splitlines()
        marks = sql(
            dsn, "select last_v1_job_id, last_v1_message_id, v.* from seqctl.store, seqctl.schema_version v"
        )
        return [line for line in lines if not line.startswith("\\")], marks

    script = printed_sql(old_postgres, capsys)
    add_worker(old_postgres, silent_s=-60)
    assert "0ld0ld0ld0ld" in psql(old_postgres, script)
    assert version(old_postgres) == 1
    sql(old_postgres, "delete from seqctl.workers")
    assert psql(old_postgres, script) == ""
    assert "the database has another" in psql(old_postgres, script)

    twin = postgres.create_database()
    psql(twin, (V1 / "postgres.sql").read_text())
    assert run(["init", "--db", twin]) == 0
    assert dump(old_postgres) == dump(twin)
    postgres.drop_database(twin)


def test_new_tables_get_the_owner_and_grants_of_the_old(old_postgres, role):
    owner, worker, reader, stranger = role(), role(), role(), role()
    for (table,) in sql(old_postgres, "select tablename from pg_tables where schemaname = 'seqctl'"):
        sql(old_postgres, f"alter table seqctl.{table} owner to {owner}")
    sql(old_postgres, f"grant select, insert, update, delete on all tables in schema seqctl to {worker}")
    sql(old_postgres, f"grant select on all tables in schema seqctl to {reader}")
    assert run(["init", "--db", old_postgres]) == 0
    rights = ", ".join(
        f"has_table_privilege('{name}', 'seqctl.' || tablename, '{right}')"
        for name, right in ((worker, "delete"), (reader, "select"), (reader, "update"), (stranger, "select"))
    )
    found = sql(
        old_postgres, f"select distinct tableowner, {rights} from pg_tables where schemaname = 'seqctl'"
    )
    assert found == [(owner, True, True, False, False)]


@pytest.mark.parametrize("fixture", ["postgres_dsn", "old_postgres"])
def test_init_works_under_a_publication_of_all_tables(request, fixture):
    dsn = request.getfixturevalue(fixture)
    sql(dsn, "create publication everything for all tables")
    assert run(["init", "--db", dsn]) == 0
    keyless = """select relname from pg_class c where relnamespace = 'seqctl'::regnamespace and relkind = 'r'
        and not exists (select from pg_index where indrelid = c.oid and indisprimary)"""
    assert sql(dsn, keyless) == []


def test_init_uses_schemas_that_a_dba_made(postgres_dsn, role):
    name = role()
    sql(postgres_dsn, f"create schema seq; create schema seqctl; grant all on schema seq, seqctl to {name}")
    assert run(["init", "--db", f"{postgres_dsn}?user={name}"]) == 0
    assert sql(postgres_dsn, "select distinct tableowner from pg_tables where schemaname like 'seq%'") == [
        (name,)
    ]


def test_a_later_schema_is_used_while_it_is_compatible(db_dsn):
    assert run(["init", "--db", db_dsn]) == 0
    later = schema.VERSION + 1
    sql(db_dsn, f"update seqctl.schema_version set version = {later}")
    for command in ("init", "jobs add t", "worker --type t --exec true --burst", "status"):
        assert run([*command.split(), "--db", db_dsn]) == 0
    assert version(db_dsn) == later
    sql(db_dsn, f"update seqctl.schema_version set oldest_compatible = {later}")
    with closing(App(db_dsn)) as app, pytest.raises(InvalidInputError, match=f"knows version {later}"):
        app.enqueue("t")
