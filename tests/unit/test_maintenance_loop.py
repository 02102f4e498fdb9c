"""The maintenance loop, one pass at a time, with scripted tasks and a fake clock."""

import pytest

from seqctl import StoreError, UnreachableError
from seqctl.policy import pacing
from seqctl.work.source import MaintenanceTask
from seqctl.worker import maintenance, outage
from seqctl.worker.log import Log
from seqctl.worker.state import WorkerState

LEASE_S = 5


class Rig:
    """Each task takes the next of its `replies`: whether there is more to do, or an error to raise."""

    def __init__(self):
        self.now, self.takes_s, self.ran = 1000.0, 0, []
        self.replies = {"expiry": [], "recovery": [], "retention": []}
        self.state, self.outage = WorkerState(0), outage.Outage("the store", Log())

    def start(self):
        tasks = [
            self.task("expiry", every_s=1),
            self.task("recovery", every_s=1, wait_after_outage_s=LEASE_S),
            self.task("retention", every_s=10, frees_work=False),
        ]
        self.loop = maintenance.MaintenanceLoop(tasks, self.outage, self.state, Log())

    def task(self, name, **options):
        def run():
            assert self.loop.busy
            self.ran.append(name)
            self.now += self.takes_s
            reply = self.replies[name].pop(0) if self.replies[name] else False
            if isinstance(reply, Exception):
                raise reply
            return reply

        return MaintenanceTask(name, run, **options)

    def after(self, seconds):
        """Returns the tasks that run once this much time has passed."""
        self.now, self.ran = self.now + seconds, []
        self.wait_s = self.loop.run_due()
        return self.ran


@pytest.fixture
def rig(monkeypatch):
    rig = Rig()
    for module in (maintenance, outage, pacing):
        monkeypatch.setattr(module, "monotonic", lambda: rig.now)
    rig.start()
    assert rig.after(0) == ["expiry", "recovery", "retention"]
    return rig


def test_each_task_keeps_its_own_pace_unless_it_has_more_to_do(rig):
    assert rig.after(0.5) == [] and rig.wait_s == 0.5
    rig.replies["expiry"] = [True]
    assert rig.after(0.5) == ["expiry", "recovery"] and rig.wait_s == 0
    assert rig.after(0) == ["expiry"]
    assert rig.after(9) == ["expiry", "recovery", "retention"]


@pytest.mark.parametrize("reply", [True, StoreError("deadlock"), UnreachableError("gone")])
def test_it_has_caught_up_only_when_every_task_that_frees_work_is_done(rig, reply):
    rig.replies["expiry"] = [reply]
    caught_up = rig.loop.catch_up()
    assert "expiry" in rig.after(0) and not caught_up.is_set()
    assert "expiry" in rig.after(1) and caught_up.is_set()


def test_a_task_that_frees_no_work_is_not_waited_for(rig):
    rig.replies["retention"] = [StoreError("keep it")]
    caught_up = rig.loop.catch_up()
    rig.after(10)
    assert caught_up.is_set() and rig.loop.errors == ["retention failed: keep it"]
    rig.after(10)
    assert rig.loop.errors == []


def test_a_refusal_that_lasts_ends_only_a_worker_that_is_waiting_to_exit(rig):
    rig.replies["expiry"] = [StoreError("no")] * 3
    rig.after(1), rig.after(maintenance.GIVE_UP_AFTER_S)
    rig.loop.catch_up()
    with pytest.raises(StoreError, match="Work may be left, because expiry failed: no"):
        rig.after(0)


@pytest.mark.parametrize("noticed_by", ["poller", "maintenance"])
def test_recovery_waits_a_whole_lease_from_the_moment_that_the_store_is_back(rig, noticed_by):
    if noticed_by == "poller":
        rig.outage.failed(UnreachableError("gone"))
    else:
        rig.replies["expiry"] = [UnreachableError("gone")]
    assert rig.after(1) == ["expiry"]
    rig.now += 3 * LEASE_S  # one call to a silent server can take longer than a lease
    rig.outage.succeeded()
    assert "recovery" not in rig.after(0) + rig.after(LEASE_S - 1)
    assert "recovery" in rig.after(1)


def test_slow_failures_do_not_slow_the_pace(rig):
    rig.replies["expiry"], rig.takes_s = [UnreachableError("no reply")] * 2, 10
    rig.after(1), rig.after(1)
    assert "expiry" in rig.after(1)


def test_no_task_starts_once_the_worker_is_stopping(rig):
    rig.state.stop()
    assert rig.after(10) == [] and not rig.loop.busy


def test_a_task_that_is_slow_takes_only_its_share_of_the_time(rig):
    rig.takes_s = 0.5
    rig.after(1), rig.after(1)
    assert "expiry" not in rig.after(5) and "expiry" in rig.after(5)


def test_a_refusal_that_begins_after_it_has_caught_up_ends_the_worker_too(rig):
    caught_up = rig.loop.catch_up()
    rig.after(0)
    rig.replies["recovery"] = [StoreError("no")] * 2
    assert caught_up.is_set() and "recovery" in rig.after(1)
    with pytest.raises(StoreError, match="recovery failed"):
        rig.after(maintenance.GIVE_UP_AFTER_S)


@pytest.mark.parametrize("poller_works", [True, False])
def test_a_store_that_only_maintenance_cannot_reach_is_reported(rig, poller_works):
    if not poller_works:
        rig.outage.failed(UnreachableError("gone"))
    rig.replies["expiry"] = [UnreachableError("too many connections")] * 2
    rig.after(1), rig.after(1)
    assert rig.loop.errors == ["expiry failed: too many connections"] * poller_works
