"""Fixtures for every test: an empty store of each kind, and a clean environment.

The session's servers are shared. A test that stops, freezes or reconfigures one starts its own instead.
"""

import os
import signal

import hypothesis
import pytest

from tests.support.environment import forget_settings
from tests.support.programs import MissingProgram
from tests.support.servers import PgBouncer, Postgres, Redis

IN_CI = bool(os.environ.get("CI"))

hypothesis.settings.register_profile(
    "seqctl",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seqctl")


def pytest_configure():
    forget_settings()  # before the session's fixtures connect to anything
    # A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingProgram):
        report.outcome, report.longrepr = "skipped", (str(item.path), 1, str(call.excinfo.value))
    return fail_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


def fail_skip_in_ci(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips. {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    forget_settings()
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def postgres():
    # fsync guards only against the machine going down, and makes each new database slow.
    with Postgres(settings={"fsync": "off", "max_connections": 300}) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with PgBouncer(postgres) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture
def postgres_dsn(postgres):
    dsn = postgres.create_database()
    yield dsn
    postgres.drop_database(dsn)


@pytest.fixture
def pgbouncer_dsn(postgres, pgbouncer):
    dsn = postgres.create_database()
    yield pgbouncer.route(dsn)
    postgres.drop_database(dsn)


@pytest.fixture
def redis_dsn(redis_server):
    redis_server.flush()
    return redis_server.dsn


@pytest.fixture
def sqlite_dsn(tmp_path):
    return f"sqlite:///{tmp_path / 'store.db'}"


@pytest.fixture(params=["postgres", "sqlite"])
def db_dsn(request):
    return request.getfixturevalue(f"{request.param}_dsn")


@pytest.fixture(params=["postgres", "pgbouncer", "redis", "sqlite"])
def store(request):
    """Keyword arguments for `App` that name an empty store."""
    dsn = request.getfixturevalue(f"{request.param}_dsn")
    if request.param == "redis":
        return {"db_dsn": request.getfixturevalue("sqlite_dsn"), "backend": "redis", "redis_dsn": dsn}
    return {"db_dsn": dsn, "backend": "sqlite" if request.param == "sqlite" else "postgres"}
