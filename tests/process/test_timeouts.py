"""Handlers that do not stop when their time is up."""

import pytest

from tests.process.rig import any_store, both_kinds
from tests.support.waiting import wait_for

SOON_STUCK = {"seqctl.worker.watchdog.STUCK_AFTER_S": 0.3}


@both_kinds
def test_functions_that_never_return_do_not_keep_their_slots(rig):
    rig.configure(tries=1, timeout_ms=700)
    rig.put_quick(2, do="hang", prefix="hung")
    quick = rig.put_quick(10)
    rig.drain("--concurrency", 2)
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
    rig.put("slow", "wait_deafly", options={"order_key": "k"})
    rig.put("next", options={"order_key": "k"})
    worker = rig.start("--drain")
    rig.await_ledger("start", "slow")
    rig.put("much later", options={"delay_ms": 1000})
    rig.await_ledger("end", "much later")
    rig.open_gate()
    assert worker.wait() == 0
    keyed = [(e["event"], e["name"]) for e in rig.ledger() if e["name"] in ("slow", "next")]
    assert keyed == [(event, name) for name in ("slow", "slow", "next") for event in ("start", "end")]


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
