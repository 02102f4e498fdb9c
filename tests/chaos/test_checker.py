"""Each of the checker's rules can fail, and a fault excuses only what it could have caused."""

from collections import Counter

import pytest

from tests.chaos import shape
from tests.chaos.checker import Fault, Item, check, check_apps, check_copies, check_ticks
from tests.chaos.ledger import Run, Tick


def ran(serial, start, end, answer="completed", pid=1):
    return Run(serial, pid, start, start, end, answer != "retry", answer)


def broken(kind, runs, *, count=1, key=None, faults=(), stored=None, not_before=0):
    items = {serial: Item(kind, key, not_before, acknowledged=True) for serial in range(count)}
    return {violation.promise for violation in check(items, runs, faults, stored or {})}


def test_work_must_finish_give_up_or_still_have_to_wait():
    assert broken("plain", []) == broken("plain", [ran(0, 1, 2, "retry")]) == {"lost"}
    assert broken("detached", [ran(0, 1, 2, "detached")]) == {"lost"}
    assert broken("plain", [], stored={0: "ready"}) == {"stranded"}
    assert broken("plain", [], stored={0: "given up"}) == broken("far", [], stored={0: "ready"}) == set()
    assert broken("delayed", [ran(0, 1, 2)], not_before=1.5) == {"early"}


@pytest.mark.parametrize(
    ("answer", "fault", "expected"),
    [
        ("retry", None, set()),
        (None, Fault("kill", 1, 2, pid=1), set()),
        (None, None, {"ran twice"}),
        (None, Fault("kill", 1, 2, pid=2), {"ran twice"}),
        (None, Fault("crash", 100, 101), {"ran twice"}),
        ("failed", Fault("crash", 1, 2), {"ran twice"}),
        ("completed", Fault("crash", 1, 2), {"doubled"}),
    ],
)
def test_a_second_run_needs_a_reason(answer, fault, expected):
    assert broken("plain", [ran(0, 1, 2, answer), ran(0, 3, 4)], faults=[fault] * bool(fault)) == expected


def test_an_answer_accepted_after_a_takeover_is_never_excused():
    runs = [ran(0, 1, 5), ran(0, 3, 6, "refused", pid=2)]
    assert broken("plain", runs, faults=[Fault("freeze", 1, 5)]) == {"stale answer"}


@pytest.mark.parametrize(
    ("copies", "expected"),
    [([1, 2], []), ([1], ["lost"]), ([1, 2, 2], ["doubled"]), ([1, 2, 3, 3], ["doubled"])],
)
def test_a_store_must_hold_one_copy_of_each(copies, expected):
    assert [promise for promise, _ in check_copies([1, 2], Counter(copies), "an import")] == expected


def test_keys_and_limits():
    faults = [Fault("crash", 0, 10)]
    assert broken("keyed", [ran(0, 1, 3), ran(1, 2, 4)], count=2, key="k", faults=faults) == {"key overlap"}
    assert broken("keyed", [ran(1, 1, 2), ran(0, 3, 4)], count=2, key="k", faults=faults) == {"key order"}
    for kind, most, promise in ("limited", shape.AT_ONCE, "concurrency"), ("rated", shape.RATE_MAX, "rate"):
        for count, expected in (most, set()), (most + 1, {promise}):
            assert broken(kind, [ran(n, 1, 2) for n in range(count)], count=count, faults=faults) == expected


def test_looser_limits_count_only_while_the_new_version_is_alone():
    items = {serial: Item("limited", acknowledged=True) for serial in range(shape.AT_ONCE + 1)}
    runs = [ran(serial, 5, 6) for serial in items]
    assert list(check(items, runs, (), {}, loosened=[(4, 7)])) == []
    assert [promise for promise, _ in check(items, runs, (), {}, loosened=[(1, 2)])] == ["concurrency"]


def test_slow_work_neither_overlaps_its_retry_nor_is_done_again():
    assert broken("slow", [ran(0, 1, 2, "retry"), ran(0, 3, 4)]) == set()
    assert broken("slow", [ran(0, 1, 5, "released"), ran(0, 3, 4)]) == {"overlapped itself"}
    assert broken("slow", [ran(0, 1, 2, "released"), ran(0, 3, 4)]) == {"ran twice"}


def test_each_app_runs_only_its_own_jobs():
    items = {0: Item("billing"), 1: Item("plain")}
    assert list(check_apps(items, [ran(0, 1, 2, pid=9), ran(1, 1, 2)], {9})) == []
    assert len(list(check_apps(items, [ran(0, 1, 2), ran(1, 1, 2, pid=9)], {9}))) == 2


@pytest.mark.parametrize(
    ("times", "faults", "expected"),
    [
        (range(20), [], set()),
        ([*range(20), 4.1], [Fault("crash", 3, 5)], {"tick doubled"}),
        (range(10), [], {"schedule silent"}),
        (range(10), [Fault("crash", 10, 18)], set()),
    ],
)
def test_a_schedule_runs_each_tick_once(times, faults, expected):
    ticks = [Tick(shape.SHOP, at, at) for at in times] + [Tick(shape.BILLING, at, at) for at in range(20)]
    assert {promise for promise, _ in check_ticks(ticks, faults, 0, 20)} == expected
