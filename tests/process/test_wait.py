"""`app.wait` and `app.await_job`, beside a real worker."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from seqctl import App, InvalidInputError, NonRetryableError, NotFoundError
from seqctl.jobs import waiters
from seqctl.worker.log import Log
from tests.support.waiting import wait_for
from tests.support.workers import working


@pytest.fixture(params=["postgres", "pgbouncer", "sqlite"])
def app(request):
    with closing(App(request.getfixturevalue(f"{request.param}_dsn"))) as app:
        app.stores.prepare()
        yield app


@pytest.fixture
def polls(monkeypatch):
    """For each poll of the store, how many waiters it served and whether notifications will come."""
    seen, poll = [], waiters._Watcher._poll

    def noted(self, store, waiting):
        is_notified = poll(self, store, waiting)
        seen.extend([(len(waiting), is_notified)] * bool(waiting))
        return is_notified

    monkeypatch.setattr(waiters._Watcher, "_poll", noted)
    return seen


def test_it_returns_a_result_or_a_failure_and_raises_otherwise(app):
    @app.job("t", keep_result_ms=60_000)
    def double(job):
        if job.payload < 0:
            raise NonRetryableError("negative")
        return 2 * job.payload

    good, bad, later = double.enqueue(21), double.enqueue(-1), double.enqueue(0, delay_ms=60_000)
    for timeout_ms in (0, 30):
        with pytest.raises(TimeoutError, match=f"seqctl jobs why {good}"):
            app.wait(good, timeout_ms=timeout_ms)
    for unknown in ("999", "nonsense"):
        with pytest.raises(NotFoundError):
            app.wait(unknown)
        with pytest.raises(NotFoundError):
            asyncio.run(app.await_job(unknown))
    with pytest.raises(InvalidInputError, match="timeout_ms"):
        app.wait(good, timeout_ms=-1)
    with working(app):
        assert app.wait(good).result == app.wait(good, timeout_ms=0).result == 42
        failed = asyncio.run(app.await_job(bad))
        assert (failed.state, failed.error) == ("failed", "negative")
        assert asyncio.run(app.aget(later)).state == "pending"
        with pytest.raises(TimeoutError):
            asyncio.run(app.await_job(later, timeout_ms=30))


def test_a_thousand_waiters_share_their_polls(app, polls):
    ids = app.job("t")(lambda job: None).enqueue_many(range(1000))

    async def wait_for_all():
        cancelled, *tasks = [asyncio.create_task(app.await_job(id)) for id in [ids[0], *ids]]
        await asyncio.to_thread(wait_for, lambda: any(count > 1000 for count, _ in polls))
        cancelled.cancel()
        await asyncio.to_thread(app.run, drain=True, log=Log())
        return await asyncio.gather(*tasks)

    began = time.monotonic()
    assert [(info.id, info.state) for info in asyncio.run(wait_for_all())] == [
        (id, "completed") for id in ids
    ]
    assert len(polls) <= 2 + (time.monotonic() - began) / 0.025


@pytest.mark.parametrize("ending", ["completed", "failed", "without a receipt"])
def test_on_postgres_a_notification_ends_the_wait(postgres_dsn, polls, monkeypatch, ending):
    monkeypatch.setattr(waiters, "_SLOW_POLL_S", 60)
    monkeypatch.setattr(waiters, "_QUICK_FOR_S", -1)
    with closing(App(postgres_dsn)) as app, ThreadPoolExecutor() as threads:
        app.stores.prepare()

        @app.job("t", receipts=ending != "without a receipt")
        def handle(job):
            if ending == "failed":
                raise NonRetryableError

        waiting = threads.submit(app.wait, handle.enqueue(None), timeout_ms=20_000)
        wait_for(lambda: polls.count((1, True)) == 2)  # the second follows the new connection
        app.run(drain=True, log=Log())
        if ending == "without a receipt":
            assert "receipts=False" in str(waiting.exception())
        else:
            assert waiting.result().state == ending
        assert len(polls) == 3


def test_a_wait_outlasts_the_loss_of_its_connection(postgres_dsn, polls):
    with closing(App(postgres_dsn)) as app, ThreadPoolExecutor() as threads:
        app.stores.prepare()
        id = app.enqueue("t")
        waiting = threads.submit(app.wait, id, timeout_ms=20_000)
        wait_for(lambda: polls)
        with psycopg.connect(postgres_dsn) as conn:
            conn.execute(
                "select pg_terminate_backend(pid, 5000) from pg_stat_activity"
                " where datname = current_database() and pid <> pg_backend_pid()"
            )
        app.remove(id)
        assert waiting.result().state == "removed"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_wait_too(sqlite_dsn):
    with closing(App(sqlite_dsn)) as app:
        app.stores.prepare()
        app.remove(id := app.enqueue("t"))
        app.wait(id)
        if (pid := os.fork()) == 0:
            try:
                os._exit(app.wait(id).state != "removed")
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0


def test_a_store_that_does_not_answer_cannot_outlast_the_timeout(postgres_dsn, monkeypatch):
    monkeypatch.setattr("seqctl.lookup._FIRST_ANSWER_S", 0.05)
    with closing(App(postgres_dsn)) as app, psycopg.connect(postgres_dsn) as other:
        app.stores.prepare()
        id = app.enqueue("t")
        other.execute("lock table seqctl.jobs")
        for wait in (app.wait, lambda *arguments: asyncio.run(app.await_job(*arguments))):
            with pytest.raises(TimeoutError, match="The store has not said"):
                wait(id, 10)


def test_a_job_whose_commit_was_under_way_when_the_wait_began_is_noticed(postgres_dsn, polls, monkeypatch):
    monkeypatch.setattr(waiters, "_SLOW_POLL_S", 30)
    monkeypatch.setattr(waiters, "_QUICK_FOR_S", 5)
    with (
        closing(App(postgres_dsn)) as app,
        psycopg.connect(postgres_dsn) as worker,
        ThreadPoolExecutor() as pool,
    ):
        app.stores.prepare()
        id = app.enqueue("t")
        worker.execute("update seqctl.jobs set state = 'failed'")  # nobody waits yet, so it does not notify
        waiting = pool.submit(app.wait, id, 10_000)
        wait_for(lambda: (1, True) in polls, what="the first poll")
        worker.commit()
        assert waiting.result().state == "failed"
