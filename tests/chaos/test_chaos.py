"""A short chaos run on each store, and proof that it notices when a safeguard is missing."""

import pytest

from tests.chaos.drills import COMMAND_FAULTS, DRILLS
from tests.chaos.run import run
from tests.chaos.stores import ARENAS

pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize("store", ARENAS)
def test_every_promise_holds_through_one_fault_of_each_kind(store, tmp_path):
    result = run(store, tmp_path, seed=1, items=4000, faults=len(ARENAS[store].faults), drills=DRILLS)
    assert result.violations == []
    assert result.faults.keys() == set(ARENAS[store].faults)
    assert result.commands.keys() == COMMAND_FAULTS  # each landed in mid-command
    assert result.partners.keys() - {store}
    assert result.figures["acknowledged"] >= 4000
    assert result.figures["repeats"] > 0  # the faults did interrupt work


def test_the_checker_fails_without_fencing(tmp_path):
    result = run(
        "postgres", tmp_path, seed=1, items=500, faults=3, only=["freeze_worker"], sabotage="fencing"
    )
    assert "stale answer" in {violation.promise for violation in result.violations}


def test_the_checker_fails_without_the_key_lock(tmp_path):
    size = {"seed": 1, "items": 200, "faults": 5, "rest_s": 3}
    result = run("postgres", tmp_path, **size, only=["slow_commit"], sabotage="key lock")
    assert any(
        promise.startswith("key") or (promise == "stranded" and "is parked" in detail)
        for promise, detail in result.violations
    )
