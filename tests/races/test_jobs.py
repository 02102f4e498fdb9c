"""Two Postgres connections in a fixed order: one stops before its commit while the other acts."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context

import psycopg
import pytest

from seqctl import App, NonRetryableError, Rate
from seqctl.db.postgres import Postgres
from seqctl.jobs.claims import Claims
from seqctl.jobs.depths import Depths
from seqctl.jobs.moving import move_jobs
from seqctl.jobs.partitions import Partition, Route
from seqctl.jobs.planner import Claim, Merge
from seqctl.jobs.store import OrderKey
from seqctl.testing import Harness
from seqctl.work.context import attempt_of
from tests.conformance.jobs.stepping import LEASE_MS, Stepper, ids, interruptions, sql
from tests.support.waiting import wait_for


class Race:
    def __init__(self, app, harness, dsn, pool, monkeypatch):
        self.app, self.clock, self.dsn, self.pool = app, harness.clock, dsn, pool
        self.store = app.stores.job_store()
        self.harness, self.steppers = harness, []
        self._gate = threading.local()
        send = Postgres._send

        def gated(db, pipeline, statements, *, begin=True, commit=True):
            text, reached, go_on = getattr(self._gate, "at", (None, None, None))
            if not (text and any(text in query.sql for query, _ in statements)):
                return send(db, pipeline, statements, begin=begin, commit=commit)
            del self._gate.at
            results = send(db, pipeline, statements, begin=begin, commit=False)
            reached.set()
            go_on.wait(60)
            send(db, pipeline, [db.queries("db")("now")], begin=False, commit=commit)
            return results

        monkeypatch.setattr(Postgres, "_send", gated)

    def worker(self, *more, **options):
        self.steppers.append(Stepper(self.app, {"t": options} | {type: {} for type in more}))
        self.steppers[-1].step(0)
        return self.steppers[-1]

    @contextmanager
    def uncommitted(self, action, text):
        """Run `action` up to the commit of the transaction whose SQL holds `text`. Yields its future."""
        reached, go_on = threading.Event(), threading.Event()

        def run():
            self._gate.at = text, reached, go_on
            return action()

        future = self.pool.submit(run)
        try:
            wait_for(lambda: reached.is_set() or future.done())
            assert reached.is_set(), future.result()
            yield future
        finally:
            go_on.set()
        future.result(60)

    def blocked(self, action):
        """Start `action`, and return its future once it waits for a lock."""
        future = self.pool.submit(action)
        waiting = (
            "select 1 from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
        )
        wait_for(lambda: sql(self.app, waiting) or future.done())
        assert not future.done(), future.result()
        return future

    def states(self):
        return [state for (state,) in sql(self.app, "select state from seqctl.jobs order by id")]


CLAIM, ELECT, SETTLE = "set state = 'active'", "set state = 'ready'", "delete from seqctl.jobs"


@pytest.fixture
def race(postgres_dsn, monkeypatch):
    app = App()
    with Harness(app, db_dsn=postgres_dsn) as harness, ThreadPoolExecutor(4) as pool:
        race = Race(app, harness, postgres_dsn, pool, monkeypatch)
        yield race
        for stepper in race.steppers:
            stepper.close()


@pytest.mark.parametrize("types", ["t", "tu"])
def test_two_claims_share_no_job_and_skip_no_more_than_is_taken(race, types):
    one, two = race.worker("u"), race.worker("u")
    stored = [race.app.enqueue(type) for type in types for _ in range(4)]
    with race.uncommitted(lambda: one.claim(2), CLAIM) as first:
        second = two.claim()
    assert ids(first.result()) == stored[:2]
    assert ids(second) == stored[2:]


@pytest.mark.parametrize(("types", "is_plain"), [("t", True), ("tu", True), ("tu", False)])
@pytest.mark.parametrize("then_fails", [False, True])
def test_a_claim_with_an_old_snapshot_does_not_take_a_job_that_changed_hands(
    race, types, is_plain, then_fails
):
    w, id = race.worker("u"), race.app.enqueue("t")
    merge = Merge(Depths().plan(5, 2), {}, is_plain=is_plain) if len(types) > 1 else None
    claim = Claim("default", 5, [Partition(type, 1, 0) for type in types], merge)
    routes = [Route("default", type) for type in types]
    query, params = Claims(race.store.db, routes, "late", LEASE_MS).statement(claim, {})
    # The clock is read after the snapshot is taken and before any row is locked, so the statement can wait there.
    waits = "(select cast(:now as bigint) from pg_advisory_xact_lock(7))"
    late = type(query)(query.sql.replace("cast(:now as bigint)", waits), "postgres")
    with psycopg.connect(race.dsn) as gate:
        gate.execute("select pg_advisory_xact_lock(7)")
        taken = race.blocked(lambda: race.store.db.rows((late, params)))
        [job] = w.claim()
        if then_fails:
            w.fail(job)
    assert job.id == id and taken.result() == []


def test_two_workers_admitting_one_key_elect_one_holder(race):
    one, two = race.worker(), race.worker()
    first, _ = race.app.enqueue("t", order_key="k"), race.app.enqueue("t", order_key="k")
    with race.uncommitted(lambda: one.claim(), ELECT) as a:
        b = race.blocked(two.claim)
    assert ids(a.result() + b.result()) == [first]
    assert race.states() == ["active", "parked"]


def test_a_job_admitted_while_its_holder_settles_is_not_stranded(race):
    one, two = race.worker(), race.worker()
    race.app.enqueue("t", order_key="k")
    [holder] = one.claim()
    with race.uncommitted(lambda: one.complete(holder), SETTLE):
        next_id = race.app.enqueue("t", order_key="k")
        claimed = race.blocked(two.claim)
    assert ids(claimed.result()) == [next_id]


def test_a_holder_that_settles_while_a_job_is_admitted_elects_it(race):
    one = race.worker()
    race.app.enqueue("t", order_key="k")
    [holder] = one.claim()
    race.app.enqueue("t", order_key="k")
    scan = Claims(race.store.db, [Route("default", "t")], "two", LEASE_MS).scan_heads()
    with race.uncommitted(lambda: race.store.admit(scan.new_keyed), ELECT):
        settled = race.blocked(lambda: one.complete(holder))
    assert settled.result() and race.states() == ["ready"]


def failed_then_waiting(race, w):
    first, second = race.app.enqueue_many("t", range(2), order_key="k")
    w.fail(*w.claim(), NonRetryableError())
    return first, second


def test_a_claim_that_beats_a_demotion_keeps_its_job(race):
    w = race.worker()
    first, second = failed_then_waiting(race, w)
    with race.uncommitted(w.claim, CLAIM) as claimed:
        retried = race.blocked(lambda: race.app.retry(first))
    assert retried.result() and ids(claimed.result()) == [second]
    assert race.states() == ["parked", "active"]
    assert ids(w.step(5, claimed.result()).claimed + w.claim()) == [first]


def test_a_demotion_that_beats_a_claim_puts_the_older_job_first(race):
    w = race.worker()
    first, _ = failed_then_waiting(race, w)
    with race.uncommitted(lambda: race.app.retry(first), ELECT):
        assert w.step(5).claimed == []
    assert ids(w.claim()) == [first] and race.states() == ["active", "parked"]


def test_a_claim_that_beats_a_move_keeps_its_whole_key_in_place(race):
    w = race.worker()
    stored = race.app.enqueue_many("t", range(3), order_key="k")
    with race.uncommitted(w.claim, CLAIM) as claimed:
        moved = race.blocked(lambda: list(move_jobs(race.store, list(map(int, stored)), "other")))
    assert ids(claimed.result()) == stored[:1] and sum(batch.moved for batch in moved.result()) == 0
    assert sql(race.app, "select distinct queue from seqctl.jobs") == [("default",)]


def test_an_urgent_job_that_commits_late_goes_before_a_lower_priority(race):
    w = race.worker()
    race.app.enqueue_many("t", range(5))
    with psycopg.connect(race.dsn) as conn:
        late = race.app.enqueue("t", priority=1, conn=conn)
        overtaking = race.app.enqueue("t", priority=1)
        assert ids(w.claim(1)) == [overtaking]
    assert ids(wait_for(lambda: w.step(1).claimed)) == [late]


def test_a_late_commit_of_a_lower_id_takes_the_turn_of_a_waiting_job(race):
    w = race.worker()
    with psycopg.connect(race.dsn) as conn:
        late = race.app.enqueue("t", order_key="k", conn=conn)
        race.app.enqueue("t", order_key="k", delay_ms=1000)
        assert w.claim() == [] and race.states() == ["ready"]
    assert ids(w.claim()) == [late] and race.states() == ["active", "parked"]


def test_a_late_commit_behind_the_cursor_is_found_in_mid_drain(race):
    w = race.worker()
    with psycopg.connect(race.dsn) as conn:
        late = race.app.enqueue("t", conn=conn)
        race.app.enqueue("t")
        w.claim(1)

    def keep_draining():
        race.app.enqueue_many("t", range(2))
        return late in ids(w.step(1).claimed)

    wait_for(keep_draining)


def test_a_renewal_that_beats_recovery_keeps_the_job(race):
    w = race.worker()
    race.app.enqueue("t")
    [job] = w.claim()
    race.clock.advance(LEASE_MS)
    with race.uncommitted(lambda: w.renew(job), "set lease_until"):
        recovered = race.blocked(lambda: w.maintain("recovery"))
    assert not recovered.result() and w.complete(job)


def test_recovery_that_beats_its_worker_and_a_second_recovery_counts_once(race):
    w, one, two = race.worker(), race.worker(), race.worker()
    race.app.enqueue("t")
    [job] = w.claim()
    race.clock.advance(LEASE_MS)
    with race.uncommitted(lambda: one.maintain("recovery"), "claims = -claims"):
        job.progress(0.5)
        w.renew(job)  # waits for nobody
        again = race.blocked(lambda: two.maintain("recovery"))
        completed = race.pool.submit(w.complete, job)
    assert not again.result() and not completed.result()
    assert not w.renew(job)
    assert [(job.attempt, interruptions(job)) for job in w.claim()] == [(1, 1)]


@pytest.mark.parametrize("limit", [{"concurrency": 2}, {"rate": Rate(2, 1000)}])
def test_a_limit_holds_against_a_claim_in_flight_and_other_types_go_on(race, limit):
    one, two = race.worker(**limit), race.worker("free", **limit)
    race.app.enqueue_many("t", range(5))
    free = race.app.enqueue("free", priority=-1)
    with race.uncommitted(lambda: one.claim(1), CLAIM):
        assert ids(two.claim()) == [free]
    assert len(two.claim()) == 1 and one.claim() == []


@pytest.mark.parametrize("commits", [True, False])
def test_a_duplicate_of_an_uncommitted_job_waits_for_the_verdict(race, commits):
    with psycopg.connect(race.dsn) as conn:
        first = race.app.enqueue("t", dedupe_key="d", conn=conn)
        second = race.blocked(lambda: race.app.enqueue("t", dedupe_key="d"))
        conn.commit() if commits else conn.rollback()
    assert (second.result() == first) == commits and race.states() == ["ready"]


def test_a_duplicate_of_a_job_that_is_finishing_is_a_new_job(race):
    w, first = race.worker(), race.app.enqueue("t", dedupe_key="d")
    [job] = w.claim()
    with race.uncommitted(lambda: w.complete(job), SETTLE):
        second = race.blocked(lambda: race.app.enqueue("t", dedupe_key="d"))
    assert second.result() != first and race.states() == ["ready"]


def test_a_retry_against_an_uncommitted_duplicate_runs_both(race):
    w, failed = race.worker(), race.app.enqueue("t", dedupe_key="d")
    w.fail(*w.claim(), NonRetryableError())
    with psycopg.connect(race.dsn) as conn:
        newer = race.app.enqueue("t", dedupe_key="d", conn=conn)
        retried = race.blocked(lambda: race.app.retry(failed))
    assert retried.result() and ids(w.claim()) == [failed, newer]


def test_a_transaction_that_replaces_an_expired_duplicate_blocks_no_worker(race):
    w = race.worker()
    race.app.enqueue("t", dedupe_key="d", ttl_ms=1)
    other = race.app.enqueue("t")
    race.clock.advance(1)
    with psycopg.connect(race.dsn) as conn:
        fresh = race.app.enqueue("t", dedupe_key="d", conn=conn)
        assert ids(w.claim()) == [other]
    assert ids(w.claim()) == [fresh] and race.states() == ["active"] * 2


@pytest.mark.parametrize("limit", [{}, {"concurrency": 5}])
def test_pause_returns_only_after_a_claim_in_flight_and_stops_the_next(race, limit):
    w = race.worker(**limit)
    race.app.enqueue_many("t", range(2))
    with race.uncommitted(lambda: w.claim(1), CLAIM):
        paused = race.blocked(lambda: race.app.stores.pause("default", None, None))
    paused.result()
    assert w.step(1).claimed == [] and race.states() == ["active", "ready"]


def test_a_claim_that_waited_for_a_pause_sees_it(race):
    w = race.worker()
    race.app.enqueue("t")
    with race.uncommitted(lambda: race.app.stores.pause("default", None, None), "insert into seqctl.pauses"):
        claimed = race.blocked(w.claim)
    assert claimed.result() == []


def test_a_keyed_job_that_is_routed_after_a_head_scan_is_not_parked_where_nobody_looks(race):
    id = race.app.enqueue("mail", order_key="k")
    scan = Claims(race.store.db, [Route("default", "t")], "other", LEASE_MS).scan_heads()
    assert scan.new_keyed == {"default": {int(id): "k"}}
    owner = Stepper(race.app, {"mail": {"queue": "mail"}})
    race.steppers.append(owner)
    owner.step(0, queue="mail")
    race.store.admit(scan.new_keyed)
    assert ids(owner.claim(queue="mail")) == [id]


def test_a_transaction_that_replaces_an_expired_keyed_job_blocks_no_worker(race):
    race.app.enqueue("t", order_key="k", dedupe_key="d", ttl_ms=1)
    behind = race.app.enqueue("t", order_key="k")
    race.clock.advance(1)
    with psycopg.connect(race.dsn) as conn:
        race.app.enqueue("t", dedupe_key="d", conn=conn)
        assert ids(race.worker().claim()) == [behind]


def test_a_transaction_with_the_dedupe_key_of_an_unrouted_job_blocks_no_worker(race):
    unrouted = race.app.enqueue("t", dedupe_key="d")
    other = race.app.enqueue("t", queue="mail")
    with psycopg.connect(race.dsn) as conn:
        fresh = race.app.enqueue("t", queue="mail", dedupe_key="d", conn=conn)
        w = race.worker(queue="mail")
        assert ids(w.claim(queue="mail")) == [other]
    assert ids(w.claim(queue="mail")) == [unrouted, fresh]


def test_a_retry_that_waits_for_a_dedupe_key_does_not_keep_the_order_key(race):
    w = race.worker()
    failed = race.app.enqueue("t", order_key="k", dedupe_key="d")
    w.fail(*w.claim(), NonRetryableError())
    with psycopg.connect(race.dsn) as conn:
        race.app.enqueue("t", dedupe_key="d", conn=conn)
        retried = race.blocked(lambda: race.app.retry(failed))
        later = race.app.enqueue("t", order_key="k")
        assert ids(w.claim()) == [later] and not retried.done()
    assert retried.result()


def test_recovery_waits_for_an_order_key_before_it_locks_the_row(race):
    id = race.app.enqueue("t", order_key="k")
    late, other = race.worker(), race.worker()
    (job,) = late.claim()
    race.clock.advance(LEASE_MS)
    lock_key = race.store.queries("lock_keys", keys=[OrderKey("default", "k")])
    with race.uncommitted(lambda: race.store.db.run(lock_key), "pg_advisory_xact_lock("):
        recovery = race.blocked(lambda: other.maintain("recovery"))
        assert sql(race.app, "select id from seqctl.jobs for update skip locked") == [(int(id),)]
    assert recovery.result() and not late.complete(job)


def test_a_job_is_removed_even_if_it_changes_hands_after_every_read(race, monkeypatch):
    id, read = race.app.enqueue("t"), race.store.rows

    def read_and_change(*args, **options):
        rows = read(*args, **options)
        sql(race.app, "update seqctl.jobs set claims = claims + 1")
        return rows

    monkeypatch.setattr(race.store, "rows", read_and_change)
    assert race.app.remove(id) and race.harness.jobs() == []


def test_a_job_keeps_its_lease_while_its_transaction_holds_its_successor(race):
    race.app.enqueue("t", dedupe_key="chain")
    owner, other = race.worker(), race.worker()
    (job,) = owner.claim()
    with psycopg.connect(race.dsn) as conn:

        def handler():
            attempt_of(job).begin()
            return race.app.enqueue("t", dedupe_key="chain", conn=conn)

        successor = Context().run(handler)
        race.clock.advance(LEASE_MS - 1)
        assert owner.renew(job)
        race.clock.advance(1)
    assert ids(other.claim()) == [successor] and owner.complete(job)
