"""`conn=` joins the caller's transaction, whichever library holds it."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, closing
from itertools import chain

import asyncpg
import django.conf
import django.db
import psycopg
import psycopg_pool
import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row, scalar_row
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from seqctl import InvalidInputError
from seqctl.records import Scope
from tests.support.letters import live_payloads

PAYLOAD = {"text": "100% :named $1 %s é"}


def path_of(dsn):
    return dsn.removeprefix("sqlite:///")


# Each of these yields a connection in a transaction, and its commit and rollback.


@asynccontextmanager
async def with_psycopg(dsn):
    options = {"row_factory": dict_row, "cursor_factory": psycopg.RawCursor, "prepare_threshold": None}
    with psycopg.connect(dsn, **options) as conn:
        yield conn, conn.commit, conn.rollback


@asynccontextmanager
async def with_async_psycopg(dsn):
    async with await psycopg.AsyncConnection.connect(dsn, row_factory=scalar_row) as conn:
        yield conn, conn.commit, conn.rollback


@asynccontextmanager
async def with_asyncpg(dsn):
    async def add_codecs(conn):
        for name in ("json", "jsonb"):
            await conn.set_type_codec(name, encoder=json.dumps, decoder=json.loads, schema="pg_catalog")

    options = {"min_size": 1, "statement_cache_size": 0, "init": add_codecs}
    async with asyncpg.create_pool(dsn, **options) as pool, pool.acquire() as conn:
        await conn.execute("begin")
        yield conn, lambda: conn.execute("commit"), lambda: conn.execute("rollback; begin")


def with_sqlalchemy(open_it):
    @asynccontextmanager
    async def manager(dsn):
        options = {} if dsn.startswith("sqlite") else {"prepare_threshold": None}
        url = dsn.replace("postgresql:", "postgresql+psycopg:")
        with open_it(sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, connect_args=options)) as c:
            yield c, c.commit, c.rollback

    return manager


def with_async_sqlalchemy(library, open_it):
    @asynccontextmanager
    async def manager(dsn):
        url = dsn.replace("postgresql:", f"postgresql+{library}:")
        async with open_it(create_async_engine(url, poolclass=sqlalchemy.NullPool)) as conn:
            yield conn, conn.commit, conn.rollback

    return manager


@asynccontextmanager
async def with_django(dsn):
    if not django.conf.settings.configured:
        django.conf.settings.configure()
        django.setup()
    if dsn.startswith("sqlite"):
        config = {"ENGINE": "django.db.backends.sqlite3", "NAME": path_of(dsn)}
    else:
        config = {name.upper(): value for name, value in conninfo_to_dict(dsn).items()}
        config |= {"ENGINE": "django.db.backends.postgresql", "NAME": config["DBNAME"]}
    django.db.connections["default"] = django.db.ConnectionHandler({"default": config})["default"]
    with closing(django.db.connection) as conn:
        conn.set_autocommit(False)
        yield conn, conn.commit, conn.rollback


@asynccontextmanager
async def with_sqlite3(dsn):
    with closing(sqlite3.connect(path_of(dsn))) as conn:
        conn.row_factory = lambda cursor, row: "odd"
        yield conn, conn.commit, conn.rollback


SYNC = {
    "psycopg": (with_psycopg, "postgres", "pgbouncer"),
    "session": (with_sqlalchemy(orm.Session), "postgres", "pgbouncer", "sqlite"),
    "connection": (with_sqlalchemy(sqlalchemy.Engine.connect), "postgres", "sqlite"),
    "django": (with_django, "postgres", "pgbouncer", "sqlite"),
    "sqlite3": (with_sqlite3, "sqlite"),
}
ASYNC = {
    "async-psycopg": (with_async_psycopg, "postgres", "pgbouncer"),
    "asyncpg": (with_asyncpg, "postgres", "pgbouncer"),
    "async-session": (with_async_sqlalchemy("asyncpg", AsyncSession), "postgres"),
    "async-connection": (with_async_sqlalchemy("psycopg", lambda engine: engine.connect()), "postgres"),
}
LIBRARIES = SYNC | ASYNC


@pytest.mark.parametrize(
    ("library", "kind"), [(name, kind) for name, (_, *kinds) in LIBRARIES.items() for kind in kinds]
)
def test_work_appears_only_when_the_caller_commits(app, settings_for, monkeypatch, library, kind):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # one coroutine drives both kinds of library
    app.configure(**(settings := settings_for(kind)))
    app.stores.prepare()

    async def call(function, *arguments, **options):
        result = function(*arguments, **options)
        return await result if library in ASYNC else result

    def stored():
        jobs = chain.from_iterable(app.stores.jobs.scan(Scope()))
        return live_payloads(app.driver, "q"), [job.as_json()["payload"] for job in jobs]

    async def produce(conn):
        a = "a" if library in ASYNC else ""
        for round in range(3):  # past the count at which psycopg would prepare a statement
            await call(getattr(app, f"{a}enqueue"), "t", PAYLOAD, conn=conn, dedupe_key=f"k{round}")
            await call(getattr(app, f"{a}enqueue_many"), "t", [PAYLOAD], conn=conn, order_key="o", ttl_ms=1e6)
            assert isinstance(await call(getattr(app, f"{a}send"), "q", PAYLOAD, conn=conn), str)
            await call(getattr(app, f"{a}send_many"), "q", [PAYLOAD], conn=conn, delay_ms=5)

    async def scenario():
        async with LIBRARIES[library][0](settings["db_dsn"]) as (conn, commit, rollback):
            await produce(conn)
            await call(rollback)
            await produce(conn)
            assert stored() == ([], [])
            await call(commit)

    asyncio.run(scenario())
    assert stored() == ([PAYLOAD] * 6, [PAYLOAD] * 6)


def test_the_wrong_kind_of_connection_is_named(app, postgres_dsn):
    app.configure(db_dsn=postgres_dsn)
    app.stores.prepare()
    engine = sqlalchemy.create_engine("sqlite://")
    with psycopg.connect(postgres_dsn) as conn, conn.transaction() as block, engine.connect() as other:
        pool = psycopg_pool.ConnectionPool(postgres_dsn, open=False)
        holders = [postgres_dsn, conn.cursor(), block, pool, engine, orm.sessionmaker(engine), other.begin()]
        for wrong, advice in [
            *((holder, "Pass the connection or session") for holder in holders),
            (other, "is a sqlite connection, but the store is postgres"),
            (AsyncSession(), "asynchronous. Use await"),
        ]:
            for produce in (app.send, app.enqueue):
                with pytest.raises(InvalidInputError, match=advice):
                    produce("q", 1, conn=wrong)
    engine.dispose()
    assert app.driver.stats() == []


@pytest.mark.parametrize("kind", ["redis", "memory"])
def test_other_backends_send_at_once(app, settings_for, sqlite_dsn, kind):
    app.configure(db_dsn=sqlite_dsn, **settings_for(kind))
    app.stores.prepare()
    with closing(sqlite3.connect(path_of(sqlite_dsn))) as conn:
        app.send("q", 1, conn=conn)
        asyncio.run(app.asend("q", 2, conn=conn))
        conn.rollback()
    assert live_payloads(app.driver, "q") == [1, 2]
