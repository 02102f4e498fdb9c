"""Order keys and limits hold across worker processes."""

import random
from itertools import pairwise

from tests.process.rig import on_stores
from tests.support.waiting import wait_for

job_stores = on_stores("jobs-postgres", "jobs-sqlite")


@job_stores
def test_each_key_runs_in_order_and_alone_through_retries(rig):
    chance = random.Random(21)
    payloads = [
        {"name": [key, place], "do": "fail_once" if chance.random() < 0.2 else "nothing"}
        for place in range(50)
        for key in range(20)
    ]
    workers = [rig.start() for _ in range(4)]
    for worker in workers:
        worker.ready()
    for start in range(0, len(payloads), 50):
        rig.put_all(payloads[start : start + 50], order_key=lambda payload: payload["name"][0])
    rig.await_empty()
    ledger = rig.ledger()
    for key in range(20):
        expected = [
            (event, payload["name"])
            for payload in payloads[key::20]
            for event in ["start"] * (1 + (payload["do"] == "fail_once")) + ["end"]
        ]
        assert [(entry["event"], entry["name"]) for entry in ledger if entry["name"][0] == key] == expected


@job_stores
def test_a_retried_job_waits_for_its_running_successor_and_then_goes_first(rig):
    key = {"order_key": "k"}
    first = rig.put("first", "fail", error="final", once=True, options=key)
    rig.put("second", "wait", options=key)
    rig.put("third", options=key)
    rig.start()
    rig.start()
    rig.await_ledger("start", "second")
    assert rig.app.retry(first)
    rig.put("other key", options={"order_key": "other"})
    rig.await_ledger("end", "other key")
    rig.open_gate()
    rig.await_empty()
    keyed = [(e["event"], e["name"]) for e in rig.ledger() if e["name"] != "other key"]
    assert keyed[1:] == [(event, name) for name in ("second", "first", "third") for event in ("start", "end")]


@on_stores("jobs-postgres")
def test_a_worker_on_jobs_and_messages_holds_at_most_five_connections_at_any_concurrency(rig):
    rig.put_quick(200, do="wait", to="awaited")
    rig.app.send_many("awaited", [{"name": "message", "do": "wait"}] * 200)
    rig.app.close()
    rig.start("-q", "awaited", "--concurrency", 1000)
    rig.await_ledger("start", count=400)
    database = rig.dsn.rpartition("/")[2]
    [(count,)] = rig.server.query("select count(*) from pg_stat_activity where datname = %s", [database])
    assert count <= 5


@job_stores
def test_rate_and_concurrency_hold_across_workers_retries_and_a_restart(rig):
    rig.configure(concurrency=1, rate={"max": 5, "per_ms": 400})
    workers = [rig.start() for _ in range(3)]
    for worker in workers:
        worker.ready()
    rig.put_quick(5, do="fail_once", prefix="failing")
    rig.put_quick(20, do="sleep", s=0.005)
    rig.await_ledger("start", count=10)
    assert workers[0].stop() == 0
    rig.start()
    wait_for(lambda: len(rig.ledger("end")) == 25)
    ledger = rig.ledger()
    for entry, following in pairwise(ledger):
        failed = entry["name"].startswith("failing") and entry["attempt"] == 1
        if entry["event"] == "start" and not failed:
            assert (following["event"], following["name"]) == ("end", entry["name"])
    # A job is claimed after the one before it has started, so seven starts span at least six claims.
    starts = [entry["at"] for entry in ledger if entry["event"] == "start"]
    assert len(starts) == 30
    assert min(late - early for early, late in zip(starts, starts[6:], strict=False)) >= 0.4
