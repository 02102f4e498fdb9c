"""Work that kills its worker or cannot be read ends up set aside, and its neighbours finish."""

import json
import sqlite3
from contextlib import closing

import psycopg
import pytest

from tests.process.rig import EMBEDDED, any_store, every_store, on_stores


def restart_until_drained(rig, most=12):
    for _ in range(most):
        if rig.start("--drain").wait() == 0 and not rig.left():
            return
    pytest.fail(f"work is left after {most} workers")


@every_store
def test_work_that_kills_its_worker_gives_up_and_its_neighbours_finish(rig):
    rig.configure(lease_ms=400)
    rig.put("before", "sleep", s=0.1)
    rig.put("poison", "kill")
    rig.put("after", "sleep", s=0.1)
    restart_until_drained(rig)
    assert rig.reasons().keys() == {"poison"}
    assert rig.reasons()["poison"].startswith("worker lost")
    assert len(rig.attempts("poison")) <= 5
    assert set(rig.names("end")) == {"before", "after"}
    assert max(entry["attempt"] for entry in rig.ledger("end")) <= (1 if rig.jobs else 4)


@on_stores("messages-redis")
def test_a_hook_that_kills_its_worker_is_skipped_in_the_end(rig):
    rig.configure(lease_ms=300, tries=1)
    rig.put("poison", "fail", hook="kill")
    restart_until_drained(rig)
    assert "on_exhausted was skipped" in rig.reasons()["poison"]
    assert rig.attempts("poison") == [1]


@any_store
def test_jobs_killed_during_a_shutdown_are_not_blamed(rig):
    rig.configure(lease_ms=500)
    id = rig.put("long", "wait")
    worker = rig.start()
    rig.await_ledger("start")
    worker.process.terminate()
    rig.await_draining()
    worker.discard()
    rig.configure()
    rig.start()
    rig.await_ledger("start", count=2)
    assert rig.app.stores.jobs.get(id).interruptions == 0


def damage(rig, sql):
    if rig.store == "postgres":
        with psycopg.connect(rig.dsn) as connection:
            connection.execute(sql)
    else:
        with closing(sqlite3.connect(rig.app.stores.db.path)) as connection, connection:
            connection.execute(sql.replace("seqctl.", "seqctl_").replace("seq.", "seq_"))


@on_stores("jobs-postgres", "messages-postgres", *EMBEDDED)
def test_damaged_rows_are_set_aside_and_the_work_behind_them_runs(rig):
    table, used = ("seqctl.jobs", "attempts") if rig.jobs else ("seq.queue_messages", "read_ct")
    spent, broken = rig.put("spent", "fail"), rig.put("broken")
    damage(rig, f"update {table} set {used} = 1000 where id = {spent}")
    # jsonb holds only valid JSON, but that includes a number that no program can read.
    text = "1e999" if (rig.kind, rig.store) == ("messages", "postgres") else '{"a": '
    damage(rig, f"update {table} set payload = '{text}' where id = {broken}")
    good = rig.put_quick(5)
    rig.drain()
    assert rig.names("end") == good
    assert len(rig.attempts("spent")) <= 1
    noun = "jobs" if rig.jobs else "dead"
    assert {item["id"] for item in json.loads(rig.command(noun, "list", "--json").stdout)} == {spent, broken}
    assert rig.command(noun, "show", broken).returncode == 0
    assert rig.left() == []
