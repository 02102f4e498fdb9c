"""seqctl running and seqctl tail, beside a live worker."""

import asyncio
import json
import signal
import threading
from contextlib import contextmanager

import psycopg
import pytest

from seqctl import NonRetryableError
from seqctl.db.dsn import postgres_params
from seqctl.monitor import running
from seqctl.monitor.tail import Tail
from seqctl.worker import heartbeat
from seqctl.worker.history.meter import SAMPLE_SIZE
from seqctl.worker.log import Log
from seqctl.worker.registry import Report, Running, WorkerRegistry
from tests.cli.conftest import use
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for


@contextmanager
def working(app):
    """Yields an event, which is set just before the worker stops."""
    worker, done = app.worker(log=Log()), threading.Event()
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield done
    finally:
        done.set()
        worker.stop()
        thread.join()


def listed(seqctl, count):
    wait_for(lambda: len(seqctl("running", "--json").json) == count, interval=0.1)


def test_stacks_say_where_a_thread_a_coroutine_and_a_timed_out_attempt_are(db_app, seqctl):
    def call_the_bank(password):
        done.wait()

    async def call_the_shop():
        while not done.is_set():
            await asyncio.sleep(0.05)

    async def order(message):
        await call_the_shop()

    db_app.job("charge", timeout_ms=600_000)(lambda job: call_the_bank("postgres://me:hunter2@db"))
    db_app.job("slow", timeout_ms=50, max_attempts=1)(lambda job: done.wait())
    db_app.consumer("orders")(order)
    with working(db_app) as done:
        id = db_app.enqueue("charge", None)
        db_app.enqueue("slow", None)
        db_app.send("orders", None)
        listed(seqctl, 3)
        wait_for(lambda: "timed out" in seqctl("running").out, interval=0.1)
        items = {item["type"]: item for item in seqctl("running", "--stack", "--json").json}
        assert "999" in seqctl("running", 999, code=1).err
    charge = items["charge"]
    assert (charge["id"], charge["queue"], charge["past_timeout"]) == (id, "default", False)
    assert charge["stack"].startswith(f'File "{__file__}"')
    assert "in call_the_bank" in charge["stack"]
    assert "hunter2" not in charge["stack"]
    assert "in call_the_shop" in items["orders"]["stack"]
    assert items["slow"]["past_timeout"]
    assert "done.wait()" in items["slow"]["stack"]


def test_a_list_that_is_cut_says_so_and_stack_finds_the_rest_even_if_it_blocks_the_loop(
    lite, seqctl, monkeypatch
):
    async def blocking(job):
        done.wait()

    monkeypatch.setattr(heartbeat, "MAX_RUNNING", 1)
    lite.job("first")(lambda job: done.wait())
    lite.job("blocking")(blocking)
    with working(lite) as done:
        lite.enqueue("first", None)
        listed(seqctl, 1)
        id = lite.enqueue("blocking", None)
        wait_for(lambda: "1 more are running" in seqctl("running").err, interval=0.1)
        assert "Add --stack" in seqctl("running", id, code=1).err
        assert "in blocking\n    done.wait()" in seqctl("running", id, "--stack").out


def claims_to_run(app, worker, id):
    report = Report("box", 7, running=[Running("jobs", "charge", id, 90_000, "default")])
    WorkerRegistry(app.stores.db).heartbeat(worker, report, draining=False)


def test_a_worker_that_does_not_answer_is_reported(lite, seqctl, monkeypatch):
    monkeypatch.setattr(running, "ANSWER_WITHIN_S", 0.1)
    earlier = lite.stores.db.now() - 60_000_000
    claims_to_run(lite, "frozen", "1")
    lite.stores.db.clock = lambda: earlier
    claims_to_run(lite, "gone", "2")
    result = seqctl("running", "--stack", "--json", code=1)
    assert [(item["id"], item["stack"]) for item in result.json] == [("1", None)]
    assert "frozen (box, pid 7) did not answer" in result.err
    assert "gone (box, pid 7) has not answered for 1 min" in result.err
    assert "It was running job charge 2" in seqctl("running", 2, code=1).err


@pytest.fixture
def reader_dsn(postgres_dsn):
    """A role that may only read, on a store with tables."""
    use({"db_dsn": postgres_dsn})
    role = f"reader_{postgres_params(postgres_dsn)['dbname']}"
    with psycopg.connect(postgres_dsn) as conn:
        conn.execute(f"create role {role} login password 'reader-pw-7c1e'")
        conn.execute(f"grant usage on schema seq, seqctl to {role}")
        conn.execute(f"grant select on all tables in schema seq, seqctl to {role}")
    return "postgresql://{role}:reader-pw-7c1e@{host}:{port}/{dbname}".format(
        role=role, **postgres_params(postgres_dsn)
    )


def test_a_read_only_role_can_list_and_chart_and_is_told_that_stacks_need_a_write(
    postgres_dsn, reader_dsn, seqctl
):
    claims_to_run(use({"db_dsn": postgres_dsn}), "w", "1")
    seqctl("history", "--db", reader_dsn)
    result = seqctl("running", "--stack", "--db", reader_dsn, code=1)
    assert "charge" in result.out
    assert "read-only role" in result.err


def test_a_role_that_cannot_read_errors_is_not_told_that_nothing_is_retrying(
    postgres_dsn, reader_dsn, seqctl
):
    with psycopg.connect(postgres_dsn) as conn:
        conn.execute(f"revoke usage on schema seqctl from {postgres_params(reader_dsn)['user']}")
    result = seqctl("queues", "peek", "seq_email", "--retrying", "--db", reader_dsn, code=1)
    assert "may not read" in result.err


def handle(work):
    if work.payload:
        raise NonRetryableError(f"{work.payload} at postgres://me:hunter2@db\nmore")


def following(spawn, *flags):
    tail = spawn("tail", *flags)
    next(line for line in tail.stderr if line.startswith("Following"))
    return tail


def test_tail_follows_as_a_read_only_role_through_an_outage_until_ctrl_c(
    postgres, postgres_dsn, reader_dsn, spawn
):
    app = use({"db_dsn": postgres_dsn})
    app.job("mail")(handle)
    app.consumer("hooks")(handle)
    app.enqueue("mail", "before it began")
    app.run(burst=True, log=Log())
    with Proxy(postgres.port) as proxy:
        tail = following(spawn, "--json", "--db", proxy.route(reader_dsn))
        id = app.enqueue("mail", None)
        app.run(burst=True, log=Log())
        first = json.loads(tail.stdout.readline())
        assert (first["id"], first["type"], first["outcome"], first["error"]) == (
            id,
            "mail",
            "completed",
            None,
        )
        proxy.refuse()
        assert "Trying again" in tail.stderr.readline()
        app.send("hooks", "refused")
        app.run(burst=True, log=Log())
        proxy.resume()
        second = json.loads(tail.stdout.readline())
        assert (second["kind"], second["outcome"]) == ("messages", "failed")
        assert second["error"].startswith("refused at ")
        assert "hunter2" not in second["error"]
        tail.send_signal(signal.SIGINT)
        assert (tail.wait(30), tail.stdout.read()) == (130, "")


def test_tail_filters_and_ends_when_its_reader_does(lite, spawn):
    lite.job("mail")(handle)
    lite.job("other")(handle)
    tail = following(spawn, "--failures", "--type", "mail")
    lite.enqueue("other", "unwanted")
    lite.enqueue("mail", None)
    id = lite.enqueue("mail", "refused")
    lite.run(burst=True, log=Log())
    assert f"Z failed    default/mail {id} in " in tail.stdout.readline()
    tail.stdout.close()
    assert tail.wait(30) == 0


def test_in_a_flood_failures_and_rare_types_are_kept_and_the_rest_are_counted(lite):
    lite.configure(concurrency=200)
    lite.job("mail")(handle)
    lite.job("rare")(handle)
    tail = Tail(lite.stores.db, lambda series: True)
    lite.enqueue_many("mail", [None] * 3000 + ["bad"] * 20)
    lite.enqueue("rare", None)
    lite.run(burst=True, log=Log())
    page = tail.read()
    assert (sum(event.is_failure for event in page.events), page.failures_left_out) == (20, 0)
    assert any(event.series.type == "rare" for event in page.events)
    assert page.successes_left_out == 3021 - len(page.events) > 0

    lite.enqueue_many("mail", [None] * 50 + ["bad"] * 10 * SAMPLE_SIZE)
    lite.run(burst=True, log=Log())
    page = tail.read()
    assert all(event.is_failure for event in page.events)
    assert (page.successes_left_out, page.failures_left_out + len(page.events)) == (50, 10 * SAMPLE_SIZE)


ISOLATED = """
import re
from pathlib import Path
from seqctl import App

app = App()

@app.job("parse", isolate=True, timeout_ms=600_000)
def parse(job):
    Path("began").touch()
    re.match("(a*)*b", "a" * 80)
"""


def test_a_stack_comes_from_a_child_process_that_is_stuck_in_c(lite, seqctl, spawn, tmp_path):
    (tmp_path / "tasks.py").write_text(ISOLATED)
    id = lite.enqueue("parse", None)
    spawn("worker", "--app", "tasks:app")
    wait_for((tmp_path / "began").exists)
    listed(seqctl, 1)
    stack = seqctl("running", id, "--stack", "--json").json[0]["stack"]
    assert stack.startswith(f'File "{tmp_path / "tasks.py"}", line 11, in parse\n  re.match(')
