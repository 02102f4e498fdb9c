"""Dedupe keys, typed payloads, and the client across threads and fork."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from seqctl import App, InvalidInputError, Job, NonRetryableError
from seqctl.records import Scope
from tests.conformance.jobs.stepping import ids, sql


@dataclass
class Invoice:
    number: int
    lines: list[str]


def test_a_dedupe_key_matches_live_jobs_of_its_type_in_its_queue(app, harness, worker, events):
    w = worker("t")
    id = app.enqueue("t", "first", dedupe_key="d")
    assert app.enqueue("t", "dropped", dedupe_key="d") == id
    [job] = w.claim()
    assert app.enqueue("t", dedupe_key="d", order_key="k") == id
    w.detach(job)
    assert app.enqueue("t", dedupe_key="d") == id
    assert [job["payload"] for job in harness.jobs()] == ["first"] and len(events) == 1
    assert app.enqueue("t", dedupe_key="d", queue="elsewhere") != id
    assert app.enqueue("other", dedupe_key="d") != id
    app.complete(id)
    assert app.enqueue("t", dedupe_key="d") != id


def test_sixteen_identical_enqueues_at_once_make_one_job(dsn, harness):
    together = threading.Barrier(16)

    def enqueue(_):
        producer = App(dsn)
        producer.stores.job_store()
        together.wait(60)
        id = producer.enqueue("t", dedupe_key="d")
        producer.close()
        return id

    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(enqueue, range(16)))) == 1
    assert len(harness.jobs()) == 1


def test_a_retry_runs_beside_a_newer_job_that_has_its_dedupe_key(app, worker):
    w = worker("t")
    failed = []
    for _ in range(3):
        failed.append(app.enqueue("t", dedupe_key="d"))
        w.fail(*w.claim(), NonRetryableError())
    assert sum(app.stores.jobs.retry(Scope([int(id) for id in failed[:2]]))) == 2
    assert app.enqueue("t", dedupe_key="d") == failed[0]
    assert app.retry(failed[2])
    assert app.enqueue("t", dedupe_key="d") == failed[0]
    assert ids(w.claim()) == failed


def test_an_expired_job_does_not_absorb_a_new_one(app, harness, worker):
    app.enqueue("t", dedupe_key="d", ttl_ms=10)
    harness.clock.advance(10)
    fresh = app.enqueue("t", dedupe_key="d")
    assert ids(worker("t").claim()) == [fresh]
    assert len(harness.jobs()) == 1


def test_the_typed_handle_carries_dataclasses(app, harness):
    seen = []

    @app.job("invoice", queue="billing")
    def invoice(job: Job[Invoice]):
        seen.append(job.payload)

    sent = [Invoice(n, ["a"]) for n in range(5)]
    invoice.enqueue(sent[0])
    invoice.enqueue_many(iter(sent[1:3]), order_key=lambda payload: payload.number)
    asyncio.run(invoice.aenqueue(sent[3], priority=1))
    asyncio.run(invoice.aenqueue_many(sent[4:]))
    assert {job["queue"] for job in harness.jobs()} == {"billing"}
    harness.run()
    assert sorted(seen, key=lambda payload: payload.number) == sent


def test_a_payload_that_does_not_fit_is_refused_or_fails_alone(app, harness):
    @app.job("invoice")
    def invoice(job: Job[Invoice]):
        pass

    with pytest.raises(InvalidInputError, match=r"does not fit job type 'invoice'.*\$\.number"):
        invoice.enqueue_many([Invoice(1, []), Invoice("two", [])])
    assert harness.jobs() == []
    bad, _ = invoice.enqueue_many([Invoice(1, []), Invoice(2, [])])
    sql(app, "update seqctl.jobs set payload = :text where id = :id", text='{"number": 1}', id=int(bad))
    harness.run()
    [job] = harness.jobs()
    assert (job["id"], job["state"], job["attempts"]) == (bad, "failed", 1) and "`lines`" in job["last_error"]


def test_bulk_ids_follow_the_payloads_across_statements(app, harness):
    stored = app.enqueue_many("t", range(10_050))
    assert sql(app, "select cast(id as text), payload from seqctl.jobs j order by j.id") == [
        (id, str(n)) for n, id in enumerate(stored)
    ]
    assert app.enqueue_many("t", []) == app.enqueue_many("t", [], order_key="k") == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_one_app_serves_threads_and_a_forked_child(app, harness):
    app.enqueue("t")
    if (pid := os.fork()) == 0:
        status = 1
        try:
            status = int(len({app.enqueue("t") for _ in range(20)}) != 20)
        finally:
            os._exit(status)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: app.enqueue("t"), range(40)))) == 40
    assert os.waitpid(pid, 0)[1] == 0
    assert len(harness.jobs()) == 61
