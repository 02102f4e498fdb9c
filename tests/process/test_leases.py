"""Who owns a piece of work, when workers are slow, frozen or dead."""

import signal
import time

import pytest

from tests.process.rig import any_store, both_kinds, every_server, every_store, on_stores
from tests.support.waiting import wait_for


@every_store
def test_work_delayed_past_the_lease_runs_once_and_not_early(rig):
    rig.configure(lease_ms=1500)
    sent_at = time.monotonic()
    rig.put("later", options={"delay_ms": 2500})
    workers = [rig.start("--drain") for _ in range(2)]
    assert [worker.wait() for worker in workers] == [0, 0]
    [start] = rig.ledger("start")
    assert start["attempt"] == 1
    assert start["at"] - sent_at >= 2.49


@every_store
def test_handlers_that_block_for_longer_than_the_lease_run_once(rig):
    rig.configure(lease_ms=2000)
    rig.put("sleeping", "sleep", s=3)
    rig.put("blocking the loop", "sleep", s=3, to="awaited")
    rig.put("computing", "spin" if rig.store == "redis" else "sleep", s=3)
    workers = [rig.start("--drain") for _ in range(2)]
    assert [worker.wait() for worker in workers] == [0, 0]
    assert rig.names("start") == rig.names("end") == ["blocking the loop", "computing", "sleeping"]


@on_stores("messages-redis")
def test_a_call_that_holds_the_gil_past_the_lease_is_not_thrown_away_if_nobody_took_over(rig):
    rig.configure(lease_ms=600)
    rig.put("regex", "hold_the_gil", s=1)
    rig.drain("--concurrency", 1)
    assert rig.attempts("regex") == [1]


@every_store
def test_a_worker_that_was_frozen_cannot_complete_fail_or_renew_what_it_lost(rig):
    rig.configure(lease_ms=1000)
    rig.put("completes", "wait_deafly")
    rig.put("fails", "wait_deafly_then_fail")
    rig.put("renews", "wait", gate="other")
    frozen = rig.start()
    rig.await_ledger("start", count=3)
    rig.freeze(frozen)
    rig.configure(lease_ms=30_000)
    heir = rig.start()
    rig.await_ledger("start", count=6)

    rig.open_gate(only=frozen)
    frozen.send(signal.SIGCONT)
    wait_for(lambda: len(frozen.logged("refused")) == 3)
    assert [entry["pid"] for entry in rig.await_ledger("signalled")] == [frozen.pid]
    assert (len(rig.left()), rig.reasons()) == (3, {})

    rig.open_gate()
    rig.open_gate("other")
    rig.await_empty()
    assert len(rig.ledger("start")) == 6
    assert rig.reasons() == {"fails": "late"}
    assert heir.stop() == 0
    assert not heir.logged("refused")


@on_stores("messages-postgres", "messages-redis")
def test_a_worker_that_reads_its_own_message_again_keeps_the_two_answers_apart(rig):
    id = rig.put("twice", "wait")
    worker = rig.start()
    rig.await_ledger("start")
    rig.app.driver.release(id)
    rig.await_ledger("start", count=2)
    assert [entry["attempt"] for entry in rig.await_ledger("signalled")] == [1]
    rig.open_gate()
    rig.await_empty()
    assert worker.stop() == 0
    assert worker.logged("stopped")[0]["outcomes"] == {"completed": 1}
    assert len(worker.logged("refused")) == 1


@every_store
def test_a_killed_workers_item_returns_when_its_own_lease_ends(rig):
    rig.configure(lease_ms=1500)
    key = {"order_key": "k"} if rig.jobs else {}
    rig.put("first", "hang", once=True, options=key)
    worker = rig.start()
    wait_for((rig.folder / "first.ran").exists)
    worker.discard()
    rig.put("second", options=key)
    rig.drain()
    assert rig.attempts("first") == ([1, 1] if rig.jobs else [1, 2])
    assert rig.names("end") == ["first", "second"]
    if rig.jobs:
        assert [entry["name"] for entry in rig.ledger("end")] == ["first", "second"]


@every_server
@pytest.mark.parametrize("lose", ["drop_request", "drop_reply"])
def test_an_answer_cut_off_around_its_commit_is_written_again_without_running_again(rig, proxy, lose):
    rig.put("once", "wait")
    worker = rig.start("--drain", dsn=proxy.route(rig.dsn))
    rig.await_ledger("start")
    sprung = getattr(proxy, lose)(b'[{"0' if rig.store == "redis" else b"delete from seq")
    rig.open_gate()
    assert worker.wait() == 0
    assert sprung.is_set()
    assert (rig.attempts("once"), rig.left()) == ([1], [])
    assert worker.logged("stopped")[0]["outcomes"] == {"completed": 1}


@on_stores("jobs-postgres", "messages-redis")
def test_a_claim_whose_lease_ran_out_on_the_way_is_not_started(rig, proxy):
    rig.configure(lease_ms=400)
    slow = rig.start(dsn=proxy.route(rig.dsn))
    rig.put("warm")
    rig.await_empty()
    holding = proxy.hold_reply(b"contested")
    rig.put("contested", "wait_deafly")
    assert holding.sprung.wait(30)
    rig.configure(lease_ms=30_000)
    heir = rig.start()
    rig.await_ledger("start", "contested")
    holding.released.set()
    wait_for(lambda: slow.logged("refused") or slow.logged("store_error"))
    assert [entry["pid"] for entry in rig.ledger("start", "contested")] == [heir.pid]


@any_store
def test_a_worker_that_cannot_settle_stops_renewing_and_in_the_end_exits(rig):
    rig.configure(lease_ms=500)
    rig.put("held", "wait")
    rig.put("trigger")
    patches = {"seqctl.worker.leases.UNSETTLED_AFTER_S": 0.5}
    wedged = rig.start(patches=patches, env={"HANGING_LISTENER": "1"})
    rig.await_ledger("listener")
    rig.open_gate()
    rig.await_ledger("end", "held")
    rig.drain()
    assert wedged.alive
    assert rig.left() == []

    rig.put("another trigger")
    wedged = rig.start(patches={"seqctl.worker.watchdog.WEDGED_AFTER_S": 1}, env={"HANGING_LISTENER": "1"})
    assert wedged.wait() == 1
    assert "listener has not returned" in wedged.output


@on_stores("jobs-postgres", "messages-redis")
def test_a_handler_is_told_to_stop_when_renewal_has_failed_for_a_whole_lease(rig, proxy):
    rig.configure(lease_ms=800)
    rig.put("cut off", "wait", once=True)
    rig.start(dsn=proxy.route(rig.dsn))
    rig.await_ledger("start")
    proxy.silence()
    rig.await_ledger("signalled")
    proxy.resume()
    rig.await_empty()
    assert (len(rig.ledger("start")), rig.reasons()) == (2, {})


@every_server
def test_wrong_clocks_and_time_zones_neither_move_a_delay_nor_end_a_lease(rig, monkeypatch):
    rig.put("running", "wait")
    rig.start(env={"CLOCK_SHIFT_S": "-600", "TZ": "America/Lima", "PGTZ": "America/Lima"})
    rig.await_ledger("start")
    rig.start(env={"CLOCK_SHIFT_S": "600", "TZ": "Asia/Tokyo", "PGTZ": "Asia/Tokyo"}).ready()
    sent_at, now = time.monotonic(), time.time()
    for shift_s in (-600, 600):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda at=now + shift_s: at)
            patch.setattr(time, "time_ns", lambda at=now + shift_s: int(at * 1e9))
            rig.put("delayed", options={"delay_ms": 1000})
    assert all(start["at"] - sent_at >= 0.99 for start in rig.await_ledger("start", "delayed", 2))
    assert rig.attempts("running") == [1]


@both_kinds
def test_removing_running_work_sets_its_signal(rig):
    rig.configure(lease_ms=2000)
    id = rig.put("unwanted", "wait")
    worker = rig.start("--drain")
    rig.await_ledger("start")
    assert (rig.app.remove if rig.jobs else rig.app.driver.delete)(id)
    rig.await_ledger("signalled")
    assert worker.wait() == 0
    assert rig.attempts("unwanted") == [1]
