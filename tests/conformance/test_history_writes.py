"""History counts each attempt once, whatever happens to the writes, and does not grow for ever."""

import random

import pytest

from seqctl import App
from seqctl.db.queries import Query
from seqctl.errors import UnreachableError
from seqctl.monitor.history import History, Only, Period
from seqctl.testing import Harness
from seqctl.worker.history.counts import DAY, HOUR, KEPT, MINUTE, SECOND, Counts, Series
from seqctl.worker.history.outbox import Outbox
from seqctl.worker.history.releases import ReleaseMarker, read_releases
from seqctl.worker.history.rollup import Rollup
from seqctl.worker.registry import Report, WorkerRegistry

MAIL = Series("jobs", "default", "mäil")


class Link:
    """A database whose next transactions can be made to fail, or to wait for something else."""

    def __init__(self, db):
        self.queries, self.rows = db.queries, db.rows
        self.fault = None
        self.before_write = lambda: None
        self._db = db

    def run(self, *statements):
        if self.fault == "away":
            raise UnreachableError("away")
        if statements[0][0].writes:
            self.before_write()
        rows = self._db.run(*statements)
        if self.fault == "reply lost":
            raise UnreachableError("reply lost")
        return rows


@pytest.fixture
def harness(db_dsn):
    with Harness(App(), db_dsn=db_dsn) as harness:
        harness.clock.advance((-harness.clock() % HOUR) / 1000)
        yield harness


@pytest.fixture
def db(harness):
    return harness.app.stores.db


def outbox_on(link, harness, worker="w"):
    return Outbox(link, worker, lambda: harness.clock() / SECOND)


def put(outbox, completed):
    outbox.put([(MAIL, Counts(completed, durations={30: completed}))], [])


def completed(db, since):
    now = db.now()
    steps = History(db, Only()).steps(Period.covering(since, now + 1, now))
    return {(at - since) // MINUTE: step[MAIL].completed for at, step in steps}


def count(db, table):
    return db.rows((Query(f"select count(*) from seqctl.{table}", db.dialect, report=True), {}))[0][0]


def test_a_batch_whose_reply_was_lost_is_not_counted_again_even_after_its_rollup(harness, db):
    began, link = harness.clock(), Link(db)
    outbox = outbox_on(link, harness)
    put(outbox, 5)
    link.fault = "reply lost"
    with pytest.raises(UnreachableError):
        outbox.flush()
    harness.clock.advance(120_000)
    Rollup(db).run()
    assert count(db, "history_batches") == 0
    link.fault = None
    put(outbox, 2)
    outbox.flush()
    assert completed(db, began) == {0: 5, 2: 2}


def test_what_ends_while_the_store_is_away_arrives_later_under_its_own_minute(harness, db):
    began, link = harness.clock(), Link(db)
    outbox, link.fault = outbox_on(link, harness), "away"
    for _ in range(600):
        put(outbox, 1)
        with pytest.raises(UnreachableError):
            outbox.flush()
        harness.clock.advance(1000)
    link.fault = None
    outbox.flush()
    assert count(db, "history_batches") < 70
    by_minute = completed(db, began)
    assert sum(by_minute.values()) == 600
    assert list(by_minute) == list(range(10))
    assert all(30 <= count <= 90 for count in by_minute.values())


def test_a_rollup_that_stalls_while_another_takes_over_adds_nothing(harness, db):
    began, link, outbox = harness.clock(), Link(db), outbox_on(db, harness)
    put(outbox, 5)
    outbox.flush()
    harness.clock.advance(20_000)

    def take_over():
        put(outbox, 2)
        outbox.flush()
        harness.clock.advance(20_000)
        Rollup(db).run()

    link.before_write = take_over
    Rollup(link).run()
    assert count(db, "history_batches") == 0
    assert completed(db, began) == {0: 7}


def test_every_width_has_the_same_total_and_old_rows_go(harness, db):
    began, total, rollup, rng = harness.clock(), 0, Rollup(db), random.Random(1)
    outboxes = [outbox_on(db, harness, f"w{n}") for n in range(3)]
    for _ in range(50):
        for outbox in outboxes:
            put(outbox, amount := rng.randint(1, 9))
            outbox.flush()
            total += amount
        harness.clock.advance(200_000)
    assert rollup.run()  # more than one pass holds
    assert sum(completed(db, began).values()) == total
    assert not rollup.run()
    for days in (2, 11):
        harness.clock.advance(days * DAY / 1000)
        assert sum(completed(db, began).values()) == total

    harness.clock.advance(KEPT[HOUR] / 1000)
    put(outboxes[0], 1)
    outboxes[0].flush()
    harness.clock.advance(120_000)
    rollup.run()
    tables = ("history", "history_batches", "history_samples", "history_writers")
    assert [count(db, table) for table in tables] == [len(KEPT), 0, 0, 1]


def test_an_old_worker_that_restarts_during_a_deploy_is_no_rollback_until_the_new_ones_have_gone(harness, db):
    registry = WorkerRegistry(db)

    def start(worker, release, app="shop"):
        harness.clock.advance(1000)
        registry.heartbeat(worker, Report(), draining=False)
        (marker := ReleaseMarker(db, worker, app, release)).run()
        return marker

    def marks():
        return [release.describe() for release in read_releases(db, 0)]

    old = start("a", "v1")
    start("b", "v2")
    start("c", "v1", app="blog")
    restarted = start("d", "v1")
    old.run()
    assert marks() == ["release v1 of shop", "release v2 of shop", "release v1 of blog"]
    registry.leave("b")
    restarted.run()
    restarted.run()
    assert marks()[3:] == ["back to release v1 of shop"]
