"""Commands that may only look, or that cannot see everything, say so."""

import os
import re
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from seqctl import App
from seqctl.messages.redis.client import LOOKING_ACL
from seqctl.monitor import metrics
from seqctl.monitor.overview import read_overview
from seqctl.monitor.trends import Trends
from seqctl.worker.log import Log
from tests.support.servers import Redis

LOOKING = ("status", "queues stats", "queues peek seq_email", "dead list", "dead causes", "dead export")


def one_waiting_and_one_dead():
    app = App()
    app.driver.archive(app.send_many("seq_email", [1, 2])[0], "max reads")
    app.close()


@pytest.fixture
def owner(seqctl, postgres_dsn):
    """The owner's connection to open-sequence's database. The environment names a role that may only SELECT."""
    seqctl("init", "--db", postgres_dsn)
    one_waiting_and_one_dead()
    with psycopg.connect(postgres_dsn, autocommit=True) as admin:
        role = f"reader_{admin.info.dbname}"
        admin.execute(
            f"""drop schema seqctl cascade;
            create table seq.job_locks (job text primary key, last_run_at timestamptz);
            insert into seq.job_locks values ('plan', '2026-01-01T00:00:00Z'), ('reap', null);
            create role {role} login; grant usage on schema seq to {role};
            grant select on all tables in schema seq to {role}"""
        )
        os.environ["SEQ_DB_DSN"] = f"{postgres_dsn}?user={role}"
        yield admin


def test_a_read_only_role_on_an_open_sequence_database(seqctl, owner):
    assert seqctl("health", "--json", code=1).json["jobs"] == {
        "plan": "2026-01-01T00:00:00.000Z",
        "reap": None,
    }
    for command in LOOKING:
        assert "seq_email" in seqctl(*command.split(), "--json").out
    assert "no_worker" not in seqctl("status", "--json").out  # its own workers are not on our record
    assert "changing also INSERT" in seqctl("dead", "requeue", "--all", "--yes", code=1).err
    refused = seqctl("dead", "remove", "--all", "--yes", "--export", "saved.jsonl", code=1)
    assert "saved.jsonl is whole" in refused.err
    assert "seqctl init" in seqctl("jobs", "list", code=2).err


def test_a_stalled_open_sequence_is_not_healthy(seqctl, owner):
    owner.execute("update seq.queue_messages set visible_at = now() - interval '20 minutes'")
    assert "down or behind" in seqctl("health", code=1).out
    assert "scheduler last ran" in seqctl("health", "--max-age", "1h", code=1).out
    owner.execute("update seq.job_locks set last_run_at = now()")
    seqctl("health", "--max-age", "1h")
    seqctl("health", code=1)


def test_what_open_sequence_may_hold_is_unknown_and_not_zero(seqctl, owner, postgres_dsn):
    os.environ["SEQ_DB_DSN"] = postgres_dsn
    with closing(App()) as app:
        app.stores.prepare()
        app.send("seq_sms", 1, delay_ms=60_000)
        owner.execute(  # as its worker reads a message
            "update seq.queue_messages set read_ct = 1, visible_at = now() + '2m' where queue = 'seq_email'"
        )
        overview, trends = read_overview(app.stores), Trends()
    status = seqctl("status", "--json").json
    counts = {row["queue"]: (row["active"], row["delayed"], row["retrying"]) for row in status["queues"]}
    assert (counts["seq_email"], counts["seq_sms"]) == ((None, None, None), (0, 1, 0))
    assert status["workers"] is seqctl("health", "--json", code=1).json["workers"] is None
    assert re.search(r"seq_email +messages +1 +0( +\?){4} ", seqctl("queues", "stats").out)
    served = metrics.render(overview, [], {}).decode()
    assert "seqctl_workers" not in served
    assert 'seqctl_queue_retrying{kind="messages",queue="seq_email"}' not in served
    for second in range(2):
        trends.add(overview, second)
    assert trends["seq_email", "messages"].out_per_s is None


def test_the_health_document_has_its_switches_and_its_own_times(seqctl, owner, postgres_dsn):
    os.environ["SEQ_DB_DSN"] = postgres_dsn
    assert seqctl("health", "--json", code=1).json["paused"] is None
    owner.execute(
        """create table seq.flags (key text, value boolean);
        insert into seq.flags values ('global', false), ('channel:sms', false), ('channel:email', true)"""
    )
    app = App()
    app.schedule("plan", every_ms=60_000)(lambda: None)
    app.run(burst=True, log=Log())
    app.close()
    health = seqctl("health", "--json", code=1).json
    assert (health["paused"], health["disabled_channels"]) == (True, ["sms"])
    assert health["flags"] == {"global": False, "channel:sms": False, "channel:email": True}
    assert health["jobs"]["plan"] == "2026-01-01T00:00:00.000Z"


def test_our_tables_do_not_lock_out_a_role_that_was_there_before(seqctl, owner, postgres_dsn):
    App(postgres_dsn).stores.prepare()
    for command in LOOKING:
        assert "seq_email" in seqctl(*command.split(), "--json").out
    assert "may not read schema seqctl" in seqctl("status").out
    assert "may not read schema seqctl" in seqctl("queues", "stats").err
    assert "cannot be checked" in seqctl("health", code=1).out
    assert "USAGE" in seqctl("jobs", "list", code=1).err
    assert "permission denied" in seqctl("init", code=1).err


def test_a_pause_that_cannot_reach_the_jobs_is_refused(seqctl, owner, postgres_dsn, redis_dsn):
    App(postgres_dsn).stores.prepare()
    on_redis = ("--backend", "redis", "--redis", redis_dsn)
    assert "may not read" in seqctl("queues", "pause", "mail", "--force", *on_redis, code=1).err


def test_a_redis_user_who_may_only_look(seqctl):
    with Redis() as redis:
        os.environ.update(SEQ_QUEUE="redis", SEQ_REDIS_DSN=redis.dsn)
        one_waiting_and_one_dead()

        def become(acl):
            redis.call("ACL", "SETUSER", "u", "reset", "on", ">a-password", "~*", "&*", *acl.split())
            os.environ["SEQ_REDIS_DSN"] = redis.dsn.replace("//", "//u:a-password@")

        become("+@read +@connection")
        assert LOOKING_ACL in seqctl("status", code=1).err
        become(LOOKING_ACL)
        for command in LOOKING:
            assert "seq_email" in seqctl(*command.split(), "--json").out
        assert "+@write" in seqctl("dead", "requeue", "--all", "--yes", code=1).err
        become(f"{LOOKING_ACL} +@write +@pubsub")
        assert seqctl("dead", "requeue", "--all", "--yes", "--json").json["requeued"] == 1


def test_no_command_pretends_to_reach_messages_in_memory(seqctl, lite):
    lite.enqueue("t")
    Path("seqctl.toml").write_text(
        'backend = "memory"\n[schedules.lost]\nevery_ms = 1000\nqueue = "q"\nsql = "select 1 as id"\n'
    )
    assert "inside the worker" in seqctl("health", code=1).out
    assert "cannot be checked" in seqctl("health", "--max-depth", 5, code=1).out
    assert "no command can pause" in seqctl("queues", "pause", "seq_email", code=2).err
    seqctl("queues", "pause", "default")
    seqctl("queues", "pause", "later", "--force")
    assert "would end with this command" in seqctl("schedules", "run", "lost", code=2).err


def test_a_redis_dsn_that_is_not_used_is_pointed_out(seqctl, lite, redis_dsn):
    assert "used only with" in seqctl("dead", "list", "--redis", redis_dsn).err
    assert "used only with" not in seqctl("dead", "list", "--redis", redis_dsn, "--backend", "sqlite").err
