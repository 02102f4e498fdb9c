"""No claim passes over a job of a higher priority, whatever its worker has or has not been told."""

import math
import random

import psycopg
import pytest

from seqctl.db.notifications import FollowUps
from seqctl.db.sqlite_wakeups import DataVersionWakeups
from seqctl.jobs import heads
from seqctl.policy.pacing import ScanSchedule
from seqctl.testing import Harness
from tests.conformance.jobs.stepping import Stepper, ids, sql
from tests.conformance.jobs.test_plans import Meter


@pytest.fixture
def uninformed(monkeypatch):
    """Every notification is lost, and a worker scans the heads only when it is refreshed."""
    for wakeups in (FollowUps, DataVersionWakeups):
        monkeypatch.setattr(wakeups, "take", lambda self: set())
    monkeypatch.setattr(ScanSchedule, "next_at", lambda self: math.inf if self._trusted_until else 0)


def next_jobs(w, count):
    """What the worker claims on what it knows, or after a scan if that is nothing."""
    return w.step(count).claimed or w.step(count).claimed or w.claim(count)


URGENT = {
    "same type": {"type": "a"},
    "idle type": {"type": "idle"},
    "other network": {"type": "a", "requires_network": False},
    "just due": {"type": "a", "delay_ms": 5},
    "order key": {"type": "a", "order_key": "k"},
    "limited type": {"type": "limited"},
}


@pytest.mark.parametrize("busy", ["a", "ab"])
def test_an_urgent_job_goes_next_unannounced(app, harness, worker, uninformed, busy):
    w = worker("a", "b", "idle", limited={"concurrency": 5})
    for backlog, priority in [(-3, -2), (-3, 0), (-3, 1), (0, 1), (3, 4)]:
        for type in busy:
            app.enqueue_many(type, range(30), priority=backlog)
        for name, options in URGENT.items():
            w.claim(1)
            urgent = app.enqueue(**options, priority=priority)
            harness.clock.advance(5)
            [job] = next_jobs(w, 1)
            assert job.id == urgent, (backlog, priority, name)
            w.complete(job)


def test_a_retry_that_another_worker_left_goes_next_once_it_is_due(app, harness, worker, uninformed):
    w, other = worker("t"), worker("t")
    app.enqueue_many("t", range(5))
    urgent = app.enqueue("t", priority=1)
    for _ in range(2):
        [job] = other.claim(1)
        w.claim(1)
        other.fail(job)
        assert [job.priority for job in w.step(1).claimed] == [0]
        harness.clock.advance(5000)
        assert w.step(1).claimed == []
    assert ids(w.claim(1)) == [urgent]


def test_more_jobs_come_due_at_once_than_one_scan_wakes(app, harness, worker, monkeypatch):
    monkeypatch.setattr(heads, "WOKEN_PER_SCAN", 5)
    monkeypatch.setattr("seqctl.jobs.claims.WOKEN_PER_SCAN", 5)
    w, plain = worker("t"), app.enqueue("t")
    delayed = [app.enqueue("t", priority=n, delay_ms=n) for n in range(1, 24)]
    harness.clock.advance(100)
    assert ids(w.claim()) == [*reversed(delayed), plain]


def test_an_urgent_keyed_job_is_admitted_before_a_crowd_of_others(app, worker):
    app.enqueue_many("t", range(heads.NEW_KEYED_PER_SCAN + 1), order_key=str)
    urgent = app.enqueue("t", order_key="mine", priority=1)
    assert ids(worker("t").step(1).claimed) == [urgent]


def test_an_urgent_job_that_cannot_start_here_holds_up_nothing(app, worker, uninformed):
    w = worker("t", limited={"concurrency": 1})
    w.online = False
    running, _ = app.enqueue_many("limited", range(2), priority=1, requires_network=False)
    app.enqueue("unhandled", priority=1, requires_network=False)
    app.enqueue("t", priority=1)
    plain = app.enqueue_many("t", range(3), requires_network=False)
    assert ids(w.claim(2)) == [running, plain[0]] and ids(w.step(2).claimed) == plain[1:]


@pytest.mark.parametrize("priority", [1, 0, -1])
def test_a_limit_is_shared_in_order_by_jobs_with_and_without_the_network(app, worker, priority):
    stored = [app.enqueue("t", requires_network=n % 2 == 0, priority=priority) for n in range(8)]
    assert ids(worker(t={"concurrency": 3}).claim()) == stored[:3]


@pytest.mark.parametrize("seed", range(3))
def test_claims_follow_a_model_of_the_order(app, harness, worker, uninformed, seed):
    rng, types = random.Random(seed), "abcde"
    workers = [worker(*types[1:], a={"concurrency": 1000}) for _ in range(2)]
    priorities = [[0, 0, 1], [-(2**31) + 1, -1, 0, 0, 2, 2**31 - 1], range(-50, 50)][seed]
    pending = {}  # id -> priority, and when it is due
    for turn in range(120):
        for n in range(rng.choice([0, 1, 2, 12])):
            priority, delay_ms = rng.choice(priorities), rng.choice([0, 0, 3, 20])
            options = {"requires_network": rng.random() < 0.5, "priority": priority, "delay_ms": delay_ms}
            if rng.random() < 0.1:
                options["order_key"] = f"{turn}.{n}"
            pending[app.enqueue(rng.choice(types), **options)] = priority, harness.clock() + delay_ms * 1000
        harness.clock.advance(1)
        due = sorted((priority for priority, at in pending.values() if at <= harness.clock()), reverse=True)
        jobs = next_jobs(rng.choice(workers), rng.choice([1, 3, 10]))
        assert [job.priority for job in jobs] == due[: len(jobs)] and bool(jobs) == bool(due)
        for job in jobs:
            del pending[job.id]


@pytest.mark.parametrize("priority", [0, 1, -1])
def test_claims_do_not_read_the_dead_entries_that_an_old_snapshot_keeps(
    app, postgres_dsn, monkeypatch, uninformed, priority
):
    monkeypatch.setattr(heads, "_MANY_DEAD", 500)
    with Harness(app, db_dsn=postgres_dsn), psycopg.connect(postgres_dsn) as old:
        old.execute("set transaction isolation level repeatable read")
        old.execute("select 1 from seqctl.store")
        app.enqueue_many("t", range(2000), priority=priority)
        sql(app, "delete from seqctl.jobs")
        stored = app.enqueue_many("t", range(5), priority=priority) + app.enqueue_many(
            "t", range(5), priority=priority - 1
        )
        w = Stepper(app, {"t": {}})
        w.claim(5), w.claim(1)
        meter = Meter(app, monkeypatch)
        assert ids(w.step(2).claimed) == stored[6:8]
        assert max(entries for _, entries in meter.take().values()) < 100
        w.close()


def test_an_urgent_job_goes_next_behind_an_old_snapshot(app, postgres_dsn, monkeypatch, uninformed):
    monkeypatch.setattr(heads, "_MANY_DEAD", 500)
    with Harness(app, db_dsn=postgres_dsn), psycopg.connect(postgres_dsn) as old:
        old.execute("set transaction isolation level repeatable read")
        old.execute("select 1 from seqctl.store")
        app.enqueue_many("t", range(2000))
        sql(app, "delete from seqctl.jobs")
        plain = app.enqueue_many("t", range(3))
        w = Stepper(app, {"t": {}})
        w.claim(1)
        urgent = app.enqueue("t", priority=1)
        assert ids(w.step(2).claimed + w.step(2).claimed) == [urgent, plain[1]]
        w.close()


@pytest.mark.parametrize(
    "locked", [{"priority": 5}, {"priority": 5, "delay_ms": 1}, {"priority": -1, "delay_ms": 1}]
)
def test_jobs_that_a_transaction_has_locked_hold_up_no_others(app, postgres_dsn, locked):
    with Harness(app, db_dsn=postgres_dsn) as harness, psycopg.connect(postgres_dsn) as other:
        held = app.enqueue_many("t", range(40), **locked)
        other.execute("select from seqctl.jobs for update")
        free = [app.enqueue(type, priority=priority) for priority in (1, 0, -2) for type in ("t", "limited")]
        harness.clock.advance(1)
        w = Stepper(app, {"t": {}, "limited": {"concurrency": 2}})
        polls = [w.step(1) for _ in range(80)]
        assert ids([job for poll in polls for job in poll.claimed]) == free[:5]
        assert max(poll.wait_s or 0 for poll in polls[-10:]) >= 0.1  # it does not spin
        other.rollback()
        assert ids(w.claim(2)) == held[:2]
        w.close()
