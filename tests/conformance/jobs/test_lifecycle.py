"""States, events and retries, through the real worker on a fake clock."""

import sys

import pytest

from seqctl import App, NonRetryableError, RetryAfterError
from seqctl.policy.text import MAX_ERROR_CHARS, MAX_TRACEBACK_CHARS
from seqctl.policy.units import parse_time
from tests.conformance.jobs.stepping import ids


def raising(error):
    def handler(job):
        raise error

    return handler


def names(events):
    return [event.name for event in events]


def test_a_job_is_pending_then_active_then_deleted(app, harness, events):
    seen = []

    @app.job("t")
    def handler(job):
        seen.append((job.id, job.payload, job.attempt, harness.jobs()[0]["state"]))
        return "receipt"

    id = app.enqueue("t", {"n": 7})
    assert [(job["id"], job["state"]) for job in harness.jobs()] == [(id, "pending")]
    harness.run()
    assert seen == [(id, {"n": 7}, 1, "active")]
    assert harness.jobs() == []
    assert names(events) == ["enqueued", "started", "completed"]
    assert {(event.job.id, event.job.payload["n"]) for event in events} == {(id, 7)}
    assert events[-1].result == "receipt" and events[-1].duration_ms >= 0


def test_an_event_reaches_only_the_app_that_caused_it(app, dsn, harness, events):
    producer, heard = App(dsn), []
    producer.stores.db.clock = harness.clock
    for name in ("enqueued", "started", "completed"):
        producer.on(name)(heard.append)
    app.job("t")(lambda job: None)
    producer.enqueue("t")
    harness.run()
    producer.close()
    assert (names(heard), names(events)) == (["enqueued"], ["started", "completed"])


def test_an_id_is_never_reused(app, harness):
    first = app.enqueue("t")
    assert app.remove(first)
    assert int(app.enqueue("t")) > int(first)


def test_any_json_value_arrives_unchanged(app, worker, harness):
    payloads = [None, False, 0, 10**30, 1.5, "", "\0\x1e\n\"'é😀\\u0000", [], {"a": {"b": [None]}}, "123"]
    seen = []
    app.job("t")(lambda job: seen.append((int(job.id), job.payload)))
    app.enqueue_many("t", payloads)
    app.enqueue_many("t", payloads, order_key="k")
    harness.run()
    assert repr([payload for _, payload in sorted(seen)]) == repr(payloads * 2)


def test_five_attempts_with_jittered_doubling_waits_then_failed(app, harness, events):
    error = ValueError("boom")
    app.job("t")(raising(error))
    id = app.enqueue("t")
    for delay in (1000, 2000, 4000, 8000):
        wait = harness.run()
        assert delay / 2 <= wait <= delay
        assert harness.jobs()[0]["state"] == "pending"
        harness.clock.advance(wait)
    assert harness.run() is None
    [job] = harness.jobs("failed")
    assert (job["id"], job["attempts"], job["last_error"]) == (id, 5, "ValueError: boom")
    assert names(events) == ["enqueued", *["started", "retry"] * 4, "started", "failed"]
    assert [(e.job.id, e.job.attempt) for e in events if e.name == "started"] == [
        (id, n) for n in range(1, 6)
    ]
    assert all(event.error is error for event in events if event.name in ("retry", "failed"))
    assert job["history"][0]["traceback"].splitlines()[1].endswith("in handler")
    harness.advance(365 * 86_400_000)
    assert len(harness.jobs("failed")) == 1


@pytest.mark.parametrize("dsn", ["sqlite"], indirect=True)
def test_jobs_that_fail_together_do_not_come_back_together(app, harness):
    app.job("t")(raising(ValueError()))
    app.enqueue_many("t", range(40))
    harness.run()
    waits = {(parse_time(job["run_at"]) - harness.clock()) / 1000 for job in harness.jobs()}
    assert 500 <= min(waits) < 750 < max(waits) <= 1000


def test_a_retry_starts_exactly_when_its_capped_wait_ends(app, harness, worker):
    w = worker(t={"base_delay_ms": 100, "max_delay_ms": 300})
    app.enqueue("t")
    [job] = w.claim()
    for wait in (100, 200, 300, 300):
        w.fail(job)
        harness.clock.advance(wait - 1)
        assert w.claim() == []
        harness.clock.advance(1)
        [job] = w.claim()


def test_enqueue_overrides_the_policy_of_the_type(app, harness):
    app.job("t", delays_ms=[60_000], jitter=False)(raising(ValueError()))
    app.enqueue("t", max_attempts=3, base_delay_ms=10)
    assert harness.drain() == 10 + 20
    assert harness.jobs("failed")[0]["attempts"] == 3


@pytest.mark.parametrize(
    "toml", ["[queues.default]\nmax_attempts = 9\nbase_delay_ms = 7\n[types.t]\nmax_attempts = 2"]
)
def test_the_settings_file_sets_policy_by_queue_and_by_type(app, harness):
    app.job("t", max_attempts=4, jitter=False)(raising(ValueError()))
    app.enqueue("t")
    assert harness.drain() == 7


def test_non_retryable_fails_at_once(app, harness):
    app.job("t")(raising(NonRetryableError("no such user")))
    app.enqueue("t")
    assert harness.drain() == 0
    assert [(job["attempts"], job["last_error"]) for job in harness.jobs("failed")] == [(1, "no such user")]


def test_retry_after_is_used_as_given_and_uses_an_attempt(app, harness):
    app.job("t", max_attempts=2)(raising(RetryAfterError(120_000)))
    app.enqueue("t")
    assert harness.drain() == 120_000
    assert [(j["attempts"], j["last_error"]) for j in harness.jobs("failed")] == [(2, "Retry after 120000ms")]


def test_retry_gives_a_failed_job_a_fresh_start_without_its_ttl(app, harness, worker):
    w = worker("t")
    id = app.enqueue("t", ttl_ms=10, priority=3)
    assert not app.retry(id)
    [job] = w.claim()
    assert not app.retry(id)
    w.fail(job, NonRetryableError("no"))
    harness.clock.advance(1000)
    assert app.retry(id)
    [stored] = harness.jobs("pending")
    assert [stored[key] for key in ("attempts", "last_error", "failed_at", "expires_at")] == [
        0,
        None,
        None,
        None,
    ]
    assert parse_time(stored["run_at"]) == harness.clock()
    assert [(job.id, job.attempt, job.priority) for job in w.claim()] == [(id, 1, 3)]


def test_remove_deletes_a_job_in_any_state(app, harness, worker, events):
    w = worker("t")
    every = app.enqueue_many("t", range(4))
    active, detached, failed = w.claim(3)
    w.detach(detached)
    w.fail(failed, NonRetryableError())
    events.clear()
    assert all(app.remove(id) for id in every)
    assert not w.complete(active)
    assert harness.jobs() == []
    assert [(event.name, event.job.id) for event in events] == [("removed", id) for id in every]


def test_an_unknown_id_changes_nothing(app, harness):
    for id in ("999999999", "", "abc", "9" * 50, "-1", None):
        assert not any(act(id) for act in (app.retry, app.remove, app.complete, app.fail))


def test_a_listener_that_raises_harms_nothing(app, harness, caplog):
    async def later(event):
        raise ValueError("async")

    done = []
    app.job("t")(lambda job: None)
    for name in ("enqueued", "started", "completed"):
        for listener in (raising(ValueError("plain")), lambda event: sys.exit(1), later, done.append):
            app.on(name)(listener)
    app.enqueue("t")
    harness.run()
    assert harness.jobs() == []
    assert names(done) == ["enqueued", "started", "completed"]
    assert len(caplog.records) == 9


def test_history_keeps_the_first_and_latest_failures_within_limits(app, harness, worker):
    w = worker(t={"max_attempts": 15, "base_delay_ms": 1, "max_delay_ms": 1})
    app.enqueue("t")
    began = harness.clock()
    for attempt in range(1, 16):
        [job] = w.claim()
        try:
            raising(ValueError(f"try {attempt}\n\0\ud800" + "x" * 100_000))(job)
        except ValueError as error:
            w.fail(job, error)
        harness.clock.advance(1)
    [stored] = harness.jobs("failed")
    assert [entry["attempt"] for entry in stored["history"]] == [1, *range(7, 16)]
    for entry in stored["history"]:
        assert parse_time(entry["at"]) == began + (entry["attempt"] - 1) * 1000
        assert entry["error"].startswith(f"ValueError: try {entry['attempt']}\n")
        assert "in handler" in entry["traceback"]
        assert len(entry["error"]) <= MAX_ERROR_CHARS and len(entry["traceback"]) <= MAX_TRACEBACK_CHARS


@pytest.mark.parametrize(
    ("retention", "kept"), [({}, 4), ({"max_failed": 1}, 1), ({"failed_ttl_ms": 300}, 2)]
)
def test_retention_is_opt_in_and_drops_the_oldest_failures(app, harness, worker, events, retention, kept):
    w = worker("t")
    app.enqueue_many("t", range(4))
    waiting = app.enqueue("t", delay_ms=10_000)
    failed = w.claim()[::-1]
    for job in failed:
        w.fail(job, NonRetryableError())
        harness.clock.advance(100)
    worker("t", queues={"default": retention}).claim()
    assert {job["id"] for job in harness.jobs()} == {waiting, *ids(failed[-kept:])}
    assert {event.job.id for event in events if event.name == "removed"} == set(ids(failed[:-kept]))
