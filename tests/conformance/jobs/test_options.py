"""An option does what it says, or is refused."""

import asyncio
import socket
import threading
from dataclasses import dataclass
from datetime import timedelta

import pytest

from seqctl import App, InvalidInputError, Job, Message, Rate, RetryAfterError
from seqctl.testing import Harness


@pytest.fixture
def dsn(sqlite_dsn):
    return sqlite_dsn


@pytest.mark.parametrize("ttl_ms", [600_000, 3_600_000])
def test_a_ttl_that_ends_before_the_delay_is_refused(app, harness, ttl_ms):
    with pytest.raises(InvalidInputError, match="could never run"):
        app.enqueue("t", delay_ms=3_600_000, ttl_ms=ttl_ms)
    assert harness.jobs() == []


@pytest.mark.parametrize("given_to", ["type", "job", "consumer"])
def test_a_timeout_of_none_is_no_timeout(app, harness, given_to):
    seen = []

    def handler(work):
        with socket.socket() as call:
            call.settimeout(work.remaining_ms / 1000)
        seen.append(work.remaining_ms)

    if given_to == "consumer":
        app.consumer("q", timeout_ms=None)(handler)
        app.send("q")
    else:
        app.job("t", timeout_ms=None if given_to == "type" else 1000)(handler)
        app.enqueue("t", **{"timeout_ms": None} if given_to == "job" else {})
    harness.run()
    assert seen == [24 * 86_400_000]


@pytest.mark.parametrize("name", ["max_attempts", "max_delay_ms"])
def test_none_is_refused_where_it_would_read_as_no_limit_and_not_be_one(app, name):
    with pytest.raises(InvalidInputError, match=f"{name} .* must be"):
        app.job("t", **{name: None})


def test_a_timedelta_is_a_duration(app, harness):
    minute, ran = timedelta(minutes=1), []
    app.job("t", timeout_ms=minute, rate=Rate(1, minute), delays_ms=[minute])(ran.append)
    app.consumer("q", visibility_ms=minute)(ran.append)
    app.enqueue_many("t", range(2), delay_ms=minute, ttl_ms=10 * minute)
    app.send("q", delay_ms=minute)
    assert harness.drain() == 120_000 and len(ran) == 3


@pytest.mark.parametrize("options", [{"tz": "Asia/Tokyo"}, {"queue": "q"}, {"limit": 5}])
def test_a_schedules_option_that_would_do_nothing_is_refused(app, options):
    with pytest.raises(InvalidInputError, match=f"{next(iter(options))} does nothing"):
        app.schedule("s", every_ms=1000, **options)(lambda: None)


def test_a_schedule_that_is_declared_while_the_worker_runs_is_refused(app, harness):
    app.job("t", max_attempts=1)(lambda job: app.schedule_job("late", "t", every_ms=1000))
    app.enqueue("t")
    harness.run()
    assert "would never run" in harness.jobs("failed")[0]["last_error"]
    app.schedule_job("in time", "t", every_ms=1000)


def test_a_handler_that_is_declared_while_the_worker_runs_is_warned_of(app, harness, caplog):
    app.job("t")(lambda job: app.job("late")(print))
    app.enqueue("t")
    harness.run()
    assert "this worker does not handle it" in caplog.text


def test_a_schedule_enqueues_as_the_library_does(sqlite_dsn):
    app, heard = App(), []
    app.job("t", queue="mail")(lambda job: None)
    app.on("enqueued")(lambda event: heard.append((event.job.queue, event.job.payload)))
    app.schedule_job("s", "t", {"n": 1}, every_ms=1000)
    with Harness(app, db_dsn=sqlite_dsn) as harness:
        harness.run()
    assert heard == [("mail", {"n": 1})]


def test_run_waits_for_a_store_that_is_down_until_it_is_stopped():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        app = App(f"postgresql://user@127.0.0.1:{unused.getsockname()[1]}/name")
        app.job("t")(print)
        thread = threading.Thread(target=app.run)
        thread.start()
        thread.join(0.5)
        assert thread.is_alive()
        app.stop()
        thread.join(10)
        assert not thread.is_alive()


@dataclass
class Refund:
    dry_run: bool = False


def refund(work: Job[Refund]):
    pass


def test_a_schedule_whose_payload_does_not_fit_stops_the_worker_from_starting(app, harness):
    app.job("refund")(refund)
    app.schedule_job("nightly", "refund", {"dryrun": True}, every_ms=1000)
    with pytest.raises(InvalidInputError, match=r"Schedule 'nightly'.*dryrun"):
        harness.run()


def test_a_message_is_checked_against_its_consumer(app, harness):
    @app.consumer("refunds")
    def consume(message: Message[Refund]):
        pass

    for send in (app.send, lambda queue, payload: asyncio.run(app.asend_many(queue, iter([payload])))):
        with pytest.raises(InvalidInputError, match="dryrun"):
            send("refunds", {"dryrun": True})
        send("refunds", {"dry_run": True})
    assert app.driver.counts()["refunds"].depth == 2


@pytest.mark.parametrize("given_to", ["type", "job", "consumer", "built-in queue"])
def test_a_base_delay_is_not_cut_short_by_a_cap_that_nobody_chose(app, harness, given_to):
    def fail(work):
        raise RuntimeError

    options = {"base_delay_ms": timedelta(hours=1), "jitter": False}
    if given_to in ("type", "job"):
        app.job("t", **options if given_to == "type" else {})(fail)
        app.enqueue("t", **options if given_to == "job" else {})
    else:
        queue = "q" if given_to == "consumer" else "seq_email"
        app.consumer(queue, **options)(fail)
        app.send(queue)
    assert harness.run() == pytest.approx(3_600_000, abs=1)


def test_a_wait_that_a_handler_chooses_may_be_a_timedelta(app, harness):
    def later(job):
        raise RetryAfterError(timedelta(minutes=5))

    app.job("t")(later)
    app.enqueue("t")
    assert harness.run() == 300_000
    harness.advance(timedelta(minutes=5))
    assert harness.jobs()[0]["attempts"] == 2
