"""SIGTERM, the grace, and a second signal."""

import signal

import pytest

from tests.process.rig import any_store, both_kinds, every_store, on_stores
from tests.support.servers.base import HOST, reserve_port
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("rig", "number"), [("jobs-sqlite", signal.SIGTERM), ("messages-redis", signal.SIGINT)], indirect=["rig"]
)
def test_a_signal_lets_running_work_finish_and_starts_no_more(rig, number):
    rig.put("running", "wait")
    worker = rig.start()
    rig.await_ledger("start")
    worker.send(number)
    wait_for(lambda: worker.logged("stopping"))
    rig.put("too late")
    rig.open_gate()
    assert worker.wait() == 0
    assert rig.names("start") == rig.names("end") == ["running"]
    assert rig.left() == [0]


@every_store
def test_what_outlasts_the_grace_is_handed_back_free_of_charge(rig):
    rig.put("heeding", "wait")
    rig.put("hung", "hang")
    rig.put("awaiting", "hang", to="awaited")
    worker = rig.start("--grace", "200ms")
    rig.await_ledger("start", count=3)
    assert worker.stop() == 0
    assert rig.names("signalled") == ["heeding"]
    assert rig.left() == [0, 0, 0]
    assert worker.logged("stopped")[0]["outcomes"] == {"released": 3}


@both_kinds
def test_stopping_at_full_speed_neither_loses_nor_repeats_anything(rig):
    names = rig.put_quick(2000)
    for _ in range(2):
        done = len(rig.ledger())
        worker = rig.start()
        wait_for(lambda done=done: len(rig.ledger()) > done or not rig.left())
        assert worker.ready().stop() == 0
    rig.drain()
    assert rig.names("start") == sorted(names)
    assert {entry["attempt"] for entry in rig.ledger()} == {1}


@any_store
def test_a_second_signal_does_not_wait_for_the_grace(rig):
    rig.put("hung", "hang")
    rig.put("blocking the loop", "wait_deafly", to="awaited")
    worker = rig.start("--grace", "1h")
    rig.await_ledger("start", count=2)
    worker.send(signal.SIGTERM)
    wait_for(lambda: worker.logged("stopping"))
    assert worker.stop() == 130
    assert "Traceback" not in worker.output


@on_stores("jobs-postgres", "messages-redis")
@pytest.mark.parametrize("how", ["gone", "silent"])
def test_a_worker_stops_although_its_store_is_away_and_its_handler_hangs(rig, proxy, how):
    rig.put("hung", "hang")
    worker = rig.start("--grace", "100ms", dsn=proxy.route(rig.dsn))
    rig.await_ledger("start")
    proxy.silence() if how == "silent" else proxy.refuse()
    assert worker.stop() == 3
    assert "did not take back 1 item" in worker.output


@on_stores("messages-redis")
def test_a_store_that_returns_within_the_grace_still_gets_the_answers(rig, proxy):
    rig.put("done", "wait")
    worker = rig.start(dsn=proxy.route(rig.dsn), patches={"seqctl.worker.worker._HAND_BACK_S": 0})
    rig.await_ledger("start")
    proxy.refuse()
    worker.send(signal.SIGTERM)
    rig.open_gate()
    rig.await_ledger("end")
    refused = proxy.refused
    wait_for(lambda: proxy.refused >= refused + 3 or not worker.alive)
    proxy.resume()
    assert worker.wait() == 0
    assert rig.left() == []


@on_stores("jobs-postgres", "messages-redis")
def test_a_store_that_was_never_reachable_ends_a_drain_with_exit_code_3(rig):
    holder, port = reserve_port()
    with holder:
        worker = rig.start("--drain", dsn=rig.dsn.replace(f"{HOST}:{rig.server.port}", f"{HOST}:{port}"))
        assert worker.wait() == 3
    assert "Cannot reach" in worker.output
