"""What a handler is given, and what it cannot leave behind for the next."""

import asyncio
import decimal
import pickle
import sqlite3
import threading
from contextlib import closing
from contextvars import ContextVar

import psycopg
import pytest

from seqctl import NonRetryableError

tenant = ContextVar("tenant", default=None)
on_sqlite = pytest.mark.parametrize("dsn", ["sqlite"], indirect=True)


def public(work):
    return {name for name in dir(work) if not name.startswith("_")}


@on_sqlite
def test_a_job_and_a_message_show_only_their_documented_names_and_can_be_pickled(app, harness):
    seen = {}
    app.job("t")(lambda job: seen.update(job=job, copy=pickle.loads(pickle.dumps(job))))
    app.consumer("q")(lambda message: seen.update(message=message))
    id = app.enqueue("t", {"n": 1}, priority=2, order_key="k")
    app.send("q")
    harness.run()
    shared = {"id", "queue", "payload", "signal", "remaining_ms", "stopping"}
    assert public(seen["job"]) == shared | {"type", "attempt", "priority", "order_key", "progress", "detach"}
    assert public(seen["message"]) == shared | {"read_count", "row", "conn"}
    copy = seen["copy"]
    assert (copy.id, copy.type, copy.payload, copy.priority, copy.order_key) == (id, "t", {"n": 1}, 2, "k")


@on_sqlite
@pytest.mark.parametrize("toml", ["concurrency = 1"])
@pytest.mark.parametrize("where", ["function", "coroutine", "hook", "started", "completed", "schedule"])
def test_no_context_variable_reaches_the_next_piece_of_work(app, harness, where):
    seen = []

    def look_then_set(*_):
        seen.append((tenant.get(), decimal.getcontext().prec))
        tenant.set("acme")
        decimal.getcontext().prec = 3

    async def coroutine(job):
        look_then_set()

    def give_up(message):
        raise NonRetryableError

    app.job("t")({"function": look_then_set, "coroutine": coroutine}.get(where, lambda job: None))
    app.consumer("q", on_exhausted=look_then_set if where == "hook" else None)(give_up)
    if where in ("started", "completed"):
        app.on(where)(look_then_set)
    for n in range(5 * (where == "schedule")):
        app.schedule(f"s{n}", every_ms=1000)(look_then_set)
    app.enqueue_many("t", range(5))
    app.send_many("q", range(5))
    harness.run()
    assert seen == [(None, 28)] * 5


@on_sqlite
def test_what_a_started_listener_sets_reaches_its_own_handler(app, harness):
    seen = []
    app.on("started")(lambda event: tenant.set(event.job.payload))
    app.job("t")(lambda job: seen.append((job.payload, tenant.get())))
    app.enqueue_many("t", ["a", "b"])
    harness.run()
    assert sorted(seen) == [("a", "a"), ("b", "b")]


@pytest.mark.parametrize("how", ["function", "coroutine", "transaction"])
def test_a_job_can_enqueue_its_successor_under_its_own_dedupe_key(app, dsn, harness, how):
    ran = []

    def function(job):
        ran.append(job.payload)
        if job.payload < 3 and how == "transaction":
            lite = dsn.startswith("sqlite")
            connection = sqlite3.connect(dsn.removeprefix("sqlite:///")) if lite else psycopg.connect(dsn)
            with closing(connection):
                app.enqueue("t", job.payload + 1, dedupe_key="chain", conn=connection)
                connection.commit()
        elif job.payload < 3:
            app.enqueue("t", job.payload + 1, dedupe_key="chain")

    async def coroutine(job):
        ran.append(job.payload)
        if job.payload < 3:
            await asyncio.create_task(app.aenqueue("t", job.payload + 1, dedupe_key="chain"))

    app.job("t")(coroutine if how == "coroutine" else function)
    app.enqueue("t", 0, dedupe_key="chain")
    harness.drain()
    assert ran == [0, 1, 2, 3]


def test_only_the_running_job_passes_its_key_and_only_once(app, harness):
    ids = []

    @app.job("t", base_delay_ms=0)
    def handler(job):
        if job.payload == "first":
            stranger = threading.Thread(target=lambda: ids.append(app.enqueue("t", "other", dedupe_key="d")))
            stranger.start()
            stranger.join()
            ids.extend(app.enqueue("t", "successor", dedupe_key="d", delay_ms=1000) for _ in range(2))
            assert job.attempt == 2

    first = app.enqueue("t", "first", dedupe_key="d")
    harness.run()
    [successor] = harness.jobs()
    assert successor["payload"] == "successor" and ids == [first, *[successor["id"]] * 5]


def test_a_late_answer_for_one_attempt_does_not_touch_the_next(app, harness):
    app.job("t", base_delay_ms=0)(lambda job: job.detach(f"upload-{job.attempt}"))
    id = app.enqueue("t")
    harness.run()
    assert app.fail(id, "rejected", external_id="upload-1")
    harness.run()
    assert not app.fail(id, "rejected", external_id="upload-1")
    assert not app.complete(id, external_id="upload-1")
    assert [(job["attempts"], job["external_id"]) for job in harness.jobs()] == [(1, "upload-2")]
    assert app.complete(id, external_id="upload-2") and harness.jobs() == []
