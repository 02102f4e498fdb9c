"""Jobs that have failed and will be tried again, and the dating of failures."""

from pathlib import Path

import pytest

from seqctl import App, NonRetryableError
from seqctl.admin.selection import group_by_cause
from seqctl.policy.causes import cause_of
from seqctl.policy.units import parse_time
from seqctl.records import Scope
from seqctl.testing import Harness

HOUR_MS = 3_600_000


def test_retrying_is_the_part_of_pending_that_has_failed(seqctl, db_app):
    @db_app.job("hook", base_delay_ms=HOUR_MS, jitter=False)
    def hook(job):
        raise OSError(f"upstream replied {job.payload}")

    ids = [*db_app.enqueue_many("hook", [502, 502]), db_app.enqueue("hook", 404, order_key="k")]
    db_app.run(burst=True)
    waiting = db_app.enqueue("hook", delay_ms=HOUR_MS)

    assert sum(count.retrying for count in db_app.stores.jobs.counts()) == 3
    assert [job["id"] for job in seqctl("jobs", "list", "--state", "retrying", "--json").json] == ids
    assert len(seqctl("jobs", "list", "--state", "pending", "--json").json) == 4
    causes = seqctl("jobs", "causes", "--state", "retrying", "--since", "1m", "--json").json
    assert [(c["pattern"][-3:], c["count"]) for c in causes] == [("502", 2), ("404", 1)]

    chosen = ("--state", "retrying", "--cause", causes[0]["cause"][:3])
    assert seqctl("jobs", "remove", *chosen, "--export", "x.jsonl", "--yes", "--json").json["changed"] == 2
    assert len(Path("x.jsonl").read_text().splitlines()) == 2
    assert [job["id"] for job in seqctl("jobs", "list", "--json").json] == [ids[2], waiting]
    seqctl("jobs", "import", "x.jsonl")
    assert len(seqctl("jobs", "list", *chosen, "--since", "1m", "--json").json) == 2


@pytest.mark.parametrize(("state", "error"), [("retrying", OSError), ("failed", NonRetryableError)])
def test_a_sample_has_the_latest_failures_dated_by_when_they_failed(db_dsn, state, error):
    app = App()

    @app.job("t", base_delay_ms=100 * HOUR_MS, max_delay_ms=100 * HOUR_MS, jitter=False)
    def fail(job):
        raise error(job.payload)

    with Harness(app, db_dsn=db_dsn) as harness:
        app.enqueue_many("t", ["tonight"] * 2, delay_ms=8 * HOUR_MS)
        app.enqueue_many("t", ["long ago"] * 3)
        app.run(burst=True)
        harness.clock.advance(8 * HOUR_MS)
        app.run(burst=True)
        jobs = app.stores.jobs
        (group,) = group_by_cause(jobs.newest_failures(Scope(state=state), 2))
        assert "tonight" in group.pattern and group.first_at == jobs.now()
        assert parse_time(group.as_json()["last_at"]) // 1000 == jobs.now() // 1000


def test_a_prefix_that_two_causes_share_is_refused(seqctl, lite):
    @lite.job("t")
    def fail(job):
        raise NonRetryableError(job.payload)

    lite.enqueue_many(
        "t", [f"no {letter}" for letter in "abcdefghijklmnopq"]
    )  # more than there are hex digits
    lite.run(burst=True)
    digits = [cause_of(job["last_error"]).id[0] for job in seqctl("jobs", "list", "--json").json]
    shared = max(digits, key=digits.count)
    assert "Give more of the id" in seqctl("jobs", "retry", "--cause", shared, "--yes", code=2).err


def test_every_job_ahead_is_counted_however_many_priorities_there_are(db_app):
    last = db_app.enqueue("t")
    for priority in range(1, 41):
        db_app.enqueue("t", priority=priority)
    db_app.enqueue("t", priority=7, delay_ms=HOUR_MS)
    jobs = db_app.stores.jobs
    assert jobs.count_ahead(jobs.get(last), ["t"], 1000) == 40
