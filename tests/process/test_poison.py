"""Work that kills its worker or cannot be read ends up set aside, and its neighbours finish."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from seqctl.schedules.store import ScheduleStore
from seqctl.worker.children.uses import MOST_CANDIDATES
from tests.process.rig import EMBEDDED, any_store, every_store, on_stores
from tests.process.test_timeouts import SOON_STUCK
from tests.support.waiting import wait_for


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
    assert "child process, which was killed by SIGKILL" in rig.reasons()["poison"]
    assert len(rig.attempts("poison")) == 3
    assert set(rig.names("end")) == {"before", "after"}
    assert max(entry["attempt"] for entry in rig.ledger("end")) <= (1 if rig.jobs else 4)


@on_stores("messages-redis")
def test_a_hook_that_kills_its_worker_runs_in_a_child_in_the_end(rig):
    rig.configure(lease_ms=300, tries=1)
    rig.put("poison", "fail", hook="kill")
    restart_until_drained(rig)
    assert "on_exhausted did not finish: its child process was killed by SIGKILL" in rig.reasons()["poison"]


def lose_twice(rig):
    damage(rig, "update seqctl.jobs set interruptions = 2")


@any_store
def test_many_candidates_share_a_few_children_while_other_work_goes_on(rig):
    names = rig.put_quick(40, do="wait_deafly")
    lose_twice(rig)
    worker = rig.start("--concurrency", "50")
    rig.await_ledger("start", count=MOST_CANDIDATES)
    rig.put("urgent")
    assert rig.await_ledger("end", "urgent")[0]["pid"] == worker.pid
    rig.open_gate()
    rig.await_empty()
    assert rig.names("end") == sorted([*names, "urgent"])
    assert len({entry["pid"] for entry in rig.ledger("end")} - {worker.pid}) == MOST_CANDIDATES


@any_store
def test_a_candidate_that_hangs_with_the_gil_times_out_in_a_child_at_every_attempt(rig):
    rig.configure(tries=2, timeout_ms=300)
    rig.put("hang", "hold_the_gil", s=600, options={"order_key": "no reason to end the worker"})
    lose_twice(rig)
    rig.drain(patches=SOON_STUCK)
    assert rig.reasons() == {"hang": "Job timed out after 300ms"} and rig.attempts("hang") == [1, 2]


@any_store
def test_a_candidate_that_is_only_slow_finishes_its_work_as_it_would_in_a_thread(rig):
    rig.configure(timeout_ms=200)
    rig.put("slow", "wait_deafly")
    rig.put("listening", "wait", gate="never")
    lose_twice(rig)
    worker = rig.start()
    rig.await_ledger("signalled", "listening")
    wait_for(lambda: worker.logged("overrun"))
    rig.open_gate()
    assert rig.await_ledger("end", "slow")[0]["pid"] != worker.pid
    rig.await_empty()
    assert rig.attempts("slow") == [1] and "slow" not in rig.reasons()


@any_store
def test_where_no_child_can_be_made_candidates_take_turns_and_other_work_goes_on(rig):
    rig.put("first", "wait_deafly")
    rig.put("second")
    lose_twice(rig)
    Path("once.py").write_text("from tests.process.tasks import app\nopen('imported', 'x').close()")
    worker = rig.start("--app", "once:app", "-q", "default", app=False)
    [first] = rig.await_ledger("start", "first")
    rig.put("behind")
    rig.await_ledger("end", "behind")
    assert first["pid"] == worker.pid and "raised FileExistsError" in worker.output
    assert rig.names("start") == ["behind", "first"]
    rig.open_gate()
    rig.await_ledger("end", "second")


ROWS = """
import os
from seqctl import App, Row
app = App()

def set_status(message, status):
    message.conn.execute(f"update orders set status = '{status}' where id = {message.row['id']}")

@app.consumer("ship", row=Row("orders", key="id", todo={"status": "new"}), on_exhausted=set_status, max_reads=1,
              visibility_ms=300)
def ship(message):
    if message.row["id"] == 1 or message.read_count == 1:
        os._exit(3)
    set_status(message, "sent")
"""
TICKS = """
import os
from seqctl import App
app = App()
app.schedule("deadly", every_ms=100)(lambda: os._exit(4))
app.schedule_job("innocent", "unhandled", every_ms=100, queue="elsewhere")
"""
BLAME = "worker lost: this {} is the cause. It was run again in a child process, which exited with code {}"


@on_stores("messages-postgres", "messages-sqlite")
def test_row_checks_and_their_hooks_run_in_a_child_too(rig):
    Path("shop.py").write_text(ROWS)
    damage(rig, "create table orders as select 1 as id, 'new' as status union select 2, 'new'")
    rig.app.send_many("ship", [{"id": 1}, {"id": 2}])
    assert [rig.start("--app", "shop:app", "--drain", app=False).wait() for _ in range(2)] == [3, 0]
    with connect(rig) as connection:
        statuses = [status for (status,) in connection.execute("select status from orders order by id")]
    assert statuses == [BLAME.format("message", 3), "sent"]


@any_store
def test_ticks_run_in_a_child_too_and_what_they_did_comes_back(rig):
    Path("shop.py").write_text(TICKS)
    rig.configure(lease_ms=300)
    assert rig.start("--app", "shop:app", app=False).wait() == 4
    damage(rig, "delete from seqctl.jobs")
    damage(rig, "update seqctl.schedules set interruptions = 2, position = null")
    worker, store = rig.start("--app", "shop:app", app=False), ScheduleStore(rig.app.stores.db)
    # A deadly schedule stays a candidate. The other's next tick, in the worker, knows the job that the child added.
    wait_for(lambda: worker.output.count(BLAME.format("schedule", 4)) >= 6, 60)  # twice in each line
    wait_for(lambda: store.named(["innocent"])["innocent"][0].last_outcome == "skipped")
    assert len(rig.left()) == 1
    assert any("innocent" in line["message"] for line in worker.logged("candidate"))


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


def connect(rig):
    return closing(
        psycopg.connect(rig.dsn) if rig.store == "postgres" else sqlite3.connect(rig.app.stores.db.path)
    )


def damage(rig, sql):
    with connect(rig) as connection:
        connection.execute(
            sql if rig.store == "postgres" else sql.replace("seqctl.", "seqctl_").replace("seq.", "seq_")
        )
        connection.commit()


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
