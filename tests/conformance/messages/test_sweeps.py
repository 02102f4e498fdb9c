"""Sweeps give a message to each row that needs work and has none."""

import sqlite3
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import psycopg
import pytest

from seqctl import InvalidInputError, Row
from seqctl.db.queries import Query
from seqctl.messages import sweeps
from seqctl.schedules.store import ScheduleStore
from seqctl.testing import Harness
from tests.support.letters import bury, live_payloads

TODO = "select 1 as v, id from tasks where state like 'to%' -- a comment\n;"


@pytest.fixture(params=["postgres", "pgbouncer", "sqlite", "sqlite+redis", "sqlite+memory"])
def kind(request):
    return request.param


@pytest.fixture
def harness(app, settings_for, kind):
    """With tasks 1 to 10 to do, and task 11 done."""
    store = {name: value for part in kind.split("+") for name, value in settings_for(part).items()}
    dsn = store["db_dsn"]
    with Harness(app, **store) as harness:
        connect = sqlite3.connect if kind.startswith("sqlite") else psycopg.connect
        with closing(connect(dsn.removeprefix("sqlite:///"))) as conn:
            conn.execute("create table tasks (id integer primary key, state text)")
            conn.execute(
                "insert into tasks values (11, 'done')" + "".join(f", ({n}, 'todo')" for n in range(1, 11))
            )
            conn.commit()
        yield harness


def tick(harness):
    harness.advance(1000)
    [record] = ScheduleStore(harness.app.stores.db).all()
    return record.last_detail


def queued(app, queue="q"):
    return sorted(payload["id"] for payload in live_payloads(app.driver, queue))


def test_only_rows_without_a_message_or_a_dead_letter_get_one(app, harness):
    app.sweep("lost", sql=TODO, queue="q", every_ms=1000)
    bury(app.driver, "q", [{"id": 1}])
    app.send("q", {"id": 2})
    app.driver.read("q")
    app.send("q", {"id": 3}, delay_ms=3_600_000)
    app.send("q", {"id": 4, "more": True})
    app.send("elsewhere", {"id": 5})
    assert tick(harness) == "sent 6, skipped 4 already queued or dead"
    assert tick(harness) == "sent 0, skipped 10 already queued or dead"
    assert queued(app) == list(range(2, 11))
    assert {"v": 1, "id": 5} in live_payloads(app.driver, "q")


@pytest.mark.parametrize("kind", ["sqlite+memory", "postgres+memory"])
def test_a_sweep_rebuilds_what_memory_lost_in_a_restart(app, harness):
    done = []
    app.sweep("lost", sql=TODO, queue="q", every_ms=1000)
    harness.run()
    assert queued(app) == list(range(1, 11))

    @app.consumer("q", row=Row("tasks", key="id", todo={"state": "todo"}))
    def consume(message):
        message.conn.execute(f"update tasks set state = 'done' where id = {message.row['id']}")
        done.append(message.row["id"])

    with Harness(app, db_dsn=app.settings.db_dsn, backend="memory") as restarted:
        restarted.clock.advance((harness.clock() - restarted.clock()) / 1000)
        assert queued(app) == []
        restarted.run()  # at once, and not at the next tick
        assert sorted(done) == list(range(1, 11))
        app.stores.db.run((Query("update tasks set state = 'todo'", app.stores.db.dialect), {}))
        restarted.run()  # but only once
        assert len(done) == 10


def test_rows_that_share_a_key_are_a_failure_and_not_a_skip(app, harness):
    app.sweep("lost", sql="select 'x' as kind, id from tasks", queue="q", every_ms=1000)
    assert "Sent 1, but left out 10 rows" in tick(harness)


def test_a_pass_is_bounded_and_the_next_goes_on_even_if_rows_stay_undone(app, harness):
    app.sweep("lost", sql=TODO, queue="q", every_ms=1000, limit=4)
    passes = []
    for _ in range(4):
        tick(harness)
        passes.append(queued(app))
        app.driver.delete_many([message.id for message in app.driver.peek("q", 20)])
    assert passes == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10], [1, 2, 3, 4]]


def test_it_reaches_rows_behind_more_skipped_ones_than_a_pass_looks_at(app, harness, monkeypatch):
    monkeypatch.setattr(sweeps, "ROWS_PER_PASS", 3)
    app.sweep("lost", sql=TODO, queue="q", every_ms=1000)
    bury(app.driver, "q", [{"id": id} for id in range(1, 10)])
    assert [tick(harness)[:6] for _ in range(4)] == ["sent 0"] * 3 + ["sent 1"]
    assert queued(app) == [10]


def test_rows_may_name_their_queue_and_repeat(app, harness):
    sql = "select 'q' || (t.id % 2) as queue, 'x' as note, t.id from tasks t, tasks where t.id < 5"
    app.sweep("lost", sql=sql, key="id", every_ms=1000)
    tick(harness)
    assert (queued(app, "q0"), queued(app, "q1")) == ([2, 4], [1, 3])
    assert live_payloads(app.driver, "q0")[0] == {"note": "x", "id": 2}


@pytest.mark.parametrize(
    ("kind", "sql", "cause"),
    [
        ("sqlite", "select 1 as v", "has no column"),
        ("sqlite", "select id from absent", "absent"),
        ("sqlite", "select 0.5 as id", "must be text, a UUID or a whole number"),
        ("postgres", "select now() as id", "must be text, a UUID or a whole number"),
        ("postgres", "select nextval('seq.queue_messages_id_seq') as id", "read-only"),
    ],
)
def test_a_bad_query_is_recorded_and_sends_nothing(app, harness, sql, cause):
    app.sweep("lost", sql=sql, queue="q", every_ms=1000)
    assert cause in tick(harness)
    assert app.driver.stats() == []


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_row_that_cannot_be_sent_is_named_and_holds_up_no_other(app, harness):
    app.sweep("lost", sql="select id, case when id > 1 then 'q' end as queue from tasks", every_ms=1000)
    assert tick(harness).startswith("Sent 10, but left out 1 row. id 1: queue must be")
    assert queued(app) == list(range(2, 12))


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_position_left_by_an_earlier_query_does_not_stop_a_sweep(app, harness):
    assert sweeps.run_sweep(sweeps.Sweep(TODO, "q"), app.stores.db, app.driver, "run_9") == (10, 0, None)


QUEUE_TABLES = files("seqctl.db").joinpath("migrations", "messages.postgres.sql").read_text()
ENGINE_TABLES = """
create type seq.run_status as enum ('running', 'waiting', 'done');
create table seq.runs (id text, status seq.run_status, channel varchar(16), created_at timestamptz,
                       enqueued_at timestamptz);
insert into seq.runs values
    ('never queued', 'running', 'email', now() - interval '3 minutes', null),
    ('lost', 'running', 'sms', now() - interval '3 minutes', now()),
    ('queued', 'running', 'call', now() - interval '3 minutes', null),
    ('young', 'running', 'email', now() - interval '1 minute', null),
    ('no channel', 'running', null, now() - interval '3 minutes', null),
    ('finished', 'done', 'email', now() - interval '3 minutes', null);
create table seq.webhook_deliveries (id text, status varchar(16), next_attempt_at timestamptz);
insert into seq.webhook_deliveries values
    ('due', 'pending', now()), ('later', 'pending', now() + interval '1 hour'), ('sent', 'delivered', now());
create table seq.signals (id text, received_at timestamptz, processed_at timestamptz);
insert into seq.signals values ('new', now(), null), ('processed', now(), now());
"""


@pytest.mark.parametrize("backend", ["postgres", "redis"])
def test_one_setting_sweeps_the_tables_of_open_sequence(app, settings_for, postgres_dsn, backend):
    Path("seqctl.toml").write_text("sequence_sweeps = true\n")
    with Harness(app, **settings_for("postgres") | settings_for(backend)) as harness:
        with psycopg.connect(postgres_dsn) as conn:
            conn.execute(f"create schema seq; {QUEUE_TABLES} {ENGINE_TABLES}")
        app.send("seq_call", {"v": 1, "run_id": "queued"})
        for _ in range(2):
            harness.advance(60_000)
            assert {queue: live_payloads(app.driver, queue) for queue in app.driver.queues()} == {
                "seq_call": [{"v": 1, "run_id": "queued"}],
                "seq_email": [{"v": 1, "run_id": "never queued"}],
                "seq_sms": [{"v": 1, "run_id": "lost"}],
                "seq_signals": [{"v": 1, "signal_id": "new"}],
                "seq_webhooks": [{"v": 1, "delivery_id": "due"}],
            }
        waits = {s.name: (s.next_run_at - s.now) / 1e6 for s in ScheduleStore(app.stores.db).all()}
        assert waits == {"reap": 60, "signals": 30, "webhooks": 30}


def test_that_setting_needs_postgres(app, sqlite_dsn):
    Path("seqctl.toml").write_text("sequence_sweeps = true\n")
    with Harness(app, db_dsn=sqlite_dsn) as harness, pytest.raises(InvalidInputError, match="Postgres"):
        harness.run()
