"""What a crash leaves behind."""

import pytest

from seqctl import NonRetryableError
from seqctl.policy.crashes import LOSS_LIMIT
from seqctl.worker.registry import Report, WorkerRegistry
from tests.conformance.jobs.stepping import LEASE_MS, ids, interruptions, sql


def test_each_state_after_a_crash(app, harness, worker, events):
    crashed = worker("t")
    app.enqueue_many("t", range(4))
    app.enqueue("t", delay_ms=LEASE_MS * 9)
    running, detaching, detached, failed = crashed.claim()
    detaching.detach("mid-handler")
    crashed.detach(detached)
    crashed.fail(failed, NonRetryableError("kept"))
    before = harness.jobs()
    events.clear()

    survivor = worker("t")
    harness.clock.advance(LEASE_MS - 1)
    assert survivor.claim() == [] and harness.jobs() == before
    harness.clock.advance(1)
    survivor.refresh()
    survivor.step(0)
    after = harness.jobs()
    assert after[0] == before[0] | {"state": "pending", "worker": None, "started_at": None}
    assert [job["id"] for job in harness.jobs("detached")] == ids([detaching, detached])
    assert after[1]["external_id"] == "mid-handler" and after[2:] == before[2:]
    assert [(job.id, job.attempt) for job in survivor.claim()] == [(running.id, 1)]
    assert events == []


def test_renewing_keeps_a_job_and_a_late_worker_changes_nothing(app, harness, worker):
    slow, other = worker("t"), worker("t")
    app.enqueue("t")
    [job] = slow.claim()
    harness.clock.advance(LEASE_MS - 1)
    assert slow.renew(job)
    harness.clock.advance(LEASE_MS - 1)
    assert other.claim() == []
    harness.clock.advance(1)
    [again] = other.claim()
    before = harness.jobs()
    assert not slow.renew(job)
    assert not slow.complete(job) and not slow.fail(job) and not slow.detach(job)
    assert harness.jobs() == before
    assert other.fail(again) and not other.complete(again)  # settling twice
    assert harness.jobs()[0]["attempts"] == 1


def test_a_recovered_job_keeps_its_place_in_its_key_and_frees_its_types_slot(app, harness, worker):
    first, _ = app.enqueue_many("t", range(2), order_key="k")
    worker(t={"concurrency": 1}).claim()
    harness.clock.advance(LEASE_MS)
    assert ids(worker(t={"concurrency": 1}).claim()) == [first]


def test_a_job_that_keeps_killing_its_worker_fails_and_its_neighbour_keeps_its_attempts(app, harness, worker):
    killer, neighbour = app.enqueue_many("t", range(2))
    for loss in range(LOSS_LIMIT):
        w = worker("t")
        result = w.step(5)
        assert ids(result.claimed) == ([killer, neighbour] if loss <= 2 else [killer])
        assert result.poison_candidates == (result.claimed if loss >= 2 else [])
        if loss == 2:  # as a poison candidate, it is not lost with the other
            assert result.claimed[1].attempt == 1 and w.complete(result.claimed[1])
        harness.clock.advance(LEASE_MS)
    assert worker("t").claim() == []
    [job] = harness.jobs("failed")
    assert job["id"] == killer and job["last_error"].startswith("worker lost")
    app.retry(killer)
    assert worker("t").step(1).poison_candidates == []


def test_losses_during_a_shutdown_count_for_nothing(app, harness, worker):
    WorkerRegistry(app.stores.db).heartbeat("leaving", Report(), draining=True)
    app.enqueue("t")
    w = worker("t", name="leaving")
    for _ in range(LOSS_LIMIT + 1):
        assert [(job.attempt, interruptions(job)) for job in w.claim()] == [(1, 0)]
        harness.clock.advance(LEASE_MS)


@pytest.mark.parametrize("payload", ['{"cut": ', "", "[" * 100_000], ids=["cut", "empty", "deep"])
def test_a_corrupt_payload_fails_alone_and_its_text_is_kept(app, harness, payload):
    seen = []
    app.job("t")(lambda job: seen.append(job.payload))
    bad, _ = app.enqueue_many("t", ["bad", "good"], order_key="k")
    sql(app, "update seqctl.jobs set payload = :text where id = :id", text=payload, id=int(bad))
    harness.run()
    [job] = harness.jobs("failed")
    assert seen == ["good"] and job["payload"] == payload and job["last_error"].startswith("corrupt")


@pytest.mark.parametrize("text", ["{", "[1]", '{"max_attempts": -1, "x": 1}', "[" * 100_000], ids=len)
def test_corrupt_overrides_and_history_stop_nothing(app, harness, text):
    app.job("t", max_attempts=2, base_delay_ms=0)(lambda job: 1 / 0)
    app.enqueue("t")
    sql(app, "update seqctl.jobs set overrides = :text, history = :lines", text=text, lines=f"1 {text}\n?\n")
    harness.run()
    [job] = harness.jobs("failed")
    assert [entry["attempt"] for entry in job["history"]][-2:] == [1, 2]
