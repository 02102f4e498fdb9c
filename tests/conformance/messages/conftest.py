"""Every backend, empty and on a fake clock."""

from contextlib import ExitStack, closing

import psycopg
import pytest

from seqctl import App
from seqctl.settings import Settings
from seqctl.stores import Stores
from seqctl.testing import FakeClock


@pytest.fixture(scope="session")
def reused_database(postgres):
    return postgres.create_database()


@pytest.fixture
def postgres_dsn(reused_database):
    """Emptying one database is much quicker than making one for each test."""
    with psycopg.connect(reused_database, autocommit=True) as conn:
        conn.execute(
            "select pg_terminate_backend(pid) from pg_stat_activity"
            " where datname = current_database() and pid <> pg_backend_pid() and xact_start is not null;"
            "set client_min_messages = warning;"
            "drop schema if exists seq, seqctl, public cascade; create schema public"
        )
    return reused_database


@pytest.fixture
def pgbouncer_dsn(postgres_dsn, pgbouncer):
    return pgbouncer.route(postgres_dsn)


@pytest.fixture
def settings_for(request):
    """Keyword arguments for `App` that name an empty store of one kind."""

    def settings(kind):
        if kind == "memory":
            return {"backend": "memory"}
        dsn = request.getfixturevalue(f"{kind}_dsn")
        return {"backend": "redis", "redis_dsn": dsn} if kind == "redis" else {"db_dsn": dsn}

    return settings


@pytest.fixture(params=["postgres", "pgbouncer", "redis", "sqlite", "memory"])
def kind(request):
    return request.param


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def open_stores(settings_for, clock):
    with ExitStack() as stack:

        def open_stores(kind, clock=clock):
            stores = stack.enter_context(closing(Stores(Settings(**settings_for(kind)), clock=clock)))
            stores.prepare()
            return stores

        yield open_stores


@pytest.fixture
def open_driver(open_stores):
    return lambda *arguments, **options: open_stores(*arguments, **options).driver


@pytest.fixture
def driver(open_driver, kind):
    return open_driver(kind)


@pytest.fixture
def app():
    with closing(App()) as app:
        yield app
