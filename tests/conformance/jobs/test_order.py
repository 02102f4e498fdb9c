"""Which job starts next: priority, delays, expiry and order keys."""

import os
import sqlite3
from contextlib import closing

import psycopg
import pytest

from seqctl import NonRetryableError
from seqctl.jobs.heads import NEW_KEYED_PER_SCAN
from tests.conformance.jobs.stepping import ids
from tests.support.waiting import wait_for


@pytest.mark.parametrize("at_once", [1, 100])
def test_priority_then_run_time_then_creation_across_types(app, harness, worker, at_once):
    low = app.enqueue("a", priority=-1)
    later = app.enqueue("b", delay_ms=20)
    sooner = app.enqueue("a", delay_ms=10, requires_network=False)
    ties = [app.enqueue(type) for type in "babbaab"]
    urgent = app.enqueue("b", priority=5, delay_ms=30)
    app.enqueue("a", priority=9, delay_ms=31)
    harness.clock.advance(30)
    w, order = worker("a", "b"), []
    while jobs := w.claim(at_once):
        order += ids(jobs)
    assert order == [urgent, *ties, sooner, later, low]


def test_many_priorities_keep_their_order(app, harness):
    seen = []
    app.job("a", concurrency=1)(lambda job: seen.append(job.priority))
    for priority in range(-40, 40):
        app.enqueue("a", priority=priority)
    harness.run()
    assert seen == list(range(39, -41, -1))


@pytest.mark.parametrize("order_key", [None, "k"])
def test_an_urgent_job_that_arrives_mid_drain_goes_next(app, worker, order_key):
    w = worker("t")
    app.enqueue_many("t", range(50))
    running = w.claim(1)
    w.step(0)
    urgent = app.enqueue("t", priority=1, order_key=order_key)
    wake_fd, write_fd = os.pipe()
    w.source.wait(wake_fd, 30)
    os.close(wake_fd), os.close(write_fd)
    assert ids(w.step(1, running).claimed) == [urgent]


def test_a_job_behind_the_cursor_is_found_without_a_fresh_start(app, harness, worker):
    w = worker("t")
    first, _ = app.enqueue_many("t", range(2))
    other = worker("t")
    [held] = other.claim(1)
    w.claim()
    other.fail(held, NonRetryableError())
    app.retry(first)
    assert ids(wait_for(lambda: w.step(1).claimed)) == [first]


def test_a_delay_postpones_the_first_attempt_and_sets_a_timer(app, harness, worker):
    w = worker("t")
    id = app.enqueue("t", delay_ms=5000)
    assert w.claim() == []
    assert w.source.next_due_at() == harness.clock() + 5_000_000
    harness.clock.advance(4999)
    assert w.claim() == []
    harness.clock.advance(1)
    assert ids(w.step(1).claimed) == [id]


def test_promote_makes_a_pending_job_due_and_may_raise_its_priority(app, worker):
    plain, _ = app.enqueue_many("t", range(2))
    delayed, urgent = app.enqueue_many("t", range(2), delay_ms=1000)
    assert app.stores.jobs.promote(delayed) and app.stores.jobs.promote(urgent, 1)
    w = worker("t")
    assert ids(w.claim(2)) == [urgent, plain] and ids(w.claim())[1:] == [delayed]
    assert not any(app.stores.jobs.promote(id) for id in (plain, "999999999", "x"))


def test_the_store_can_say_what_a_job_waits_for(app, worker):
    store = app.stores.jobs
    first, _ = app.enqueue_many("t", range(2), order_key="k")
    assert (store.first_of_key("default", "k"), store.first_of_key("default", "other")) == (int(first), None)
    worker("t").claim()
    assert (store.first_of_key("default", "k"), store.store.types.running("t", "default")) == (int(first), 1)
    mine = app.enqueue_many("t", range(4))[2]
    for options in ({"priority": 1}, {"priority": 1, "delay_ms": 1}, {"priority": -1}, {}):
        app.enqueue("u", requires_network=False, **options)
    job = app.stores.jobs.get(mine)
    assert [store.count_ahead(job, *given) for given in ((["t"], 9), (["t", "u"], 9), (["t", "u"], 1))] == [
        2,
        3,
        1,
    ]


def test_ttl_drops_pending_jobs_only(app, harness, worker, events):
    w = worker("t")
    app.enqueue_many("t", range(4), ttl_ms=100)
    active, detached, failed, backing_off = w.claim()
    w.detach(detached)
    w.fail(failed, NonRetryableError())
    w.fail(backing_off)
    w.online = False
    doomed = [app.enqueue("t", ttl_ms=100), app.enqueue("unhandled", ttl_ms=100), backing_off.id]
    doomed.append(app.enqueue("t", ttl_ms=100, delay_ms=99.5, requires_network=False))
    harness.clock.advance(99)
    assert w.claim() == [] and len(harness.jobs()) == 7
    harness.clock.advance(1)
    assert w.claim() == []
    assert [job["id"] for job in harness.jobs()] == ids([active, detached, failed])
    assert sorted(event.job.id for event in events if event.name == "expired") == sorted(doomed)


def test_an_expired_job_never_starts_even_before_it_is_deleted(app, harness, worker):
    w = worker("t")
    app.enqueue_many("t", range(2), ttl_ms=100)
    w.claim(1)
    harness.clock.advance(100)
    assert w.step(1).claimed == []


def test_a_key_runs_one_at_a_time_oldest_first_across_workers_types_and_priorities(app, worker):
    workers = worker("a", "b"), worker("a", "b")
    of_key = [app.enqueue(type, order_key="k", priority=n) for n, type in enumerate("abba")]
    for turn, id in enumerate(of_key):
        mine, other = workers[turn % 2], workers[1 - turn % 2]
        [job] = mine.claim()
        assert job.id == id and other.claim() == []
        mine.complete(job)


def test_different_keys_and_queues_run_in_parallel(app, worker):
    w = worker("t", u={"queue": "other"})
    stored = app.enqueue_many("t", [1, 2, 1, 2, 3], order_key=lambda payload: payload)
    elsewhere = app.enqueue("u", order_key=1, queue="other")
    assert ids(w.claim()) == [stored[0], stored[1], stored[4]]
    assert ids(w.claim(queue="other")) == [elsewhere]


def test_the_next_job_of_a_key_starts_in_the_round_trip_that_settles_the_last(app, worker):
    w = worker("t")
    of_key = app.enqueue_many("t", range(3), order_key="k")
    running = w.claim()
    for id in of_key[1:]:
        running = w.step(5, running).claimed
        assert ids(running) == [id]


def test_a_retry_holds_up_its_key_but_no_unkeyed_job(app, harness, worker):
    w = worker("t")
    first, _ = app.enqueue_many("t", range(2), order_key="k")
    plain, after = app.enqueue_many("t", range(2))
    for job in w.claim(2):
        w.fail(job)
    assert ids(w.claim()) == [after]
    harness.clock.advance(1000)
    assert ids(w.claim()) == [first, plain]


@pytest.mark.parametrize("head", [{"delay_ms": 1000}, {"type": "unhandled"}, {"requires_network": True}])
def test_a_head_that_cannot_start_blocks_its_key_until_it_is_removed(app, worker, head):
    w = worker("t")
    w.online = False
    first = app.enqueue(**{"type": "t", "requires_network": False} | head, order_key="k")
    second = app.enqueue("t", order_key="k", requires_network=False)
    assert w.claim() == []
    app.remove(first)
    assert ids(w.claim()) == [second]


def test_an_expired_head_frees_its_key(app, harness, worker):
    w = worker("t")
    app.enqueue("t", order_key="k", delay_ms=5, ttl_ms=10)
    second = app.enqueue("t", order_key="k")
    assert w.claim() == []
    harness.clock.advance(10)
    assert ids(w.claim()) == [second]


@pytest.mark.parametrize("second_is_running", [False, True])
def test_a_failed_job_stops_blocking_and_retry_restores_its_place(app, worker, second_is_running):
    w = worker("t")
    first, second, third = app.enqueue_many("t", range(3), order_key="k")
    w.fail(*w.claim(), NonRetryableError())
    running = w.claim() if second_is_running else []
    app.retry(first)
    if running:
        assert ids(running) == [second] and w.claim() == []
        w.complete(*running)
    order = []
    while jobs := w.claim():
        order += ids(jobs)
        w.complete(*jobs)
    assert order == ([first, third] if running else [first, second, third])


def test_keys_are_text_and_are_compared_exactly(app, worker):
    keys = ["1", "01", "1.0", "a", "A", "a ", "null", "[1]", "'\"\\", "a\tb\n", "👩\u200d💻", "😀" * 255]
    first = app.enqueue_many("t", keys, order_key=lambda key: key)
    second = app.enqueue_many("t", keys, order_key=lambda key: key)
    w = worker("t")
    running = w.claim()
    assert ids(running) == first and [job.order_key for job in running] == keys
    w.complete(*running)
    assert ids(w.claim()) == second


def test_burst_reaches_a_job_behind_a_full_inbox(app, harness):
    seen = []
    app.job("t")(lambda job: seen.append(job.id))
    app.enqueue_many("unhandled", range(NEW_KEYED_PER_SCAN * 2), order_key=lambda n: n)
    id = app.enqueue("t", order_key="mine")
    harness.run()
    assert seen == [id]


def test_a_keyed_batch_that_commits_in_parts_strands_nothing(app, dsn, worker):
    """On a connection in autocommit mode, a worker can finish one statement's jobs before the next is sent."""
    w, big = worker("t"), "x" * 1_000_000
    plan = app.client.plan(app.client.new_jobs("t", [big] * 4, {"order_key": "k"}))
    done = 0
    inserts = next(plan)
    assert len(inserts) > 1
    for insert in inserts:
        app.stores.db.run(insert)
        while jobs := w.claim():
            done += w.complete(*jobs)
    assert done == 4


def test_a_long_transaction_blocks_no_worker_and_no_producer(app, dsn, worker):
    """SQLite has one writer at a time, so there the promise is only that the jobs wait for the commit."""
    w = worker(t={"concurrency": 5})
    w.claim()
    on_postgres = dsn.startswith("postgres")
    with closing(psycopg.connect(dsn) if on_postgres else sqlite3.connect(app.stores.db.path)) as conn:
        late = app.enqueue("t", order_key="k", dedupe_key="d", conn=conn)
        if on_postgres:
            meanwhile = app.enqueue("t", order_key="k", dedupe_key="other")
            [job] = w.claim()
            assert job.id == meanwhile and w.complete(job)
            app.stores.pause("default", None, None)
            app.stores.resume("default")
        assert app.stores.jobs.get(late) is None
        conn.commit()
    assert ids(w.claim()) == [late]
