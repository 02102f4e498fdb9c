"""Maintenance runs beside claims, and neither its time nor its errors hold them up."""

import threading
import tracemalloc
from contextlib import contextmanager

import pytest

from seqctl import App, NonRetryableError
from seqctl.monitor.findings import Examiner
from seqctl.monitor.overview import read_overview
from tests.conformance.jobs.stepping import LEASE_MS, sql
from tests.support.waiting import wait_for

REFUSE_DELETING_FAILED_JOBS = {
    "postgres": [
        "create function refuse() returns trigger language plpgsql as $$ begin raise 'keep it'; end $$",
        "create trigger keep before delete on seqctl.jobs for each row when (old.state = 'failed')"
        " execute function refuse()",
    ],
    "sqlite": [
        "create trigger keep before delete on seqctl.jobs when old.state = 'failed'"
        " begin select raise(abort, 'keep it'); end"
    ],
}


@contextmanager
def running(app):
    thread = threading.Thread(target=app.run)
    thread.start()
    try:
        yield
    finally:
        app.stop()
        thread.join()
        app.close()


@pytest.mark.parametrize("toml", ["[queues.default]\nmax_failed = 0"])
def test_an_error_in_maintenance_stops_no_work_and_is_a_finding(app, db_dsn):
    app.configure(db_dsn=db_dsn)
    app.stores.prepare()
    for statement in REFUSE_DELETING_FAILED_JOBS[app.stores.db.dialect]:
        sql(app, statement)
    done = []

    @app.job("t")
    def handler(job):
        if job.payload == "bad":
            raise NonRetryableError("no")
        done.append(job.payload)

    app.enqueue("t", "bad")
    app.run(burst=True)

    def findings():
        return [
            f.text
            for f in Examiner(app.stores).examine(read_overview(app.stores)).findings
            if "keep it" in f.text
        ]

    with running(app):
        assert "retention failed" in wait_for(findings)[0]
        app.enqueue("t", "good")
        wait_for(lambda: done)


def test_a_listener_that_blocks_maintenance_stops_no_claim(db_dsn):
    app, expired, go_on, done = App(db_dsn), threading.Event(), threading.Event(), []
    app.job("t")(done.append)
    app.on("expired")(lambda event: expired.set() or go_on.wait(60))
    app.stores.prepare()
    app.enqueue("nobody's", ttl_ms=1)
    with running(app):
        assert expired.wait(30)
        app.enqueue("t")
        wait_for(lambda: done, 10)
        go_on.set()


@pytest.mark.parametrize("is_heard", [False, True])
@pytest.mark.parametrize("dsn", ["sqlite"], indirect=True)
def test_expiry_and_recovery_do_not_hold_every_payload_at_once(app, harness, worker, is_heard):
    count, sizes = 100, []
    for event in ("expired", "failed") if is_heard else ():
        app.on(event)(lambda event: sizes.append(len(event.job.payload)))
    w = worker("t")
    app.enqueue_many("t", ["x" * 1_000_000] * count, ttl_ms=LEASE_MS)
    w.claim(count)
    harness.clock.advance(LEASE_MS)
    tracemalloc.start()
    while w.maintain():
        pass
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 70_000_000
    assert harness.jobs() == [] and sizes == [1_000_000] * count * is_heard


def test_a_drain_waits_for_a_job_behind_an_expired_holder_of_its_key(app, harness, worker):
    w = worker("t")
    app.enqueue("t", order_key="k", ttl_ms=10, base_delay_ms=20)
    behind = app.enqueue("t", order_key="k")
    w.fail(*w.claim())
    harness.clock.advance(10)
    w.source.refresh()
    assert w.step(1).claimed == [] and w.source.has_work()
    (job,) = w.claim()
    assert job.id == behind and w.complete(job) and not w.source.has_work()


def test_a_drain_waits_for_a_keyed_job_that_no_worker_has_seen(app, worker):
    w = worker("t")
    assert w.claim() == [] and not w.source.has_work()
    app.enqueue("t", order_key="k")
    assert w.source.has_work()
