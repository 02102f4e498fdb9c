"""A job whose code runs on after its timeout."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from seqctl.admin import changes
from seqctl.monitor.why import reasons
from seqctl.policy.causes import cause_of
from seqctl.policy.outcomes import finished_late
from seqctl.records import Scope
from seqctl.work.context import attempt_of
from tests.conformance.jobs.stepping import LEASE_MS, ids
from tests.support.waiting import wait_for

TIMED_OUT = "Job timed out after 100ms"
SLOW = {"timeout_ms": 100, "base_delay_ms": 1000, "jitter": False}


@contextmanager
def overrunning(app, harness, then=lambda job: "late result", *, job=None, **options):
    """Inside the block a job has timed out, and its code still runs. Afterwards that has called `then` and ended."""
    gate = threading.Event()

    @app.job("slow", **SLOW | options)
    def slow(job):
        is_first_attempt = job.payload == "first" and not gate.is_set()
        return then(job) if is_first_attempt and gate.wait(60) else None

    id = app.enqueue("slow", "first", **job or {})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(harness.run)
        try:
            wait_for(lambda: app.stores.jobs.get(id).attempts == 1)
            yield id
        finally:
            gate.set()
        running.result()


def names(events):
    return [event.name for event in events if event.name != "enqueued"]


def test_the_timeout_is_recorded_at_once_and_work_that_finishes_is_not_retried(app, harness, worker, events):
    with overrunning(app, harness) as id:
        [job] = harness.jobs()
        assert (job["last_error"], [failure["attempt"] for failure in job["history"]]) == (TIMED_OUT, [1])
        harness.clock.advance(2000)
        assert app.stores.jobs.promote(id)
        assert worker("slow").claim() == []
        wait_for(lambda: "waits for its previous" in reasons(app.stores, app.stores.jobs.get(id))[0].text)
    assert (names(events), harness.jobs()) == (["started", "retry", "completed"], [])
    assert events[-1].result == "late result"


@pytest.mark.parametrize(
    "then",
    [lambda job: job.signal, lambda job: job.remaining_ms, lambda job: job.stopping, lambda job: 1 / 0],
    ids=["signal", "remaining_ms", "stopping", "raises"],
)
def test_code_that_may_not_have_finished_is_retried_when_its_backoff_ends(app, harness, events, then):
    with overrunning(app, harness, then):
        harness.clock.advance(400)
    [job] = harness.jobs("pending")
    assert (job["attempts"], job["last_error"], len(job["history"])) == (1, TIMED_OUT, 1)
    assert job["overrun_at"] is None
    assert harness.drain() == 600
    assert names(events) == ["started", "retry", "started", "completed"]


def test_a_coroutine_that_swallows_its_cancellation_is_retried(app, harness):
    @app.job("t", **SLOW)
    async def swallow(job):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)

    app.enqueue("t")
    harness.run()
    assert [(job["state"], job["attempts"]) for job in harness.jobs()] == [("pending", 1)]


def test_a_late_detach_is_honoured(app, harness):
    with overrunning(app, harness, lambda job: job.detach("outside")) as id:
        pass
    assert [job["external_id"] for job in harness.jobs("detached")] == ["outside"]
    assert app.complete(id)


def test_a_job_that_was_removed_meanwhile_is_not_completed(app, harness, events):
    with overrunning(app, harness) as id:
        assert app.remove(id)
    assert sorted(names(events)) == ["removed", "retry", "started"]


def test_a_last_attempt_that_finishes_stays_failed_and_only_a_retry_by_id_repeats_it(app, harness, events):
    with overrunning(app, harness, max_attempts=1) as id:
        assert [job["last_error"] for job in harness.jobs("failed")] == [TIMED_OUT]
        assert not app.stores.jobs.edit({int(id): b"2"})
    [job] = harness.jobs("failed")
    assert cause_of(job["last_error"]) == cause_of(finished_late(TIMED_OUT, 12_345)) != cause_of(TIMED_OUT)
    assert names(events) == ["started", "failed"]
    steps = list(changes.retry(app.stores.jobs, Scope([int(id)])))
    assert (sum(step.changed for step in steps), sum(step.finished_late for step in steps)) == (0, 1)
    assert app.retry(id)


@pytest.mark.parametrize(("then", "starts"), [(lambda job: None, 1), (lambda job: 1 / 0, 2)])
def test_an_operators_retry_waits_for_the_old_code(app, harness, worker, events, then, starts):
    with overrunning(app, harness, then, max_attempts=1, job={"order_key": "k"}) as id:
        assert app.retry(id)
        assert worker("slow").claim() == []
    assert (names(events).count("started"), names(events)[-1], harness.jobs()) == (starts, "completed", [])


@pytest.mark.parametrize("max_attempts", [1, 2])
@pytest.mark.parametrize(("of_type", "of_job"), [({"concurrency": 1}, {}), ({}, {"order_key": "k"})])
def test_keys_and_limits_hold_until_the_code_ends(app, harness, events, of_type, of_job, max_attempts):
    app.job("free")(lambda job: None)
    with overrunning(app, harness, job=of_job, max_attempts=max_attempts, **of_type):
        app.enqueue("slow", "next", **of_job)
        for count in (1, 2):  # so that the worker has had a look at the next job
            app.enqueue("free")
            wait_for(lambda count=count: names(events).count("completed") == count)
        assert "next" not in [event.job.payload for event in events if event.name == "started"]
    harness.drain()
    assert "next" in [event.job.payload for event in events if event.name == "completed"]


@pytest.mark.parametrize("max_attempts", [1, 2])
def test_when_its_worker_dies_the_lease_frees_it_and_the_attempt_counts_once(
    app, harness, worker, max_attempts
):
    dying, heir = (worker(t={"max_attempts": max_attempts}, name=name) for name in ("dying", "heir"))
    first, second = app.enqueue_many("t", [1, 2], order_key="k")
    attempt = attempt_of(*dying.claim())
    attempt.outcome = attempt.judge(attempt.timeout_error())
    for _ in range(2):  # as after a lost reply
        assert not dying.source.record_timeouts([attempt])
    harness.clock.advance(LEASE_MS - 1)
    assert heir.claim() == []
    harness.clock.advance(1)
    assert ids(heir.claim()) == [second if max_attempts == 1 else first]
    job = app.stores.jobs.get(first)
    assert (job.attempts, job.overrun_at) == (1, None)
    assert dying.source.end_overruns([attempt]) == [attempt]


@pytest.mark.parametrize("dsn", ["sqlite"], indirect=True)
def test_a_coroutine_that_blocks_the_loop_costs_its_neighbours_no_attempt(app, harness, events):
    @app.job("blocker")
    async def blocker(job):
        await wait_until(lambda: names(events).count("started") >= 3)
        time.sleep(2)

    @app.job("neighbour", timeout_ms=1000, max_attempts=1)
    async def neighbour(job):
        async with asyncio.timeout(job.remaining_ms / 1000 if job.payload else None):
            await wait_until(lambda: names(events).count("started") >= 3)
            await asyncio.sleep(0.05)
            await asyncio.sleep(0.05)

    app.enqueue("blocker")
    app.enqueue_many("neighbour", [False, True])
    harness.run()
    assert (names(events).count("completed"), harness.jobs()) == (3, [])


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.005)
