"""`status` and workers beside an open-sequence that is broken in each way that its tables can show."""

import os
import subprocess
import time
from importlib.resources import files
from pathlib import Path

import psycopg
import pytest

from seqctl import App
from seqctl.monitor.open_sequence import OpenSequence
from seqctl.policy.units import parse_time
from tests.support.programs import require
from tests.support.workers import WorkerProcess

# Like its first migration, this fails if any of the tables is there.
MIGRATION = f"""
create schema if not exists seq;
{files("seqctl.db").joinpath("migrations", "messages.postgres.sql").read_text().replace("if not exists", "")}
create table seq.job_locks (job text primary key, holder text, locked_until timestamptz, last_run_at timestamptz);
insert into seq.job_locks (job, last_run_at) select unnest('{{plan,signals,webhooks,poll,reap}}'::text[]), now();
insert into seq.job_locks (job, last_run_at) values ('retention', now() - interval '23 hours'), ('foreign', 'epoch');
create table seq.flags (project_id text, key text, value boolean, updated_at timestamptz default now());
insert into seq.flags values ('p1', 'global', true), ('p1', 'channel:email', true);
create type seq.run_status as enum ('running', 'done', 'skipped', 'failed', 'needs_review');
create table seq.runs (id text primary key, status seq.run_status, error text, finished_at timestamptz,
                       created_at timestamptz default now(), channel text);
create table seq.webhook_deliveries (id text primary key, status varchar(16), last_error text, created_at timestamptz,
                                     attempts smallint, next_attempt_at timestamptz, endpoint_id text);
create index on seq.webhook_deliveries (next_attempt_at) where status = 'pending';
create table seq.webhook_endpoints (id text, status varchar(16), disabled_reason text, disabled_at timestamptz);
create table seq.signals (id text, processed_at timestamptz);
"""


def late(job, age):
    return f"update seq.job_locks set last_run_at = now() - interval '{age}' where job = '{job}';"


def rows(table, count, status, age="0", *, attempts=None, prefix=None):
    more = "" if attempts is None else f", {attempts}"
    return f"""insert into seq.{table} select '{prefix or status}' || lpad(n::text, 9, '0'), '{status}', 'HTTP 502',
               now() - interval '{age}'{more} from generate_series(1, {count}) n;"""


def deliveries(count, status, age="0", attempts=9, **options):
    return rows("webhook_deliveries", count, status, age, attempts=attempts, **options)


@pytest.fixture
def engine(postgres_dsn):
    os.environ["SEQ_DB_DSN"] = postgres_dsn
    with psycopg.connect(postgres_dsn, autocommit=True) as conn:
        yield conn


def found(seqctl):
    return {finding["code"]: finding for finding in seqctl("status", "--json").json["findings"]}


@pytest.mark.parametrize(
    ("damage", "code", "severity", "words", "age_s"),
    [
        (late("plan", "3 hours"), "scheduler", "critical", "ran plan 3h ago", 3 * 3600 - 5),
        (late("poll", "10 minutes"), "scheduler", "critical", "ran poll 10m ago", 540),
        (late("retention", "2 days"), "scheduler", "warning", "retention", 86_400),
        ("update seq.job_locks set last_run_at = null", "scheduler", "warning", "never run", None),
        (
            "insert into seq.flags values ('p2', 'global', false)",
            "kill_switch",
            "critical",
            "global (1 project)",
            0,
        ),
        (
            rows("runs", 9, "failed", "1 minute") + rows("runs", 2, "done"),
            "failed_runs",
            "critical",
            "HTTP 502",
            60,
        ),
        (rows("runs", 9, "needs_review", "2 hours"), "failed_runs", "warning", "9 runs", 7200),
        (rows("runs", 9, "failed") + rows("runs", 99, "done"), "failed_runs", "warning", "9 runs", 0),
        (deliveries(5000, "failed", "2 days"), "failed_deliveries", "warning", "5,000 failed", 2 * 86_400),
        (deliveries(9, "pending", "10 s", attempts=2), "failed_deliveries", "critical", "9 retrying", 10),
        (
            "insert into seq.webhook_endpoints values ('e', 'disabled', 'Every delivery has failed', now())",
            "disabled_endpoints",
            "warning",
            "Every delivery",
            0,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_each_kind_of_trouble_is_one_finding_whose_command_shows_it(
    seqctl, engine, damage, code, severity, words, age_s
):
    began = time.time()
    engine.execute(MIGRATION + damage)
    findings = found(seqctl)
    assert {code: finding["severity"] for code, finding in findings.items()} == {code: severity}
    finding = findings[code]
    assert words in finding["text"]
    if age_s is not None:
        since = finding["since"] if isinstance(finding["since"], int) else parse_time(finding["since"])
        assert began - 1 <= since / 1e6 + age_s <= time.time() + 1
    path = f"{Path(require('psql')).parent}:{os.environ['PATH']}"
    shown = subprocess.check_output(
        finding["command"], shell=True, text=True, env=os.environ | {"PATH": path}
    )
    assert "row" in shown and "(0 rows)" not in shown


def test_old_failures_a_first_retry_and_a_slow_job_are_no_finding(seqctl, engine):
    engine.execute(MIGRATION + late("poll", "5 minutes") + rows("runs", 9, "failed", "2 days"))
    engine.execute(deliveries(9, "failed", "9 days") + deliveries(9, "pending", attempts=1))
    assert not found(seqctl)


def test_only_the_newest_rows_of_a_large_table_are_read_and_those_still_retrying(seqctl, engine, monkeypatch):
    monkeypatch.setattr("seqctl.monitor.open_sequence.MOST_ROWS", 100)
    engine.execute(
        MIGRATION + deliveries(7, "pending", "1 day", prefix="a") + deliveries(50, "failed", prefix="b")
    )
    engine.execute(deliveries(97, "delivered", prefix="c"))
    assert (
        "3 failed for good and 7 retrying, counting its newest" in found(seqctl)["failed_deliveries"]["text"]
    )


def test_the_switches_are_unknown_where_they_cannot_be_read(seqctl, engine, postgres_dsn):
    def switches(dsn):
        app = App(dsn)
        read = OpenSequence(app.stores.db)
        result = read.paused, read.disabled_channels
        app.close()
        return result

    role = f"reader_{engine.info.dbname}"
    engine.execute(MIGRATION + rows("runs", 1, "failed") + late("plan", "1 hour"))
    assert switches(postgres_dsn) == (False, [])
    engine.execute("insert into seq.flags values ('p2', 'global', false), ('p2', 'channel:sms', false)")
    assert switches(postgres_dsn) == (True, ["sms"])

    engine.execute(
        f"""create role {role} login; grant usage on schema seq to {role}; drop table seq.webhook_endpoints;
        grant select on seq.queue_messages, seq.queue_dead, seq.job_locks to {role};
        grant select (id, status) on seq.runs to {role}"""
    )
    os.environ["SEQ_DB_DSN"] = f"{postgres_dsn}?user={role}"
    assert switches(os.environ["SEQ_DB_DSN"]) == (None, None)
    findings = found(seqctl)
    assert findings.keys() == {"scheduler", "failed_runs", "open_sequence_unseen"}
    assert "seq.flags and seq.webhook_deliveries." in findings["open_sequence_unseen"]["text"]


@pytest.mark.parametrize("setting", ["open_sequence", "sequence_sweeps"])
def test_init_leaves_its_schema_alone(seqctl, engine, setting):
    Path("seqctl.toml").write_text(f"{setting} = true")
    assert "seq.queue_dead" not in seqctl("init", "--sql").out
    assert "oseq migrate" in seqctl("init").err
    assert found(seqctl).keys() == {"open_sequence_absent"}
    assert "has not made its tables" in seqctl("worker", "-q", "q", "--exec", "true", "--burst", code=3).err
    engine.execute(MIGRATION)
    assert not found(seqctl)


def test_a_worker_waits_for_its_tables(engine, tmp_path):
    Path("seqctl.toml").write_text("open_sequence = true")
    worker = WorkerProcess(["-q", "q", "--exec", "true", "--json"], tmp_path / "log", {})
    try:
        worker.await_logged("store_error")
        engine.execute(MIGRATION + "insert into seq.queue_messages (queue, payload) values ('q', '1')")
        worker.ready()
        assert worker.stop() == 0 and len(worker.logged("store_error")) == 1
    finally:
        worker.discard()


def test_a_worker_with_no_consumer_makes_no_message_tables(seqctl, engine):
    seqctl("worker", "--type", "t", "--exec", "true", "--burst")
    for command in (
        "jobs add t",
        "status",
        "queues stats",
        "queues pause default",
        "jobs why 1",
        "queues workers",
    ):
        seqctl(*command.split())
    engine.execute(MIGRATION)
