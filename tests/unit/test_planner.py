"""What the claim planner makes of head scans and notifications, and when a Postgres worker looks again."""

from time import monotonic

import pytest

from seqctl.db import notifications
from seqctl.jobs.heads import HeadScan
from seqctl.jobs.partitions import LOWEST, Head, Route, partition_hint
from seqctl.jobs.planner import Planner
from seqctl.jobs.row import JobRow
from seqctl.policy import pacing

NOW = 1_000_000


def planner_with(*heads, **facts):
    planner = Planner([Route("q", "a"), Route("q", "b")], lambda: NOW)
    planner.scanned(HeadScan(NOW, heads, **facts), monotonic())
    return planner


def head(type="a", *, priority=0, run_at=1, network=1):
    return Head("q", type, network, priority, run_at, 1)


def planned(planner, *, online=True):
    return [(p.type, p.priority) for claim in planner.plan({"q": 5}, online=online) for p in claim.partitions]


def test_a_claim_merges_the_due_partitions_of_the_top_priority():
    planner = planner_with(head("a"), head("b"), head("a", priority=-1), head("b", network=0, run_at=NOW + 1))
    assert planned(planner) == [("a", 0), ("b", 0)]


def test_nothing_is_planned_for_a_paused_queue_a_blocked_type_or_the_network_that_is_away():
    assert planned(planner_with(head(), paused=["q"])) == []
    planner = planner_with(head("a"), head("b", network=0))
    assert planned(planner, online=False) == [("b", 0)]
    planner.block({"b": NOW + 2_000_000})
    assert planned(planner, online=False) == []
    assert planner.wait_s({"q": 1}, online=False) == 2


def test_a_full_claim_moves_the_cursor_and_a_short_one_empties_the_partition():
    planner = planner_with(head())
    [claim] = planner.plan({"q": 1}, online=True)
    planner.claimed(claim, [JobRow("7", "q", 1, b"", 1, "a", run_at=50)])
    [claim] = planner.plan({"q": 1}, online=True)
    assert claim.partitions[0].cursor == (50, 7)
    planner.claimed(claim, [])
    assert planned(planner) == [] and planner.schedule.outdated


@pytest.mark.parametrize(("priority", "then"), [(9, 0), (-1, LOWEST)])
def test_one_claim_follows_for_all_the_priorities_below_the_first(priority, then):
    planner = planner_with(head("a", priority=priority), head("b", priority=priority - 2))
    [claim] = planner.plan({"q": 5}, online=True)
    planner.claimed(claim, [JobRow("1", "q", 1, b"", 1, "a", priority)])
    assert planned(planner) == [("a", then), ("b", then)]


def test_a_sleeping_job_sets_a_timer_unless_its_queue_is_paused():
    wakes_at = {("q", 1): NOW + 3_000_000}
    assert planner_with(wakes_at=wakes_at).wait_s({"q": 1}, online=True) == 3
    assert planner_with(wakes_at=wakes_at, paused=["q"]).wait_s({"q": 1}, online=True) is None


@pytest.fixture
def time_stands_still(monkeypatch):
    """So that no scan falls due by itself."""
    now = monotonic() + 0.001
    monkeypatch.setattr(pacing, "monotonic", lambda: now)


def test_a_notification_that_names_a_partition_is_claimed_from_without_a_scan(time_stands_still):
    planner = planner_with(head())
    assert not planner.needs_scan([partition_hint("b", True, 3) + "q"], idle=True)
    assert planned(planner) == [("b", 3)]


def test_a_notification_that_names_none_brings_a_scan_at_once(time_stands_still):
    planner = Planner([Route("q", "a")], lambda: NOW)
    for _ in range(2):
        planner.scanned(HeadScan(NOW, [head()]), pacing.monotonic() - 0.001)
    assert not planner.needs_scan([partition_hint("a", True, 0) + "another queue"], idle=False)
    assert planner.needs_scan(["q"], idle=False)


class Notifications:
    """Wake-ups on a fake clock. Waiting moves the clock."""

    def __init__(self, monkeypatch, *hints):
        self.now, self._hints = 0.0, set(hints)
        monkeypatch.setattr(notifications, "monotonic", lambda: self.now)

    def wait(self, wake_fd, timeout_s):
        self.now += timeout_s + 1e-9

    def take(self):
        hints, self._hints = self._hints, set()
        return hints


@pytest.mark.parametrize(
    ("hint", "first", "looks_ms"),
    [
        ("0\t1\ta\tq", {"0\t1\ta\tq"}, [2, 6, 14, 30, 62, 126, 254]),
        ("other", set(), [32, 96, 224]),
        ("", {""}, []),
    ],
)
def test_a_notification_is_followed_by_looks_at_lengthening_intervals(monkeypatch, hint, first, looks_ms):
    source = Notifications(monkeypatch, hint)
    wakeups, looks = notifications.FollowUps(source, ["q"]), []
    assert wakeups.take() == first
    while source.now < 5:
        wakeups.wait(0, 1)
        looks += [round(source.now * 1000)] * len(wakeups.take())
    assert looks == looks_ms
