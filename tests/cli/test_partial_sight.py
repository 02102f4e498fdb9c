"""Commands that may only look, or that cannot see everything, say so."""

import os
from pathlib import Path

import psycopg
import pytest

from seqctl import App
from seqctl.messages.redis.client import LOOKING_ACL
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
    assert seqctl("health", "--json").json["jobs"] == {"plan": "2026-01-01T00:00:00.000Z", "reap": None}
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
    seqctl("health", "--max-age", "1h")
    assert "scheduler last ran" in seqctl("status").out
    owner.execute("update seq.job_locks set last_run_at = now()")
    assert "scheduler last ran" not in seqctl("status").out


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
