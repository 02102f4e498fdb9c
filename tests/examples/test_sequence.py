"""The engine in examples/sequence, while its queues are lost, doubled and swapped."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from seqctl.testing import Harness
from tests.support.letters import letters, live_payloads, scope_of
from tests.support.waiting import wait_for

FOLDER = Path(__file__).parents[2] / "examples" / "sequence"
MODULES = ("engine", "outside", "run")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    engine, outside, run = map(import_module, MODULES)
    with outside.Outside() as world, closing(engine.app):
        for name, value in world.environment.items():
            monkeypatch.setenv(name, value)
        yield SimpleNamespace(app=engine.app, engine=engine, run=run, outside=world)
    for name in MODULES:
        del sys.modules[name]


def rows(example, dsn, sql):
    with closing(example.run.connect(dsn)) as conn:
        return conn.execute(sql).fetchall()


@contextmanager
def two_workers(**settings):
    """They get SIGTERM when the block ends."""
    code = f"import engine; engine.app.configure(**{settings!r}); engine.app.run()"
    environment = os.environ | {"PYTHONPATH": str(FOLDER)}
    workers = [subprocess.Popen([sys.executable, "-c", code], env=environment) for _ in range(2)]
    try:
        yield
    finally:
        for worker in workers:
            worker.terminate()
        codes = [worker.wait(60) for worker in workers]
    assert set(codes) <= {0, -signal.SIGTERM}  # on a busy machine, one may still be starting


def test_one_command_runs_it_and_ignores_the_store_of_the_shell(tmp_path):
    done = subprocess.run(
        [sys.executable, FOLDER / "run.py", "--count", "5"],
        env=os.environ | {"SEQ_DB_DSN": "sqlite:///real.db"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "email: 5 received\nsms: 5 received\nwebhook: 5 received\nunfinished rows: 0\n", (
        done.stderr
    )
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_lost_or_sent_twice(example, postgres_dsn, redis_dsn, redis_server):
    app, received = example.app, example.outside.received
    on_redis = {"db_dsn": postgres_dsn, "backend": "redis", "redis_dsn": redis_dsn}
    on_postgres = {"db_dsn": postgres_dsn, "backend": "postgres"}

    def duplicate_every_message():
        return sum(len(app.send_many(q, live_payloads(app.driver, q))) for q in app.driver.queues())

    def progress(count):
        target = len(received) + count
        wait_for(lambda: len(received) >= target, 60, what=f"{count} more to arrive")

    app.configure(**on_redis)
    example.run.fill(postgres_dsn, 1000)
    assert duplicate_every_message() == 3000
    with two_workers(**on_redis):
        progress(200)
        redis_server.flush()
        progress(400)

    # No worker is up, and what Redis still holds is left behind.
    assert example.run.unfinished(postgres_dsn) > 0
    app.configure(**on_postgres)
    app.stores.prepare()
    with two_workers(**on_postgres):
        wait_for(duplicate_every_message, 60, what="the sweeps to fill the new backend")
        wait_for(lambda: not (example.run.unfinished(postgres_dsn) or app.driver.stats()), 90, interval=0.2)

    assert rows(example, postgres_dsn, "select status, count(*) from runs group by 1") == [("done", 2000)]
    delivered = "select id from deliveries where status = 'delivered'"
    expected = rows(
        example, postgres_dsn, f"select channel, id from runs union select 'webhook', * from ({delivered}) d"
    )
    assert received == Counter(expected)
    assert Counter(kind for kind, _ in received) == {"email": 1000, "sms": 1000, "webhook": 1000}


def test_giving_up_and_requeueing(example, sqlite_dsn):
    app, outside = example.app, example.outside
    outside.refused.add("user0@example.test")
    with Harness(app, db_dsn=sqlite_dsn) as harness:
        example.run.fill(sqlite_dsn, 1)
        with closing(example.run.connect(sqlite_dsn)) as conn, conn:
            example.engine.record_signal(conn, "bad", "not JSON")
        harness.drain()
        harness.advance(2000)  # the sweeps resend neither
        dead = [(letter["queue"], letter["read_count"]) for letter in harness.dead_letters()]
        assert (sorted(dead), app.driver.stats()) == ([("seq_email", 5), ("seq_signals", 10)], [])
        email = "select status from runs where channel = 'email'"
        assert rows(example, sqlite_dsn, email) == [("failed",)]

        outside.refused.clear()
        list(app.driver.dead.retry(scope_of(letters(app.driver, "seq_email"))))
        harness.drain()
        assert rows(example, sqlite_dsn, email) == [("done",)]
    assert sorted(kind for kind, _ in outside.received.elements()) == ["email", "sms", "webhook"]
