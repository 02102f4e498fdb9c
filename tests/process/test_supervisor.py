"""`seqctl worker --processes N`."""

import os
import signal

import psutil
import pytest

from tests.process.rig import any_store, both_kinds, on_stores
from tests.support.waiting import wait_for
from tests.support.workers import is_running


def children(supervisor, count):
    return [entry["pid"] for entry in supervisor.await_logged("started", count)]


def await_gone(pids):
    wait_for(lambda: not any(map(is_running, pids)), what=f"{pids} to end")


@both_kinds
def test_each_process_takes_its_share_and_a_drain_ends_with_zero(rig):
    names = rig.put_quick(4, do="wait")
    supervisor = rig.start("--processes", 2, "--concurrency", 2, "--drain")
    pids = {entry["pid"] for entry in rig.await_ledger("start", count=4)}
    assert pids == set(children(supervisor, 2))
    rig.open_gate()
    assert supervisor.wait() == 0
    assert rig.names("end") == names


@pytest.mark.parametrize(
    ("rig", "action"), [("jobs-sqlite", "vanish"), ("messages-redis", "kill")], indirect=["rig"]
)
def test_work_that_ends_its_process_costs_only_itself(rig, action):
    rig.configure(lease_ms=700)
    rig.put("poison", action)
    good = rig.put_quick(5)
    supervisor = rig.drain("--processes", 2)
    assert rig.reasons().keys() == {"poison"}
    assert set(rig.names("end")) == set(good)
    assert len(supervisor.logged("restart")) == 2  # the third run is in a child
    assert rig.left() == []


@any_store
def test_a_hung_function_costs_only_itself(rig):
    rig.configure(timeout_ms=300, tries=1)
    rig.put("hung", "hang", options={"order_key": "k"})
    rig.put("behind it", options={"order_key": "k"})
    supervisor = rig.drain("--processes", 1, patches={"seqctl.worker.watchdog.STUCK_AFTER_S": 0.2})
    [hung], [behind] = rig.ledger("start", "hung"), rig.ledger("end", "behind it")
    assert hung["pid"] != behind["pid"]
    assert "timed out" in rig.reasons()["hung"]
    assert "exited with 1" in supervisor.logged("restart")[0]["message"]


@on_stores("messages-redis")
def test_a_child_that_stops_answering_is_killed_and_replaced(rig):
    rig.configure(lease_ms=500)
    rig.put("regex", "hold_the_gil", s=600, once=True)
    supervisor = rig.drain("--processes", 1)
    assert supervisor.logged("stuck")
    assert rig.names("end") == ["regex"]


@any_store
def test_children_that_keep_dying_are_restarted_ever_more_slowly_and_that_is_no_clean_end(rig):
    (rig.folder / "dying.py").write_text("import os\nos._exit(1)\n")
    supervisor = rig.start("--processes", 1, "--app", "dying:app", app=False)
    delays = [float(entry["message"].split()[-2]) for entry in supervisor.await_logged("restart", 4)]
    assert delays[:4] == [0.2, 0.4, 0.8, 1.6]
    assert supervisor.stop() == 1


@any_store
def test_bad_settings_end_the_supervisor_with_the_childs_exit_code(rig):
    supervisor = rig.start("--processes", 2, "--app", "missing:app", app=False)
    assert supervisor.wait() == 2
    assert "no module 'missing'" in supervisor.output


@any_store
@pytest.mark.parametrize("to_all", [False, True], ids=["passed on", "sent to every process"])
def test_a_signal_lets_every_child_finish(rig, to_all):
    names = rig.put_quick(2, do="wait")
    supervisor = rig.start("--processes", 2, "--concurrency", 1)
    pids = [entry["pid"] for entry in rig.await_ledger("start", count=2)]
    supervisor.send(signal.SIGTERM)
    supervisor.await_logged("stopping", 2)
    for pid in pids if to_all else ():
        os.kill(pid, signal.SIGTERM)
    rig.open_gate()
    assert supervisor.wait() == 0
    assert (rig.names("end"), rig.left()) == (names, [])


@any_store
def test_a_second_signal_ends_every_child_at_once(rig):
    rig.put("hung", "hang")
    supervisor = rig.start("--processes", 1, "--grace", "1h")
    rig.await_ledger("start")
    family = [process.pid for process in supervisor.family()]
    supervisor.send(signal.SIGINT)
    supervisor.await_logged("stopping")
    assert supervisor.stop() == 130
    await_gone(family)


@any_store
def test_a_child_that_dies_while_stopping_makes_the_exit_non_zero(rig):
    rig.put("hung", "hang")
    supervisor = rig.start("--processes", 1)
    [start] = rig.await_ledger("start")
    supervisor.send(signal.SIGTERM)
    supervisor.await_logged("stopping")
    os.kill(start["pid"], signal.SIGKILL)
    assert supervisor.wait() == 1


@on_stores("messages-redis")
def test_a_killed_supervisor_leaves_no_orphan_even_when_a_child_is_hung(rig):
    rig.put("deaf", "hold_the_gil", s=600)
    rig.put("hung", "hang")
    supervisor = rig.start("--processes", 2, "--concurrency", 1, "--grace", "1h")
    rig.await_ledger("start", count=2)
    family = supervisor.family()
    supervisor.send(signal.SIGKILL)
    try:
        await_gone([process.pid for process in family])
    finally:
        for process in filter(psutil.Process.is_running, family):
            process.kill()


@any_store
def test_what_a_dead_childs_handlers_started_is_killed(rig):
    rig.put("parent", "start_a_child_and_die")
    rig.start("--processes", 1)
    await_gone([rig.await_ledger("child")[0]["child"]])


@on_stores("messages-redis")
def test_children_are_not_blamed_for_the_time_that_everything_was_paused(rig):
    rig.configure(lease_ms=500)  # so a child may be silent for 2 s
    supervisor = rig.start("--processes", 1)
    pids = [supervisor.pid, *children(supervisor, 1)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    rig.put("afterwards", options={"delay_ms": 2500})
    wait_for(lambda: rig.app.driver.counts()["plain"].ready)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    assert rig.await_ledger("end")[0]["pid"] == pids[1]
    assert not supervisor.logged("stuck")
