"""What can happen during an attempt: timeouts, removal, progress and detaching."""

import asyncio
import threading

import pytest

from seqctl import NonRetryableError, RetryAfterError
from tests.conformance.jobs.stepping import LEASE_MS, ids
from tests.support.waiting import wait_for


def test_the_default_timeout_is_thirty_seconds(app, harness):
    seen = []
    app.job("t")(lambda job: seen.append((job.remaining_ms, job.signal.is_set())))
    app.enqueue("t")
    harness.run()
    [(remaining_ms, signalled)] = seen
    assert 25_000 < remaining_ms <= 30_000 and not signalled


@pytest.mark.parametrize("toml", ["[queues.slow]\ntimeout_ms = 600_000"])
def test_a_queues_timeout_covers_its_types_and_no_others(app, harness):
    seen = {}
    types = {"a": {"queue": "slow"}, "own": {"queue": "slow", "timeout_ms": 90_000}, "elsewhere": {}}
    for type, options in types.items():
        app.job(type, **options)(lambda job: seen.update({job.type: round(job.remaining_ms, -4)}))
        app.enqueue(type)
    harness.run()
    assert seen == {"a": 600_000, "own": 90_000, "elsewhere": 30_000}


def test_a_timeout_sets_the_signal_stops_waiting_and_is_retried(app, harness, events):
    release, jobs = threading.Event(), []

    @app.job("plain", timeout_ms=200)
    def plain(job):
        jobs.append(job)
        assert release.wait(60) and job.signal.is_set()

    @app.job("async")
    async def coroutine(job):
        jobs.append(job)
        await asyncio.sleep(60)

    app.on("retry")(lambda event: event.job.type == "plain" and release.set())
    app.enqueue("plain")
    app.enqueue("async", timeout_ms=200)
    harness.run()
    stored = [(job["state"], job["attempts"], job["last_error"]) for job in harness.jobs()]
    assert stored == [("pending", 1, "Job timed out after 200ms")] * 2
    assert [job.signal.is_set() for job in jobs] == [True, True]
    assert [isinstance(event.error, TimeoutError) for event in events if event.name == "retry"] == [
        True,
        True,
    ]


@pytest.mark.parametrize(("of_type", "of_job"), [({"concurrency": 1}, {}), ({}, {"order_key": "k"})])
def test_a_function_that_overruns_does_not_overlap_its_retry(app, harness, of_type, of_job):
    log, free_ran = [], threading.Event()
    app.job("free")(lambda job: free_ran.set())

    @app.job("t", timeout_ms=100, base_delay_ms=0, **of_type)
    def handler(job):
        log.append(("start", job.attempt))
        if job.attempt == 1:
            job.signal.wait(30)
            app.enqueue("free")  # once this has run, the worker has had its chance to start the retry
            free_ran.wait(30)
            log.append(("end", 1))

    app.enqueue("t", **of_job)
    app.run(drain=True)
    assert log[:3] == [("start", 1), ("end", 1), ("start", 2)]


def test_removing_a_running_job_signals_it_and_discards_its_outcome(app, harness, events):
    signalled = []

    @app.job("t")
    def handler(job):
        app.remove(job.id)
        signalled.append(job.signal.wait(30))
        raise ValueError("ignored")

    app.enqueue("t")
    harness.run()
    assert wait_for(lambda: signalled) == [True]
    assert harness.jobs() == []
    assert [event.name for event in events] == ["enqueued", "started", "removed"]


def test_progress_is_clamped_saved_and_cleared_at_the_next_start(app, harness, worker):
    w = worker(t={"base_delay_ms": 0})
    app.enqueue_many("t", range(2))
    job, quiet = w.claim()
    for given, saved in ((0.25, 0.25), (7, 1), (-1, 0)):
        job.progress(given)
        assert w.renew(job, quiet)
        assert [stored["progress"] for stored in harness.jobs()] == [saved, None]
    w.fail(job)
    w.claim()
    job.progress(0.5)
    assert not w.renew(job)
    assert harness.jobs()[0]["progress"] is None
    with pytest.raises(ValueError, match="from 0 to 1"):
        job.progress(float("nan"))


@pytest.mark.parametrize("toml", ["concurrency = 1"])
def test_a_detached_job_holds_no_slot_and_outlives_timeouts_ttl_and_workers(app, harness, events):
    app.job("t", concurrency=1)(lambda job: job.detach(f"task-{job.payload}"))
    stored = app.enqueue_many("t", range(3), ttl_ms=1000)
    app.run(drain=True)
    harness.advance(LEASE_MS * 100)
    assert [(j["state"], j["external_id"]) for j in harness.jobs()] == [
        ("active", f"task-{n}") for n in range(3)
    ]
    assert app.complete(stored[0]) and not app.complete(stored[0])
    assert len(harness.jobs("detached")) == 2
    assert [event.name for event in events] == ["enqueued"] * 3 + ["started"] * 3 + ["completed"]


def test_fail_acts_like_an_error_in_the_handler(app, harness, worker, events):
    w = worker(t={"base_delay_ms": 70, "max_attempts": 4})
    id = app.enqueue("t")
    assert not app.fail(id) and not app.complete(id)
    for error, wait_ms, text in (
        (None, 70, "External task failed"),
        ("disk full", 140, "disk full"),
        (RetryAfterError(9000), 9000, "Retry after 9000ms"),
    ):
        w.detach(*w.claim())
        assert app.fail(id, error)
        [job] = harness.jobs("pending")
        assert (job["last_error"], job["external_id"]) == (text, None)
        assert w.claim() == [] and w.source.next_due_at() == harness.clock() + wait_ms * 1000
        harness.clock.advance(wait_ms)
    w.detach(*w.claim())
    assert app.fail(id, "again") and harness.jobs("failed")[0]["attempts"] == 4
    app.retry(id)
    w.detach(*w.claim())
    assert app.fail(id, NonRetryableError("no")) and harness.jobs("failed")[0]["attempts"] == 1
    assert [event.name for event in events] == ["enqueued", "retry", "retry", "retry", "failed", "failed"]


def test_a_detached_job_keeps_its_order_key(app, worker):
    w = worker("t")
    first, second = app.enqueue_many("t", range(2), order_key="k")
    w.detach(*w.claim())
    assert w.claim() == []
    app.complete(first)
    assert ids(w.claim()) == [second]


def test_an_answer_that_comes_before_the_handler_returns_is_kept(app, harness, events):
    answers = []

    @app.job("t")
    def handler(job):
        detached = job.detach("outside")
        answers.append(app.complete(job.id) if job.payload else app.fail(job.id, NonRetryableError("no")))
        return detached

    _, failing = app.enqueue_many("t", [True, False])
    harness.run()
    assert answers == [True, True]
    assert [(job["id"], job["state"]) for job in harness.jobs()] == [(failing, "failed")]
    assert sorted(event.name for event in events[2:]) == ["completed", "failed", "started", "started"]


def test_detaching_holds_without_a_return_but_not_past_an_error(app, harness):
    @app.job("t")
    def handler(job):
        job.detach("outside")
        if job.payload:
            raise ValueError

    app.enqueue_many("t", [False, True])
    harness.run()
    assert [(job["state"], job["external_id"]) for job in harness.jobs()] == [
        ("active", "outside"),
        ("pending", None),
    ]
