"""The log stays readable at any speed, and holds neither payloads nor secrets."""

import re
from collections import Counter

import pytest

from seqctl.policy.backoff import Backoff
from seqctl.work.attempt import Attempt
from seqctl.work.handler import JOBS, Handler
from seqctl.work.row import WorkRow
from seqctl.worker.log import Log
from tests.process.rig import Rig, both_kinds, on_stores
from tests.support.servers import Postgres, Redis


@both_kinds
@pytest.mark.parametrize("text", [True, False])
def test_a_few_items_get_a_line_each_without_their_payloads(rig, text):
    rig.configure(tries=2)
    rig.put("private-name")
    rig.put("private-name", "fail", text="the cause")
    worker = rig.drain(text=text)
    logged = re.findall(r"^\d\d:\d\d:\d\dZ (\w+)", worker.output, re.M) or [
        e["event"] for e in worker.logged()
    ]
    events = Counter(event for event in logged if event != "warning")
    assert events == Counter(["started", "completed", "retry", "failed" if rig.jobs else "dead", "stopped"])
    assert worker.output.count("ValueError: the cause") >= 2
    assert "private-name" not in worker.output
    assert all({"time", "level", "message"} <= entry.keys() for entry in worker.logged())
    assert bool(worker.logged()) != text


@both_kinds
def test_many_items_are_summed_up_and_a_failure_among_them_still_shows(rig):
    rig.put_all([None] * 10_000, to="quiet")
    rig.put("needle", "fail", error="final")
    worker = rig.drain("--concurrency", 100)
    assert len(worker.logged("completed")) < 200
    assert sum(entry["outcomes"].get("completed", 0) for entry in worker.logged("summary")) > 9800
    assert len(worker.logged("failed" if rig.jobs else "dead")) == 1
    assert worker.logged("stopped")[0]["outcomes"]["completed"] == 10_000


@pytest.mark.parametrize(("kind", "store"), [("jobs", "postgres"), ("messages", "redis")])
def test_the_password_is_in_no_log_or_stored_error_over_tls_and_through_an_outage(kind, store):
    with (Redis if store == "redis" else Postgres)(password="hunter/2@xyzzy", tls=True) as server:
        rig = Rig(kind, store, server.dsn, server)
        try:
            rig.configure(tries=1)
            rig.put("telling", "fail", error="settings")
            worker = rig.start("--debug")
            rig.await_empty()
            [record] = rig.given_up()
            server.stop()
            worker.await_logged("store_error")
            worker.stop()
        finally:
            rig.close()
    assert "cannot use" in record.error
    assert not re.search("hunter|xyzzy", worker.output + str(record.as_json()))


@on_stores("jobs-postgres", "jobs-sqlite")
def test_a_drain_that_did_work_still_names_what_it_left_in_its_queue(rig):
    rig.put("done")
    rig.put("left", to="unhandled")
    assert "1 job in default (unhandled)" in rig.drain().logged("waiting")[0]["message"]


def test_a_large_batch_is_counted_as_its_attempts_would_be_one_by_one():
    handler = Handler(JOBS, "t", "q", print, "thread", Backoff(), 1000, 1000)
    attempts = [
        Attempt(row=WorkRow(str(n), "q", 1, b"", 1), handler=handler, started_at=1, duration_s=n * n / 1000)
        for n in range(1, 400)
    ]
    together, singly = Log(), Log()
    for log, batches in ((together, [attempts]), (singly, [[attempt] for attempt in attempts])):
        log.count([handler])
        for batch in batches:
            log.settled(batch)
    one, other = together.tallies[handler], singly.tallies[handler]
    assert (one.outcomes, one.durations) == (other.outcomes, other.durations)
    assert one.total_s == pytest.approx(other.total_s)
    (counts, [sample]), (expected, [expected_sample]) = together.meter.take(), singly.meter.take()
    assert counts == expected
    assert [ended.id for ended in sample.ended] == [ended.id for ended in expected_sample.ended]
