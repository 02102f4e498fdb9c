"""What a finished job leaves, and for how long."""

import random
from datetime import timedelta
from itertools import chain

from seqctl import NonRetryableError
from seqctl.jobs.receipt_retention import ReceiptRetention
from seqctl.records import Scope
from tests.conformance.jobs.stepping import LEASE_MS, sql

DAY_MS = 86_400_000


def stored(app, table):
    return sql(app, f"select count(*) from seqctl.{table}")[0][0]


def test_a_job_is_known_from_its_enqueue_until_a_day_after_it_finished(app, harness, worker):
    w, id = worker(t={"base_delay_ms": 1000}), app.enqueue("t", {"card": "4242"})
    created_at = app.get(id).created_at
    assert (app.get(id).state, app.get(id).started_at, app.get(id).worker) == ("pending", None, None)
    w.fail(*w.claim())
    assert (app.get(id).attempts, app.get(id).error) == (1, "RuntimeError: no")
    harness.clock.advance(1000)
    (job,) = w.claim()
    assert app.get(id).state == "active"
    harness.clock.advance(250)
    w.complete(job)

    info = app.get(id)
    assert (info.state, info.attempts, info.worker, info.type) == ("completed", 2, w.name, "t")
    assert (info.payload, info.result, info.error, info.created_at) == (None, None, None, created_at)
    assert info.started_at - created_at == timedelta(seconds=1)
    assert info.finished_at - info.started_at == timedelta(milliseconds=250)
    assert stored(app, "jobs") == stored(app, "results") == 0
    assert app.enqueue("t", delay_ms=2 * DAY_MS) != id

    harness.clock.advance(DAY_MS - 1)
    w.claim()
    assert app.get(id) == info
    harness.clock.advance(1)
    assert app.get(id) is app.get("nonsense") is None
    w.claim()
    assert stored(app, "receipts") == 0


def test_each_way_of_ending_is_told_apart(app, harness, worker):
    w = worker("t", "other")
    detached, failed, running = app.enqueue_many("t", range(3))
    first, second, _ = w.claim()
    w.detach(first), w.fail(second, NonRetryableError("bad"))
    assert app.get(detached).state == "detached"
    waiting, expired = app.enqueue("other"), app.enqueue("t", ttl_ms=1)
    assert app.complete(detached) and app.remove(running) and app.remove(waiting)
    harness.clock.advance(1)
    w.claim()
    seen = [app.get(id) for id in (detached, failed, running, waiting, expired)]
    assert [(i.state, i.attempts, i.worker, bool(i.started_at), bool(i.finished_at)) for i in seen] == [
        ("completed", 1, w.name, True, True),
        ("failed", 1, w.name, True, True),
        ("removed", 0, w.name, True, True),
        ("removed", 0, None, False, True),
        ("expired", 0, None, False, True),
    ]


def test_a_refused_outcome_leaves_no_receipt_and_no_result(app, harness, worker):
    slow, other = (worker(t={"keep_result_ms": DAY_MS}) for _ in range(2))
    lost = app.enqueue("t")
    late = slow.claim()
    harness.clock.advance(LEASE_MS)
    again = other.claim()
    removed, held = app.enqueue_many("t", range(2))
    late += slow.claim()
    app.remove(removed)
    assert len(slow.step(0, late).refused) == 2
    assert [app.get(id).state for id in (lost, removed, held)] == ["active", "removed", "completed"]
    assert [job["id"] for job in harness.jobs("completed")] == [held]
    other.complete(*again)
    assert app.get(lost).worker == other.name


def test_jobs_are_found_and_listed_by_id_however_their_batches_interleave(app, harness, worker):
    w = worker("a", b={"keep_result_ms": 1000})
    ids = [id for type in "abab" for id in app.enqueue_many(type, range(60))]
    jobs = w.claim(1000)
    random.Random(1).shuffle(jobs)
    for start in range(0, 200, 25):
        w.complete(*jobs[start : start + 25])
    done = {job.id for job in jobs[:200]}
    assert [job["id"] for job in harness.jobs("completed")] == [id for id in ids if id in done]
    expected = [(id, "completed" if id in done else "active") for id in ids]
    assert [(job["id"], job["state"]) for job in harness.jobs("any")] == expected
    assert [job.id for job in chain.from_iterable(app.stores.jobs.scan(Scope(state="any")))] == ids[::-1]
    assert [(id, app.get(id).state) for id in ids[::7]] == expected[::7]
    harness.clock.advance(1000)  # so that only receipts are left
    of_type_b = chain.from_iterable(app.stores.jobs.scan(Scope(type="b", state="completed")))
    assert {job.id for job in of_type_b} == {job.id for job in jobs[:200] if job.type == "b"}


def test_receipts_can_be_off_also_for_a_process_without_the_handler(app, harness, worker):
    w = worker("loud", quiet={"receipts": False})
    ran = [app.enqueue("quiet"), app.enqueue("loud")]
    w.complete(*w.claim())
    app.remove(removed := app.enqueue("quiet"))
    assert [bool(app.get(id)) for id in (*ran, removed)] == [False, True, False]


def test_the_oldest_receipts_go_past_the_count_and_results_stay_for_their_time(app, harness, worker):
    w = worker("t", kept={"keep_result_ms": 3 * DAY_MS}, brief={"keep_result_ms": 1000})
    kept = app.enqueue("kept", {"n": 1})
    w.complete(*w.claim())
    ids = app.enqueue_many("t", range(600))
    jobs = w.claim(600)
    for start in range(0, 600, 2):  # more rows than one slice
        w.complete(*jobs[start : start + 2])
    brief = app.enqueue("brief", "secret")
    w.complete(*w.claim())
    assert app.get(brief).payload == "secret"

    harness.clock.advance(1000)
    assert (app.get(brief).state, app.get(brief).payload) == ("completed", None)
    while ReceiptRetention(app.stores.db, most=11).run():
        pass
    assert [job["id"] for job in harness.jobs("completed")] == [kept, *ids[-10:], brief]
    assert stored(app, "results") == 1
    harness.clock.advance(2 * DAY_MS)
    w.claim()
    assert app.get(kept).payload == {"n": 1}
    harness.clock.advance(DAY_MS)
    w.claim()
    assert app.get(kept) is None and stored(app, "results") == stored(app, "receipts") == 0


def test_a_result_that_cannot_be_kept_says_so_and_its_job_runs_once(app, harness):
    loop = []
    loop.append(loop)
    results = [{"é": ["\0😀", 10**30]}, False, None, object(), float("nan"), "\ud800", loop, "x" * 2**20]
    calls = []

    @app.job("t", keep_result_ms=timedelta(days=1), receipts=False)
    def handle(job):
        calls.append(job.payload)
        return results[job.payload]

    ids = handle.enqueue_many(range(len(results)))
    harness.drain()
    seen = [app.get(id) for id in ids]
    assert sorted(calls) == [info.payload for info in seen] == list(range(len(results)))
    assert {info.state for info in seen} == {"completed"}
    assert [(info.result, info.result_error) for info in seen[:3]] == [(value, None) for value in results[:3]]
    assert all(info.result is None and "result" in info.result_error for info in seen[3:])
    assert "1 MiB" in seen[-1].result_error


def test_only_a_type_that_asks_for_it_keeps_its_result(app, harness):
    id = app.job("t")(lambda job: "private").enqueue("private")
    harness.drain()
    assert "private" not in str(sql(app, "select * from seqctl.receipts")) + str(app.get(id))
