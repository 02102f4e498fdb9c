"""Delays and deadlines are times on the store's clock, so they move when it is set."""

from seqctl import App
from seqctl.testing import Harness


def test_a_clock_set_back_postpones_and_one_set_forward_fires_and_expires(db_dsn):
    app, ran = App(), []
    app.job("t")(lambda job: ran.append(job.payload))
    with Harness(app, db_dsn=db_dsn) as harness:
        app.enqueue("t", "delayed", delay_ms=1000)
        app.enqueue("t", "expiring", delay_ms=1000, ttl_ms=5000)
        harness.advance(-60_000)
        assert harness.run() == 61_000
        assert ran == []
        harness.advance(3_600_000)
        assert (ran, harness.jobs()) == (["delayed"], [])
