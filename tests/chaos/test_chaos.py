"""A short chaos run on each store, and proof that it notices when a safeguard is missing."""

from itertools import chain

import pytest

from tests.chaos.drills import DRILLS
from tests.chaos.run import run
from tests.chaos.stores import ARENAS

pytestmark = pytest.mark.timeout(400)

# Each drill on one store, to keep this short. `python -m tests.chaos` runs them all on every store.
SHARE_OF_DRILLS = {
    "postgres": [("move", "kill"), ("file", "double"), ("remove", "kill"), ("export", "double")],
    "redis": [("move", "double"), ("file", "kill"), ("export", "kill")],
    "sqlite": [("remove", "double")],
}


def test_the_short_run_leaves_out_no_drill():
    assert sorted(chain.from_iterable(SHARE_OF_DRILLS.values())) == sorted(DRILLS)


@pytest.mark.parametrize("store", ARENAS)
def test_every_promise_holds_through_one_fault_of_each_kind(store, tmp_path):
    drills = SHARE_OF_DRILLS[store]
    result = run(store, tmp_path, seed=1, items=4000, faults=len(ARENAS[store].faults), drills=drills)
    assert result.violations == []
    assert result.faults.keys() == set(ARENAS[store].faults)
    for name, how in drills:  # only what landed in mid-command is counted
        assert result.commands[f"{how}_{name}"] >= (2 if name == "move" else 1)  # there and back
        assert result.commands[f"{how}_import"] or name in ("file", "move")
        assert result.partners.keys() - {store} or name != "move"  # with another backend
    assert result.figures["acknowledged"] >= 4000
    assert result.figures["overruns"] > 0
    assert result.figures["ticks"] > 0 or store == "redis"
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


def test_the_checker_fails_with_the_old_rules_for_deploys_and_timeouts(tmp_path):
    size = {"seed": 1, "items": 2000, "faults": 2, "rest_s": 3}
    result = run("sqlite", tmp_path, **size, only=["deploy"], sabotage="old rules")
    broken = {violation.promise for violation in result.violations}
    assert broken >= {"wrong app", "concurrency", "rate", "overlapped itself", "schedule silent"}


def test_the_checker_fails_without_a_record_of_what_has_arrived(tmp_path):
    drills = [("move", "kill"), ("export", "kill"), ("file", "kill")]
    # This seed kills a move between the target's write and the source's, the one moment that needs the record.
    result = run("sqlite", tmp_path, seed=59, items=0, faults=0, drills=drills, sabotage="arrival records")
    doubled = [detail for promise, detail in result.violations if promise == "doubled"]
    by_file = [detail for detail in doubled if "from a file" in detail]
    by_import = [detail for detail in doubled if "kill_import" in detail]
    assert by_file
    assert by_import
    assert len(doubled) > len(by_file) + len(by_import)  # by the move
