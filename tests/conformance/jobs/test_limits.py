"""Concurrency, rate limits, pauses, and types that live in other queues."""

import threading
from collections import Counter

import pytest

from seqctl import App, Rate
from seqctl.worker import poller
from tests.conformance.jobs.stepping import LEASE_MS, ids
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("toml", "size"), [("", 3), ("concurrency = 9\n[queues.default]\nconcurrency = 5", 5)]
)
def test_a_queue_runs_as_many_at_once_as_its_concurrency(app, harness, size):
    together, active = threading.Barrier(size), []

    @app.job("t", max_attempts=1)
    def handler(job):
        together.wait(20)
        active.append(len(harness.jobs("active")))
        together.wait(20)

    app.enqueue_many("t", range(size * 2))
    harness.run()
    assert harness.jobs() == [] and set(active) == {size}


def test_a_type_with_no_handler_waits_and_holds_up_nothing(app, harness):
    app.job("t")(lambda job: None)
    waiting = app.enqueue("unknown", priority=9)
    app.enqueue("t")
    app.run(drain=True)
    assert [(job["id"], job["state"], job["attempts"]) for job in harness.jobs()] == [(waiting, "pending", 0)]
    app.job("unknown")(lambda job: None)
    harness.run()
    assert harness.jobs() == []


def test_type_concurrency_holds_across_workers_and_holds_up_no_other_type(app, worker):
    one, two = (worker("free", slow={"concurrency": 2}) for _ in range(2))
    app.enqueue_many("slow", range(3), priority=1)
    app.enqueue_many("slow", range(3), priority=1, requires_network=False)
    app.enqueue_many("slow", range(3))
    app.enqueue_many("free", range(3))
    [first] = one.claim(1)
    assert Counter(job.type for job in two.claim()) == {"slow": 1, "free": 3}
    assert one.claim() == []
    assert len(one.step(5, [first]).claimed) == 1


def test_the_limits_of_the_latest_worker_bind_the_earlier_ones(app, worker):
    old = worker("t")
    old.claim()
    worker(t={"concurrency": 1}).claim()
    app.enqueue_many("t", range(3))
    assert len(old.claim()) == 1


def test_two_a_second_starts_two_two_and_one(app, harness):
    began, starts = harness.clock(), []
    app.job("t", rate=Rate(2, 1000))(lambda job: starts.append((harness.clock() - began) / 1000))
    app.enqueue_many("t", range(5))
    assert harness.drain() == 2000
    assert starts == [0, 0, 1000, 1000, 2000]


@pytest.mark.parametrize("dsn", ["postgres"], indirect=True)
def test_a_timer_wakes_a_job_that_the_rate_held_back(app, dsn, monkeypatch):
    """On SQLite any write wakes a worker, its own heartbeat too, which would hide a missing timer."""
    monkeypatch.setattr(poller, "POLL_S", 600)
    app.configure(db_dsn=dsn)
    ran = []
    app.job("t", rate=Rate(1, 100))(ran.append)
    app.enqueue_many("t", range(3))
    thread = threading.Thread(target=app.run)
    thread.start()
    try:
        wait_for(lambda: len(ran) == 3)
    finally:
        app.stop()
        thread.join()
        app.close()
    assert [job.payload for job in ran] == [0, 1, 2]


def test_the_rate_window_rolls_across_workers_and_counts_retries(app, harness, worker):
    one, two = (worker("free", t={"rate": Rate(2, 60), "base_delay_ms": 0}) for _ in range(2))
    app.enqueue("t")
    one.fail(*one.claim())
    harness.clock.advance(40)
    assert [job.attempt for job in two.claim()] == [2]
    app.enqueue_many("t", range(3))
    free = app.enqueue("free")
    harness.clock.advance(19)
    assert ids(one.claim()) == [free]
    assert one.source.next_due_at() == harness.clock() + 1000
    harness.clock.advance(1)
    assert len(one.claim()) == 1
    assert two.claim() == []
    assert two.source.next_due_at() == harness.clock() + 40_000


def test_a_job_held_by_concurrency_uses_no_allowance_of_the_rate(app, worker):
    w = worker(t={"rate": Rate(2, 1000), "concurrency": 1})
    app.enqueue_many("t", range(3))
    for _ in range(2):
        [job] = w.claim()
        assert w.claim() == []
        w.complete(job)
    assert w.claim() == []


def test_a_pause_stops_new_claims_of_one_queue_until_it_ends(app, harness, worker):
    w = worker("t", u={"queue": "other"}, limited={"concurrency": 5})
    app.enqueue_many("t", range(2))
    app.enqueue("limited")
    other = app.enqueue("u", queue="other")
    [running] = w.claim(1)
    app.stores.pause("default", None, "deploy")
    assert w.step(5).claimed == [] and w.claim() == []
    assert ids(w.claim(queue="other")) == [other]
    assert w.complete(running)
    app.stores.resume("default")
    assert len(w.claim(1)) == 1
    app.stores.pause("default", 1000, None)
    assert w.claim() == []
    harness.clock.advance(1000)
    assert len(w.claim()) == 1


def test_a_producer_need_not_know_the_queue_of_a_type(app, dsn, worker):
    producer = App(dsn)
    producer.stores.db.clock = app.stores.db.clock
    early = [producer.enqueue("t", dedupe_key="d"), *producer.enqueue_many("t", range(2), order_key="k")]
    w = worker(t={"queue": "mail"})
    running = w.claim(queue="mail")
    assert ids(running) == early[:2]
    assert producer.enqueue("t", dedupe_key="d") == early[0]
    late = producer.enqueue("t", order_key="k")
    for id in (early[2], late):
        w.complete(*running)
        running = w.claim(queue="mail")
        assert ids(running) == [id]
    producer.close()


def test_jobs_are_not_moved_out_of_a_paused_queue(app, worker):
    id = app.enqueue("t")
    app.stores.pause("default", None, None)
    w = worker(t={"queue": "mail"})
    assert w.claim(queue="mail") == []
    app.stores.resume("default")
    assert ids(w.claim(queue="mail")) == [id]


def test_a_job_that_was_lost_in_its_types_former_queue_gives_back_its_share_of_the_limit(
    app, harness, worker
):
    id = app.enqueue("t")
    assert ids(worker(t={"concurrency": 1}).claim()) == [id]
    harness.clock.advance(LEASE_MS)
    later = app.enqueue("t", queue="mail")
    assert ids(worker(t={"concurrency": 1, "queue": "mail"}).claim(queue="mail")) == [later]
    assert [job["id"] for job in harness.jobs("pending")] == [id]


def test_an_expiry_is_logged(app, harness, worker):
    app.enqueue("t", ttl_ms=10)
    harness.clock.advance(10)
    w = worker("t")
    assert (w.claim(), w.notes) == ([], [("expired", "dropped 1 job whose ttl had ended")])
