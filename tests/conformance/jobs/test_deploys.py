"""Two versions of an app, or two apps, in one store: whose queue and limits hold, and where jobs go."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

from seqctl import App, InvalidInputError, StoreError
from seqctl.jobs.moving import Move, move_jobs
from seqctl.monitor.checks import deploys
from seqctl.monitor.overview import read_overview
from seqctl.policy.rate import RateLimit
from seqctl.settings import AppName
from tests.conformance.jobs.stepping import ids, sql


@pytest.fixture
def producer(app, harness):
    """Makes apps in the same store: `producer("shop", t="mail")` has a handler for the type t in the queue mail."""
    restores = []

    def make(name=None, **queues):
        other = App(name=name)
        for type, queue in queues.items():
            other.job(type, queue=queue)(lambda job: None)
        restores.append(other.use(App(app.settings.db_dsn, name=name).settings, harness.clock))
        return other

    yield make
    for restore in restores:
        restore()


def where(harness):
    return {job["id"]: job["queue"] for job in harness.jobs()}


def in_force(app, name="default"):
    (record,) = [record for record in app.stores.job_store().types.records() if record.app == name]
    return record


def found(app):
    return {finding.code: finding for finding in deploys.findings(app.stores, read_overview(app.stores))}


def pass_time(harness, seconds, *live):
    for _ in range(seconds):
        harness.clock.advance(1000)
        for stepper in live:
            stepper.beat()
        for stepper in live:
            stepper.maintain("declarations")


@pytest.mark.parametrize("names", [("default", "default"), ("shop", "billing")])
def test_two_apps_that_share_the_name_of_a_type_keep_their_own_jobs(harness, worker, producer, names):
    one, two = producer(names[0], t="one"), producer(names[1], t="two")
    first = worker(t={"queue": "one"}, app_name=names[0])
    ours = one.enqueue("t")
    second = worker(t={"queue": "two"}, app_name=names[1])
    theirs, ours_too = two.enqueue("t"), one.enqueue("t")
    assert list(second.source.slots) == ["two"]
    assert ids(second.claim(queue="two")) == [theirs]
    assert ids(first.claim(queue="one")) == [ours, ours_too]


def test_a_job_stays_in_the_queue_that_it_was_given(app, harness, worker):
    id = app.enqueue("t", queue="default")
    assert worker(t={"queue": "mail"}).claim(queue="mail") == []
    assert where(harness) == {id: "default"}


def test_an_unrouted_job_waits_for_the_first_worker_of_its_own_app(harness, worker, producer):
    of_shop, of_nobody = producer("shop").enqueue("t"), producer().enqueue("t")
    assert ids(worker(t={"queue": "bills"}, app_name="billing").claim(queue="bills")) == [of_nobody]
    later = producer("shop", t="orders").enqueue("t")
    assert ids(worker(t={"queue": "orders"}, app_name="shop").claim(queue="orders")) == [of_shop, later]


@pytest.mark.parametrize("options", [{}, {"order_key": "k"}, {"queue": "q"}])
def test_looking_up_a_queue_stays_inside_the_callers_transaction(app, dsn, harness, options):
    on_postgres = dsn.startswith("postgres")
    with closing(psycopg.connect(dsn) if on_postgres else sqlite3.connect(app.stores.db.path)) as conn:
        for enqueue in (app.enqueue, app.enqueue_many):
            enqueue("t", [1, 2], conn=conn, **options)  # as the first statement, which has to open it
            conn.rollback()
    assert harness.jobs() == []


def test_a_producer_may_enqueue_the_type_of_another_app(harness, worker, producer):
    billing = worker(t={"queue": "bills"}, app_name="billing")
    assert [producer("web").enqueue("t")] == ids(billing.claim(queue="bills"))


def test_routing_takes_only_the_types_that_belong_in_a_queue_and_keeps_their_order(app, harness, worker):
    jobs = [app.enqueue(type, order_key="user") for type in ("mail", "sms", "resize", "mail")]
    one = worker(mail={"queue": "out"}, sms={"queue": "out"}, resize={"queue": "images"})
    assert ids(one.claim(queue="out") + one.claim(queue="images")) == [jobs[0], jobs[2]]
    assert list(where(harness).values()) == ["out", "out", "images", "out"]


def test_a_store_that_refuses_to_route_stops_no_other_work(app, harness, worker, monkeypatch):
    def refuse(move, ids):
        raise StoreError("a trigger says no")

    monkeypatch.setattr(Move, "batch", refuse)
    app.enqueue("t")
    id = app.enqueue("t", queue="mail")
    poll = worker(t={"queue": "mail"}).source.settle_and_claim([], {"mail": 5})
    assert [attempt.row.id for attempt in poll.claimed] == [id]


def test_a_killed_worker_does_not_bring_its_queue_back(app, harness, worker):
    worker(t={"queue": "one"}).beat()
    second = worker(t={"queue": "two"})
    pass_time(harness, 12, second)
    second.leave()
    worker(t={"queue": "three"})
    assert in_force(app).queue == "three"


def test_a_second_app_leaves_the_unrouted_jobs_that_the_first_runs_where_they_are(app, harness, worker):
    id = app.enqueue("t")
    worker("t")
    assert worker(t={"queue": "bills"}, app_name="billing").claim(queue="bills") == []
    assert where(harness) == {id: "default"}


@pytest.mark.parametrize("options", [{}, {"dedupe_key": "k"}, {"order_key": "k"}])
def test_a_producer_that_cannot_tell_two_apps_apart_is_asked_for_the_queue(app, harness, worker, options):
    worker(t={"queue": "orders"}, app_name="shop")
    assert where(harness) | {app.enqueue("t", **options): "orders"} == where(harness)
    worker(t={"queue": "bills"}, app_name="billing")
    with pytest.raises(InvalidInputError, match=r"billing in 'bills', shop in 'orders'\. Name the queue"):
        app.enqueue("t", **options)
    with pytest.raises(InvalidInputError, match="Several apps"):
        app.enqueue_many("t", [1, 2])
    assert len(where(harness)) == 1
    app.enqueue("t", queue="bills", **options)


def test_keys_hold_while_a_named_app_changes_the_queue_of_a_type(app, harness, worker, producer):
    old_code, new_code = producer("shop", t="old"), producer("shop", t="new")
    old = worker(t={"queue": "old"}, app_name="shop")
    new = worker(t={"queue": "new"}, app_name="shop")
    jobs = [code.enqueue("t", order_key="k") for code in (old_code, new_code, new_code)]
    assert new_code.enqueue("t", dedupe_key="d", delay_ms=1) == (
        plain := old_code.enqueue("t", dedupe_key="d")
    )
    assert set(where(harness).values()) == {"old"}
    assert app.remove(plain)
    old.leave()
    for id in jobs:
        pass_time(harness, 1, new)
        assert in_force(app, "shop").queue == "old"
        (job,) = new.claim(queue="old")
        assert job.id == id
        new.complete(job)
    pass_time(harness, 1, new)
    assert [new_code.enqueue("t"), old_code.enqueue("t")] == ids(new.claim(queue="new"))


def test_a_key_holds_when_a_job_is_committed_to_the_old_queue_just_after_the_change(app, harness, worker):
    worker(t={"queue": "old"}, app_name="shop").leave()
    new = worker(t={"queue": "new"}, app_name="shop")
    straggler = app.enqueue("t", order_key="k", queue="old")
    later, other = app.enqueue("t", order_key="k"), app.enqueue("t", order_key="other")
    assert ids(new.claim(queue="new")) == [other]
    for id in (straggler, later):
        (job,) = new.claim(queue="old")
        assert job.id == id
        new.complete(job)


def test_a_limit_holds_across_the_queues_of_one_worker(app, harness, worker):
    worker(t={"queue": "old"}, app_name="shop").leave()
    new = worker(t={"queue": "new", "concurrency": 3}, app_name="shop")
    first = app.enqueue_many("t", range(5), queue="old")
    harness.clock.advance(1)
    app.enqueue_many("t", range(5), queue="new")
    claimed = new.source.settle_and_claim([], {"new": 10, "old": 10}).claimed
    assert [attempt.row.id for attempt in claimed] == first[:3]


def test_a_canary_that_is_rolled_back_leaves_no_job_of_a_named_app_behind(app, harness, worker, producer):
    old = worker(t={"queue": "old"}, app_name="shop")
    canary = worker(t={"queue": "new"}, app_name="shop")
    jobs = [producer("shop", t="new").enqueue("t"), app.enqueue("t")]
    canary.leave()
    assert ids(old.claim(queue="old")) == jobs


def test_a_named_app_serves_a_former_queue_only_while_that_has_its_jobs(app, harness, worker):
    worker(t={"queue": "old"}, app_name="shop").leave()
    id = app.enqueue("t", delay_ms=60_000)
    worker(t={"queue": "new"}, app_name="shop").leave()
    restarted = worker(t={"queue": "new"}, app_name="shop")
    assert list(restarted.source.slots) == ["new", "old"]
    assert app.remove(id)
    assert list(worker(t={"queue": "new"}, app_name="shop").source.slots) == ["new"]


def test_work_left_in_a_former_queue_is_a_finding_until_it_is_moved(app, harness, worker, producer):
    old, canary = worker(t={"queue": "old"}), worker(t={"queue": "new"})
    id = producer(t="new").enqueue("t")
    pass_time(harness, 1, old, canary)
    assert list(found(app)) == ["workers_disagree"]
    canary.leave()
    assert found(app)["left_behind"].command == "seqctl jobs move -q new --type t --to-queue old"
    assert found(app)["left_behind"].severity == "warning"
    harness.clock.advance(61_000)
    assert found(app)["left_behind"].severity == "critical"
    assert list(move_jobs(app.stores.job_store(), [int(id)], "old")) == [(1, 0)]
    assert found(app) == {}
    assert ids(old.claim(queue="old")) == [id]


def test_the_jobs_of_an_app_whose_workers_are_down_are_not_taken_for_left_behind(
    app, harness, worker, producer
):
    worker(t={"queue": "bills"}, app_name="billing").leave()
    worker(t={"queue": "orders"}, app_name="shop").beat()
    producer("billing").enqueue("t")
    assert found(app) == {}


def test_keys_in_two_queues_and_two_apps_in_one_are_findings(app, harness, worker, producer):
    for queue in ("old", "new"):
        worker(t={"queue": queue}).beat()
        producer(t=queue).enqueue("t", order_key="k")
    assert found(app)["split_keys"].command == "seqctl jobs move -q new --type t --to-queue old"
    assert "pause new for the move" in found(app)["split_keys"].text
    for name in ("shop", "billing"):
        worker("u", app_name=name).beat()
    assert "billing and shop run each other's jobs: u in default" in found(app)["shared_queue"].text


def test_the_start_of_an_older_worker_removes_no_limit(app, harness, worker):
    strict = worker(t={"concurrency": 2, "rate": RateLimit(3, 60_000)})
    old = worker("t")
    app.enqueue_many("t", range(10))
    running = old.claim()
    assert len(running) == 2
    old.complete(*running)
    assert len(old.claim() + strict.claim()) == 1


def test_a_limit_loosens_once_no_live_worker_holds_it(app, harness, worker):
    strict, loose = worker(t={"concurrency": 1}), worker(t={"concurrency": 5})
    pass_time(harness, 12, strict, loose)
    pass_time(harness, 4, loose)
    assert in_force(app).concurrency == 1
    pass_time(harness, 3, loose)  # the strict one has been killed
    assert in_force(app).concurrency == 5


def test_an_outage_of_the_store_loosens_no_limit(app, harness, worker):
    strict, loose = worker(t={"concurrency": 1}), worker("t")
    pass_time(harness, 12, strict, loose)
    harness.clock.advance(120_000)
    pass_time(harness, 2, loose, worker("t"))  # these two reach the store again first
    assert in_force(app).concurrency == 1


def test_a_limit_and_its_window_outlast_every_worker(app, harness, worker):
    first = worker(t={"rate": RateLimit(2, 60_000)})
    app.enqueue_many("t", range(5))
    first.complete(*first.claim())
    first.leave()
    assert worker(t={"by_flags": True}).claim() == []
    assert in_force(app).rate == (2, 60_000)


def test_each_app_has_its_own_limit(harness, worker, producer):
    shop = worker(t={"queue": "orders", "concurrency": 1}, app_name="shop")
    billing = worker(t={"queue": "bills", "concurrency": 3}, app_name="billing")
    for name in ("shop", "billing"):
        producer(name).enqueue_many("t", range(5))
    assert (len(billing.claim(queue="bills")), len(shop.claim(queue="orders"))) == (3, 1)


@pytest.mark.parametrize("former", ["default", "folder"])
def test_a_limit_holds_through_the_deploy_that_names_the_app(app, harness, worker, former):
    limited = {"rate": RateLimit(3, 60_000)}
    unnamed = worker(t=limited, app_name=former)
    app.enqueue_many("t", range(9))
    assert len(unnamed.claim(2)) == 2
    named, restarted = worker(t=limited, app_name=AppName("shop", former)), worker(t=limited, app_name=former)
    assert len(named.claim() + unnamed.claim() + restarted.claim()) == 1
    assert [record.app for record in app.stores.job_store().types.records()] == ["shop"]


@pytest.mark.parametrize("former", ["default", "folder"])
@pytest.mark.parametrize("stop_first", [False, True])
@pytest.mark.parametrize("order", [("shop", "billing"), ("billing", "shop")])
def test_two_apps_that_had_one_name_keep_their_own_jobs_once_each_is_named(
    harness, worker, producer, former, stop_first, order
):
    old = {name: worker(t={"queue": name}, app_name=former) for name in ("shop", "billing")}
    for each in old.values() if stop_first else ():
        each.leave()
    for name in order:
        named = worker(t={"queue": name}, app_name=AppName(name, former))
        old[name].leave()
        assert list(named.source.slots) == [name]
        assert [producer(name, t=name).enqueue("t")] == ids(named.claim(queue=name))


def test_two_apps_that_get_one_name_from_their_file_are_told_so(app, harness, worker):
    def start(module, queue):
        (
            started := worker(t={"queue": queue}, app_name=AppName("folder", loaded_from=f"{module}:app"))
        ).beat()
        return started

    deploy = [start("shop", "orders"), start("shop", "sales")]
    assert "shared_name" not in found(app) and not deploy[1].notes
    other = start("billing", "bills")
    assert "billing:app and shop:app both get the name folder" in other.notes[0][1]
    assert (found(app)["shared_name"].text, found(app)["shared_name"].severity) == (
        other.notes[0][1],
        "warning",
    )
    harness.clock.advance(901_000)
    deploy[0].beat(), other.beat()
    assert found(app)["shared_name"].critical


def test_a_worker_with_its_handler_from_flags_keeps_to_the_limit_of_the_app_in_its_queue(
    app, harness, worker
):
    worker(t={"concurrency": 1}, app_name="shop").leave()
    app.enqueue_many("t", range(3))
    assert len(worker(t={"by_flags": True}, app_name="ops").claim()) == 1
    assert [record.app for record in app.stores.job_store().types.records()] == ["shop"]


def test_a_worker_with_its_handler_from_flags_does_not_take_an_apps_type_to_its_queue(app, harness, worker):
    worker(t={"queue": "mail"}).leave()
    worker(t={"queue": "rescue", "by_flags": True}).leave()
    assert in_force(app).queue == "mail"


def test_a_type_that_has_only_such_workers_follows_them(app, harness, worker):
    worker(t={"queue": "one", "by_flags": True}).leave()
    worker(t={"queue": "two", "by_flags": True})
    assert in_force(app).queue == "two"


def test_a_worker_whose_declarations_were_forgotten_declares_again(app, harness, worker):
    frozen = worker(t={"concurrency": 1})
    sql(app, "delete from seqctl.declarations")
    worker("t")
    assert in_force(app).concurrency is None
    pass_time(harness, 2, frozen)
    assert in_force(app).concurrency == 1


def move(app, jobs, queue="to"):
    steps = list(move_jobs(app.stores.job_store(), sorted(map(int, jobs)), queue))
    return sum(step.moved for step in steps), sum(step.left_with_key for step in steps)


def test_a_move_keeps_the_order_of_keys_also_among_those_already_there(app, harness, worker):
    jobs = [app.enqueue("t", order_key="k", queue=queue) for queue in ("from", "to", "from", "to")]
    target = worker(t={"queue": "to"})
    target.step(0)
    target.claim(0)
    assert move(app, jobs) == (2, 0)
    for id in jobs:
        (job,) = target.claim(queue="to")
        assert job.id == id
        target.complete(job)


def test_a_key_moves_in_one_transaction_however_many_batches_its_jobs_fill(app, harness):
    jobs = app.enqueue_many("t", range(300), order_key="k", queue="from")
    steps = move_jobs(app.stores.job_store(), list(map(int, jobs)), "to")
    assert next(steps) == (300, 0)
    assert sum(step.moved + step.left_with_key for step in steps) == 0


def test_a_key_stays_while_one_of_its_jobs_runs_or_is_not_chosen(app, harness, worker):
    running = app.enqueue_many("t", range(3), order_key="running", queue="from")
    source = worker(t={"queue": "from"})
    (job,) = source.claim(queue="from")
    split = app.enqueue_many("t", range(3), order_key="split", queue="from")
    free = app.enqueue("t", queue="from")
    assert move(app, [*running[1:], *split[:2], free]) == (1, 4)
    source.complete(job)
    assert move(app, [*running[1:], *split]) == (5, 0)
    assert set(where(harness).values()) == {"to"}


def test_a_move_takes_failed_jobs_and_drops_a_dedupe_key_that_is_taken(app, harness, worker):
    failed = app.enqueue("t", queue="from", order_key="k", max_attempts=1)
    source = worker(t={"queue": "from"})
    source.fail(*source.claim(queue="from"))
    moving, there = (app.enqueue("t", dedupe_key="d", queue=queue) for queue in ("from", "to"))
    assert move(app, [failed, moving]) == (2, 0)
    assert [(job["id"], job["queue"], job["state"], job["dedupe_key"]) for job in harness.jobs()] == [
        (failed, "to", "failed", None),
        (moving, "to", "pending", None),
        (there, "to", "pending", "d"),
    ]


@pytest.mark.parametrize("is_admitted", [False, True])
def test_a_key_whose_first_job_was_deleted_by_hand_goes_on(app, harness, worker, monkeypatch, is_admitted):
    monkeypatch.setattr("seqctl.jobs.maintenance._KEYS_PER_RUN", 2)
    jobs = {key: app.enqueue_many("t", range(2), order_key=key) for key in "abcde"}
    one = worker("t")
    running = one.claim() if is_admitted else []
    sql(app, "delete from seqctl.jobs where id = :id", id=int(jobs["e"][0]))
    for _ in range(3):
        one.maintain("order keys")
    assert set(ids(running + one.claim())) >= {jobs["e"][1], *(jobs[key][0] for key in "abcd")}
    assert one.notes == [("recovered", "freed 1 order key whose first job had been deleted")]
