"""Handlers that do not stop when their time is up."""

import json
import signal

import pytest

from seqctl.admin import changes
from seqctl.records import Scope
from tests.process.rig import any_store, both_kinds, on_stores
from tests.support.waiting import wait_for

SOON_STUCK = {"seqctl.worker.watchdog.STUCK_AFTER_S": 0.3, "seqctl.worker.watchdog.HUNG_AFTER_TIMEOUTS": 2}


@both_kinds
def test_functions_that_never_return_do_not_keep_their_slots(rig):
    rig.configure(tries=1, timeout_ms=700)
    rig.put_quick(2, do="hang", prefix="hung")
    quick = rig.put_quick(10)
    rig.drain("--concurrency", 2, patches=SOON_STUCK)
    assert rig.names("end") == quick
    assert ["timed out" in reason for reason in rig.reasons().values()] == [True, True]


@pytest.mark.parametrize(
    ("rig", "to", "action"),
    [
        ("jobs-sqlite", "plain", "hang"),
        ("jobs-sqlite", "awaited", "wait_deafly"),
        ("messages-redis", "awaited", "swallow_cancellation"),
    ],
    indirect=["rig"],
)
def test_a_worker_full_of_handlers_that_ignore_their_timeout_exits_non_zero(rig, to, action):
    rig.configure(tries=1, timeout_ms=300)
    rig.put("hung", action, to=to)
    worker = rig.start("--concurrency", 1, patches=SOON_STUCK)
    assert worker.wait() == 1
    assert f"The handler of {to} ignores its timeout" in worker.output
    assert "timed out" in rig.reasons()["hung"]


@any_store
def test_a_thread_left_by_a_cancelled_handler_does_not_hold_up_the_exit(rig):
    rig.configure(tries=1, timeout_ms=300)
    rig.put("hung", "hang_on_a_thread", to="awaited")
    rig.drain()
    assert "timed out" in rig.reasons()["hung"]


@any_store
def test_a_keyed_job_that_timed_out_keeps_its_key_until_its_code_ends(rig):
    rig.configure(timeout_ms=300)
    rig.put("slow", "wait_deafly_then_fail", once=True, options={"order_key": "k"})
    rig.put("next", options={"order_key": "k"})
    worker = rig.start("--drain")
    rig.await_ledger("start", "slow")
    rig.put("much later", options={"delay_ms": 1000})
    rig.await_ledger("end", "much later")
    rig.open_gate()
    assert worker.wait() == 0
    keyed = [(e["event"], e["name"]) for e in rig.ledger() if e["name"] in ("slow", "next")]
    assert keyed == [
        ("start", "slow"),
        *((event, name) for name in ("slow", "next") for event in ("start", "end")),
    ]


def findings(rig):
    return [finding["text"] for finding in json.loads(rig.command("status", "--json").stdout)["findings"]]


@on_stores("messages-postgres", "messages-redis", "messages-sqlite")
@pytest.mark.parametrize(("tries", "logged"), [(2, "retry"), (1, "overrun")])
def test_a_slow_message_is_read_once_and_deleted_when_its_code_finishes(rig, tries, logged):
    rig.configure(timeout_ms=200, tries=tries)
    rig.put("slow", "wait_deafly")
    worker = rig.start("--drain", "--concurrency", 1)
    worker.await_logged(logged)
    rig.put("later", options={"delay_ms": 200})
    rig.await_ledger("end", "later")
    rig.open_gate()
    assert worker.wait() == 0
    assert (rig.attempts("slow"), rig.left(), rig.reasons()) == ([1], [], {})


@both_kinds
def test_a_shutdown_waits_for_overrunning_code(rig):
    rig.configure(timeout_ms=200)
    rig.put("slow", "wait_deafly")
    worker = rig.start()
    worker.await_logged("retry")
    worker.send(signal.SIGTERM)
    worker.await_logged("stopping")
    rig.open_gate()
    assert (worker.wait(), rig.left()) == (0, [])


@any_store
def test_code_that_outlasts_the_grace_is_retried_only_after_its_process_has_gone(rig):
    rig.configure(timeout_ms=200)
    id = rig.put("slow", "hang")
    worker = rig.start("--grace", "0s")
    worker.await_logged("retry")
    assert worker.stop() == 0
    job = rig.app.stores.jobs.get(id)
    assert (job.state, job.attempts) == ("pending", 1) and job.run_at > rig.app.stores.now()


@any_store
def test_hung_code_is_a_finding_and_its_retry_goes_ahead(rig):
    rig.configure(timeout_ms=200)
    rig.put("hung", "hang", once=True)
    worker = rig.start(patches=SOON_STUCK)
    rig.await_empty()
    assert rig.attempts("hung") == [1, 2]
    assert "isolate=True" in worker.logged("hung")[0]["message"]
    wait_for(lambda: any("of plain hung" in text and "isolate=True" in text for text in findings(rig)))


@on_stores("jobs-postgres", "jobs-sqlite")
def test_a_last_attempt_that_finishes_after_it_counted_as_hung_is_left_by_a_bulk_retry(rig):
    rig.configure(timeout_ms=100, tries=1)
    id = rig.put("slow", "wait_deafly")
    worker = rig.start(patches=SOON_STUCK)
    wait_for(lambda: worker.logged("hung") and rig.app.stores.jobs.get(id).overrun_at is None)
    rig.open_gate()
    wait_for(lambda: worker.logged("late"))
    assert "and finished" in rig.reasons()["slow"] and not worker.logged("refused")
    assert sum(step.finished_late for step in changes.retry(rig.app.stores.jobs, Scope([int(id)]))) == 1


@any_store
def test_a_coroutine_that_blocks_the_loop_is_named(rig):
    rig.put("blocker", "wait_deafly", to="awaited")
    [entry] = rig.start().await_logged("blocking")
    assert entry["name"] == "awaited" and "at tasks.py:" in entry["message"]
    wait_for(lambda: any("awaited has blocked the event loop" in text for text in findings(rig)))


@both_kinds
def test_cancellation_and_timeout_use_an_attempt_but_a_shutdown_does_not(rig):
    waits = {"base_delay_ms": 600_000, "max_delay_ms": 600_000}
    rig.configure(timeout_ms=300, **waits)
    rig.put("cancelled", "fail", error="cancelled", to="awaited")
    rig.put("timed out", "hang", to="awaited")
    worker = rig.start()
    wait_for(lambda: len(worker.logged("retry")) == 2)
    assert all(entry["delay_ms"] >= 300_000 for entry in worker.logged("retry"))
    assert worker.stop() == 0

    rig.configure(**waits)
    rig.put("interrupted", "hang", to="awaited")
    worker = rig.start("--grace", "0s")
    rig.await_ledger("start", "interrupted")
    assert worker.stop() == 0
    assert sorted(rig.left()) == [0, 1, 1]
    assert len(rig.ledger("start")) == 3
