from pathlib import Path

import psycopg
import pytest

from seqctl import App
from seqctl.jobs.events import NAMES
from seqctl.testing import Harness
from tests.conformance.jobs.stepping import Stepper


@pytest.fixture(scope="session")
def jobs_database(postgres):
    dsn = postgres.create_database()
    app = App(dsn)
    app.stores.prepare()
    app.close()
    with psycopg.connect(dsn, autocommit=True) as conn:
        yield dsn, conn
    postgres.drop_database(dsn)


@pytest.fixture(params=["postgres", "sqlite"])
def dsn(request):
    """An empty store. Emptying a Postgres database is much quicker than making one."""
    if request.param == "sqlite":
        return request.getfixturevalue("sqlite_dsn")
    dsn, conn = request.getfixturevalue("jobs_database")
    tables = conn.execute("select tablename from pg_tables where schemaname = 'seqctl'").fetchall()
    single_rows = ("schema_version", "store", "history_rollup")
    conn.execute("".join(f"delete from seqctl.{t};" for (t,) in tables if t not in single_rows))
    conn.execute("update seqctl.history_rollup set taken_at = 0, runs = '[]'")
    return dsn


@pytest.fixture
def toml():
    """Parametrise it to give the app a seqctl.toml."""
    return ""


@pytest.fixture
def app(toml):
    Path("seqctl.toml").write_text(toml)
    return App()


@pytest.fixture
def harness(app, dsn):
    with Harness(app, db_dsn=dsn) as harness:
        yield harness


@pytest.fixture
def worker(app, harness):
    """Makes steppers: `worker("a", b={"concurrency": 1})`."""
    made = []

    def make(*plain, name=None, queues=None, app_name="default", **types):
        types = {type: {} for type in plain} | types
        made.append(Stepper(app, types, name=name, queues=queues, app_name=app_name))
        return made[-1]

    yield make
    for stepper in made:
        stepper.close()


@pytest.fixture
def events(app):
    seen = []
    for name in NAMES:
        app.on(name)(seen.append)
    return seen
