"""What `status` learns of each type's latest attempts, from workers that have come and gone."""

import pytest

from seqctl import App, NonRetryableError
from seqctl.monitor.recent import read_recent
from seqctl.testing import Harness
from seqctl.worker.history.counts import SECOND, Series

MAIL = Series("jobs", "default", "mail")


@pytest.fixture
def harness(db_dsn):
    app = App()

    @app.job("mail")
    def mail(job):
        if job.payload == "bad":
            raise NonRetryableError("refused")

    with Harness(app, db_dsn=db_dsn) as harness:
        yield harness


def work(harness, *, good=0, bad=0, then_s=0):
    harness.app.enqueue_many("mail", ["good"] * good + ["bad"] * bad)
    harness.run()
    harness.advance(then_s * 1000)


def test_failures_after_many_successes_fill_the_short_window_and_date_the_run(harness):
    work(harness, good=500, then_s=20)
    began = harness.clock()
    work(harness, bad=4, then_s=30)
    work(harness, bad=3, then_s=2)
    mail = read_recent(harness.app.stores.db).attempts[MAIL]
    assert (mail.last_10s.completed, mail.last_10s.failed) == (0, 3)
    for window in (mail.last_minute, mail.last_5m, mail.last_hour, mail.last_day):
        assert (window.completed, window.failed, window.first_failures) == (500, 7, 7)
    assert (mail.run.streak, mail.run.first_streak) == (7, 7)
    assert mail.run.failing_since == mail.run.streak_since == began
    assert (mail.run.last_success_at, mail.run.last_failure_at) == (began - 20 * SECOND, began + 30 * SECOND)

    harness.advance(1_200_000)
    mail = read_recent(harness.app.stores.db).attempts[MAIL]
    assert (mail.last_5m.attempts, mail.last_hour.attempts, mail.run.failing_since) == (0, 507, began)


def test_a_few_successes_do_not_end_a_run_of_failures_and_a_recovery_does(harness):
    began = harness.clock()
    work(harness, good=5, bad=10, then_s=60)
    work(harness, good=3, then_s=60)
    run = read_recent(harness.app.stores.db).attempts[MAIL].run
    assert (run.streak, run.failing_since) == (0, began)
    work(harness, good=30)
    assert read_recent(harness.app.stores.db).attempts[MAIL].run.failing_since is None


def test_a_release_is_marked_when_first_seen_and_again_after_a_rollback(harness, monkeypatch):
    began = harness.clock()
    for release in ("v1", "v1", "v2", "v2", "v1"):
        monkeypatch.setenv("SEQ_RELEASE", release)
        harness.advance(60_000)
    recent = read_recent(harness.app.stores.db)
    marks = [((r.at - began) // SECOND, r.name, r.again) for r in recent.releases]
    assert marks == [(60, "v1", False), (180, "v2", False), (300, "v1", True)]
    assert recent.release_before(began + 200 * SECOND).name == "v2"
    assert recent.release_before(began + 2000 * SECOND) is None
