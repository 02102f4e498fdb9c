"""Broken systems give the right finding, and healthy but awkward ones wake nobody.

Each is built on a real store, with real workers. What takes minutes happened earlier, by a clock that was set back.
"""

import os
import threading
from collections.abc import Callable
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import psycopg
import pytest

from seqctl import App, Rate
from seqctl.monitor import motion
from seqctl.monitor.checks import store as store_checks
from seqctl.monitor.checks import workers as worker_checks
from seqctl.worker import watchdog
from tests.cli.shop import Shop
from tests.support.letters import bury
from tests.support.servers import Redis
from tests.support.steps import killed_after
from tests.support.waiting import wait_for

BROKEN, HEALTHY = [], []
SQL = ("sqlite", "postgres")
EVERY = (*SQL, "redis")


class Advice(NamedTuple):
    """For a finding whose command cannot mend it: what that command shows, and what then does mend it."""

    shows: str | None
    mend: Callable[[], object] | None = None


def broken(code, severity, says, on=("sqlite",)):
    """The function breaks the system. Unless it returns `Advice`, the printed command must mend it."""

    def register(build):
        for store in on:
            BROKEN.append(pytest.param(build, store, code, severity, says, id=f"{build.__name__}-{store}"))

    return register


def healthy(*warnings, on=("sqlite",)):
    def register(build):
        HEALTHY.extend(pytest.param(build, store, warnings, id=f"{build.__name__}-{store}") for store in on)

    return register


@pytest.fixture
def shop(request, monkeypatch):
    monkeypatch.setattr(motion, "BETWEEN_READINGS_S", 0.05)
    with Shop(request) as shop:
        yield shop


@pytest.mark.parametrize(("build", "store", "code", "severity", "says"), BROKEN)
def test_a_broken_system_gives_one_finding_whose_advice_works(shop, build, store, code, severity, says):
    advice = build(shop.open(store))
    wait_for(lambda: shop.codes().get(code) == severity, interval=0.1, what=f"{code}, {severity}")
    (finding,) = shop.findings()
    assert says in finding["text"]
    shop.seqctl("health", code=int(severity == "critical"))
    shown = shop.follow(finding["command"]) if finding["command"] else None
    if advice and advice.shows:
        assert advice.shows in shown
    if advice and advice.mend:
        advice.mend()
    if not advice or advice.mend:
        wait_for(lambda: code not in shop.codes(), interval=0.1, what="the finding to go")


@pytest.mark.parametrize(("build", "store", "warnings"), HEALTHY)
def test_a_healthy_system_has_no_critical_finding(shop, build, store, warnings):
    build(shop.open(store))
    assert shop.codes() == dict.fromkeys(warnings, "warning")
    shop.seqctl("health")


@pytest.mark.parametrize(
    "reason", ["not_due", "backing_off", "paused", "left_behind", "no_handler", "failed"]
)
def test_the_command_of_each_reason_of_why_removes_it(shop, reason):
    def reasons():
        return {
            each["reason"]: each["command"]
            for each in shop.seqctl("jobs", "why", 2, "--json").json["reasons"]
        }

    shop.open("sqlite").ran("refund", [1])
    shop.worker(queues=["default"])
    options = {"not_due": {"delay_ms": 3_600_000}, "left_behind": {"queue": "urgent"}}.get(reason, {})
    shop.ago().enqueue("refund", {"backing_off": "bad", "failed": "gone"}.get(reason, "hang"), **options)
    if reason in ("backing_off", "failed"):
        shop.past.run()
    if reason == "paused":
        shop.seqctl("queues", "pause", "refunds")
    shop.follow(reasons()[reason])
    wait_for(lambda: reason not in reasons(), interval=0.1)


# Failures


def recovery(shop):
    """The outage ends, and the backoffs with it."""

    def mend():
        shop.outage(False)
        shop.ago(minutes=-601)
        shop.past.run()

    return mend


@broken("failing", "critical", "the last 50 attempts failed. 50 are retrying", SQL)
def every_job_fails(shop):
    shop.outage()
    shop.ran("charge", range(50), seconds=5)
    return Advice("HTTP 503", recovery(shop))


@broken("failing", "critical", "hooks is failing", (*EVERY, "redis alone"))
def every_message_fails(shop):
    shop.outage()
    shop.ran("hooks", range(20), seconds=5)
    return Advice("HTTP 503", recovery(shop))


@broken("failing", "critical", "(8h ago)", SQL)
def everything_has_been_backing_off_for_hours(shop):
    shop.ran("charge", range(300), minutes=490)
    shop.outage()
    shop.ran("charge", range(20), minutes=485)
    shop.worker()
    return Advice("HTTP 503", recovery(shop))


@broken("failing", "critical", "the last 20 attempts failed")
def a_busy_queue_turns_bad_under_a_live_worker(shop):
    shop.ran("charge", range(1000), seconds=2)
    shop.worker()
    shop.outage()
    shop.app.enqueue_many("charge", range(20))
    wait_for(lambda: "last 20" in str(shop.findings()), 15, interval=0.1)
    return Advice("HTTP 503")


@broken("failing", "critical", "of the last 40 attempts failed")
def three_in_four_fail(shop):
    shop.ran("hooks", ["bad", "bad", "bad", "fine"] * 10, seconds=5)
    return Advice("HTTP 503")


@broken("failing", "critical", "charge in default and refund in refunds are failing")
def one_outage_hits_two_queues(shop):
    shop.outage()
    shop.ran("charge", range(20), seconds=6)
    shop.ran("refund", range(10), seconds=5)
    return Advice("HTTP 503", recovery(shop))


@broken("failing", "critical", "10 gave up", SQL)
def every_job_gives_up_at_once(shop):
    shop.ran("charge", ["gone"] * 10, seconds=5)
    return Advice("HTTP 410", lambda: shop.seqctl("jobs", "remove", "--all", "--yes"))


@broken("failing", "critical", "the last 10 attempts failed")
def every_job_fails_and_retention_deletes_it(shop):
    shop.ran("charge", ["gone"] * 10, seconds=5)
    shop.sql("delete from seqctl.jobs")
    shop.worker()
    return Advice(None)


@broken("failing", "critical", "2m after release v2 began", SQL)
def a_release_breaks_a_handler(shop):
    os.environ["SEQ_RELEASE"] = "v1"
    shop.ran("charge", range(10), minutes=60)
    os.environ["SEQ_RELEASE"] = "v2"
    shop.ran("refund", range(10), minutes=12.5)
    shop.outage()
    shop.ran("charge", range(10), minutes=10)
    return Advice("HTTP 503")


@broken("failing", "critical", "the last 6 attempts failed")
def a_quiet_type_fails_once_an_hour(shop):
    shop.outage()
    for hours in range(6, 0, -1):
        shop.ran("charge", [hours], minutes=60 * hours)
    return Advice("HTTP 503")


@broken("failing", "critical", "the last 3 attempts failed")
def the_only_three_jobs_of_a_quiet_type_fail(shop):
    shop.ran("charge", range(50), minutes=30)
    shop.ran("charge", ["bad"] * 3, seconds=5)
    return Advice("HTTP 503")


@broken("failing", "critical", "are failing: the last 6 attempts failed")
def many_types_fail_with_few_jobs_each(shop):
    shop.outage()
    for type in ("charge", "notify", "remind"):
        shop.ago(seconds=5).enqueue_many(type, [1, 2])
    shop.past.run()
    return Advice("HTTP 503")


@broken("failing", "critical", "attempts failed. 7 are retrying")
def new_jobs_go_on_failing_after_a_batch(shop):
    shop.ran("charge", [*range(100), *["bad"] * 6], seconds=15)
    shop.ran("charge", ["bad"], seconds=1)
    return Advice("HTTP 503")


@broken("failing", "critical", "upload in default is failing: the last 6 attempts failed", SQL)
def the_outside_system_fails_every_detached_job(shop):
    shop.ran("upload", range(8), seconds=5)
    for id in "12":
        shop.app.complete(id)
    for id in "345678":
        shop.app.fail(id, "HTTP 500 from the encoder")
    steps = shop.seqctl("history", "--json").json
    assert [sum(step[key] for step in steps) for key in ("completed", "retried")] == [2, 6]
    return Advice("the encoder")


# Work that nobody takes


@broken(
    "no_worker", "critical", "3 jobs of type charge in default and 2 messages in hooks", ("postgres", "redis")
)
def no_worker_is_up(shop):
    shop.ago(minutes=6).enqueue_many("charge", range(3))
    shop.ago(minutes=5).send_many("hooks", range(2))


@broken("no_worker", "critical", "went silent without shutting down")
def the_only_worker_was_killed(shop):
    shop.kill_a_worker(minutes=3)
    shop.ago(minutes=2).enqueue("charge")


@broken("no_worker", "critical", "(2m ago)")
def the_workers_were_stopped_in_the_middle_of_a_backlog(shop):
    shop.ago(minutes=120).enqueue_many("text", range(10))
    shop.ran("text", [], minutes=2)


@broken("lost_worker", "warning", "went silent")
def one_worker_of_two_was_killed(shop):
    shop.kill_a_worker(minutes=1)
    shop.worker()
    return Advice("lost")


@broken("crash_loop", "critical", "They die one after another, and nothing succeeds in default")
def each_new_worker_dies(shop):
    shop.kill_a_worker(minutes=1)
    for seconds in (20, 40):  # its replacements
        shop.sql(
            f"insert into seqctl.workers select id || {seconds}, heartbeat_at + {seconds}000000, "
            f"heartbeat_at + {seconds}000000, draining, report from seqctl.workers order by heartbeat_at limit 1"
        )
    shop.app.enqueue("charge")
    return Advice("lost", lambda: shop.ran("charge", []))


@broken("stalled", "critical", "3 jobs in default", ["postgres"])
def a_transaction_has_locked_the_backlog(shop):
    shop.ago(minutes=180).enqueue_many("charge", range(3))
    holder = shop.enter_context(psycopg.connect(shop.store["db_dsn"]))
    holder.execute("select from seqctl.jobs for update")
    shop.worker_of_long_standing()
    return Advice("idle", holder.rollback)


def cron_ran(shop, *minutes_ago):
    for minutes in minutes_ago:
        shop.ran("charge", [1], minutes=minutes)
    shop.ago(minutes=minutes - 0.5).enqueue("charge")


@broken("no_worker", "critical", "1 job of type charge")
def cron_has_missed_a_turn(shop):
    cron_ran(shop, 21, 16, 11)


@broken("no_handler", "critical", "1 job of type refund in refunds")
def the_workers_serve_other_queues(shop):
    shop.worker(queues=["default"])
    shop.ago(minutes=5).enqueue("refund")


@broken("no_handler", "critical", "is it misspelt")
def a_type_is_misspelt(shop):
    shop.worker()
    id = shop.ago(minutes=5).enqueue("chrage")
    return Advice("chrage", lambda: shop.seqctl("jobs", "remove", id, "--yes"))


@broken("left_behind", "critical", "1 job of type charge in urgent")
def a_job_is_in_a_queue_where_no_worker_looks(shop):
    shop.worker()
    shop.ago(minutes=5).enqueue("charge", queue="urgent")


@broken("down_or_behind", "critical", "down or behind", ["redis alone"])
def messages_age_where_workers_leave_no_record(shop):
    shop.ago(minutes=5).send("hooks", 1)
    return Advice("hooks", shop.past.run)


@broken("paused", "warning", "hooks and refunds are paused: migration", EVERY)
def a_pause_was_forgotten(shop):
    shop.ran("refund", [1], minutes=5)
    for queue in ("hooks", "refunds"):
        shop.seqctl("queues", "pause", queue, "--reason", "migration")


@broken("behind", "warning", "hooks is behind: the oldest has waited 5m")
def the_workers_are_too_few(shop):
    shop.ago(minutes=5).send_many("hooks", ["hang", "hang", 1, 2])
    shop.worker()
    shop.running(2)


@broken("detached", "warning", "1 job of type upload detached")
def nobody_answers_a_detached_job(shop):
    shop.ran("upload", [1], minutes=120)
    return Advice("upload", lambda: shop.seqctl("jobs", "complete", 1))


# Work that does not end


def hang(shop, type, jobs, *, running):
    """How long an attempt has run follows the real clock, so here ten minutes are made short."""
    shop.fixture("monkeypatch").setattr(worker_checks, "LONG_RUNNING_MS", 1)
    shop.ago().enqueue_many(type, ["hang"] * jobs)
    shop.worker()
    shop.running(running)
    return Advice("work.signal.wait()", lambda: shop.seqctl("jobs", "remove", "--state", "active", "--yes"))


@broken("long_running", "warning", "export 1 has been running")
def a_job_hangs(shop):
    return hang(shop, "export", 1, running=1)


@broken("long_running", "critical", "waits in exports, and no timeout will free one")
def hung_jobs_hold_every_slot(shop):
    return hang(shop, "export", 4, running=3)._replace(mend=None)


@broken("blocked_loop", "warning", "The handler of fetch")
def a_coroutine_blocks_the_event_loop(shop):
    app, release = App(), threading.Event()

    @app.job("fetch")
    async def fetch(job):
        release.wait()

    shop.worker(app)
    shop.callback(release.set)
    app.enqueue("fetch")
    return Advice("release.wait()")


@broken("hung", "warning", "Set isolate=True")
def a_handler_ignores_its_timeout(shop):
    shop.fixture("monkeypatch").setattr(watchdog, "STUCK_AFTER_S", 0)
    app, release = App(), threading.Event()
    app.job("parse", timeout_ms=20, max_attempts=1)(lambda job: release.wait())
    shop.worker(app)
    shop.callback(release.set)
    id = app.enqueue("parse")
    wait_for(lambda: "hung" in shop.codes() and "jobs" in shop.codes(), interval=0.1)
    shop.seqctl("jobs", "remove", id, "--yes")
    return Advice("release.wait()")


# Workers, schedules and stores


def refuse(shop, change, when):
    shop.sql(
        f"create trigger refuse before {change} on seqctl.jobs when {when} begin select raise(abort, 'no'); end"
    )
    return lambda: shop.sql("drop trigger refuse")


@broken("failing_worker", "critical", "2 workers on")
def the_store_refuses_every_claim(shop):
    mend = refuse(shop, "update", "new.state = 'active'")
    shop.ago(minutes=5).enqueue("charge")
    shop.worker(), shop.worker()
    wait_for(lambda: all(worker["state"] == "failing" for worker in shop.workers()), interval=0.1)
    return Advice("failing", mend)


@broken("offline", "warning", "cannot reach the network")
def the_only_worker_is_offline(shop):
    app = shop.new_app()
    app.network = SimpleNamespace(is_online=lambda: False, subscribe=lambda listener: None)
    shop.worker(app)
    shop.ago(minutes=5).enqueue("charge", requires_network=True)
    return Advice("offline")


@broken("workers_disagree", "warning", "limits of text")
def two_versions_disagree_on_a_limit(shop):
    newer = App()
    newer.job("text", queue="texts", rate=Rate(max=9, per_ms=1000))(print)
    shop.worker()
    return Advice("disagree", shop.worker(newer).stop)


def with_schedule(shop, **ago):
    with Path("tasks.py").open("a") as tasks:
        tasks.write("app.schedule('tidy', every_ms=HOUR)(lambda: os.path.exists('outage') and 1 / 0)\n")
    shop.reload()
    shop.ago(**ago)
    shop.past.run()


@broken("overdue", "critical", "tidy is 60m overdue")
def a_schedule_has_no_worker(shop):
    with_schedule(shop, minutes=120.1)


@broken("schedule_failed", "warning", "ZeroDivisionError")
def a_schedule_failed_once(shop):
    shop.outage()
    with_schedule(shop, minutes=70)
    shop.past.advance(3_600_000)
    shop.outage(False)


@broken("old_transaction", "warning", "holds back vacuum", ["postgres"])
def a_transaction_is_left_open(shop):
    holder = psycopg.connect(shop.store["db_dsn"])
    shop.callback(holder.close)
    holder.execute("select txid_current()")
    shop.fixture("monkeypatch").setattr(store_checks, "OLD_TRANSACTION_MS", 0)


@broken("redis", "warning", "silently evicts")
def redis_may_evict_messages(shop):
    server = shop.enter_context(Redis(settings={"maxmemory-policy": "allkeys-lru"}))
    os.environ.update(SEQ_QUEUE="redis", SEQ_REDIS_DSN=server.dsn)


@broken("redis", "warning", "no append-only file")
def redis_may_lose_messages_in_a_crash(shop):
    server = shop.enter_context(Redis(settings={"appendonly": "no"}))
    os.environ.update(SEQ_QUEUE="redis", SEQ_REDIS_DSN=server.dsn)


@broken("scheduler", "critical", "last ran plan 3h ago", ["postgres"])
def the_planner_of_open_sequence_is_dead(shop):
    shop.sql("create table seq.job_locks as select 'plan' as job, now() - interval '3 hours' as last_run_at")
    return Advice("plan", lambda: shop.sql("update seq.job_locks set last_run_at = now()"))


@broken("unfinished_move", "critical", "stopped halfway")
def a_move_was_killed(shop):
    def move():
        shop.seqctl("queues", "move", "--to", "sqlite:///other.db", "--yes")

    shop.seqctl("--db", "sqlite:///other.db", "init", "--config", "other.toml")
    shop.app.send("hooks", 1)
    assert any(killed_after(step, move) and shop.app.driver.moves.outbox() for step in count(1))
    shop.fixture("monkeypatch").setattr(store_checks, "UNFINISHED_MOVE_MS", 0)
    return Advice(None, move)


# Healthy but awkward


@healthy("paused")
def paused_on_purpose_with_work_waiting(shop):
    shop.ago(minutes=90).enqueue_many("charge", range(50))
    shop.seqctl("queues", "pause", "default", "--reason", "migration")


@healthy("failing", "paused")
def paused_because_it_was_failing(shop):
    shop.outage()
    shop.ran("charge", range(20), minutes=3)
    shop.seqctl("queues", "pause", "default")


@healthy(on=EVERY)
def a_long_delay(shop):
    shop.ago(minutes=600).enqueue("charge", delay_ms=7 * 86_400_000)
    shop.past.app.send("hooks", 1, delay_ms=7 * 86_400_000)


@healthy("held_back")
def a_rate_limit_at_work(shop):
    shop.ran("text", range(100), minutes=30)
    shop.worker_of_long_standing()


@healthy("retrying", "held_back")
def an_order_key_waits_for_its_first_job(shop):
    for payload in ("bad", 1, 2):
        shop.ago(minutes=30).enqueue("charge", payload, order_key="account")
    shop.past.run()
    shop.worker_of_long_standing()


@healthy("no_worker", on=SQL)
def cron_starts_a_worker_every_five_minutes(shop):
    cron_ran(shop, 14, 9, 4)


@healthy("overdue")
def cron_starts_the_worker_of_a_schedule(shop):
    with_schedule(shop, minutes=64)
    for minutes in (44, 24):
        shop.ran("charge", [], minutes=minutes)


@healthy("behind", on=["redis alone"])
def a_backlog_drains_where_workers_leave_no_record(shop):
    shop.fixture("monkeypatch").setattr(motion, "BETWEEN_READINGS_S", 1)
    shop.ago(minutes=30).send_many("hooks", ["slow"] * 3000)
    shop.worker()
    wait_for(lambda: shop.app.driver.counts()["hooks"].depth < 3000)


@healthy("retrying")
def the_last_few_of_a_batch_are_bad(shop):
    shop.ran("sync", [*range(100), *["bad"] * 6], minutes=90)
    shop.ran("sync", [], seconds=-5)


@healthy(on=EVERY)
def an_empty_night(shop):
    shop.ran("charge", range(50), minutes=400)
    shop.worker()


@healthy("no_worker")
def a_restart_with_a_backlog(shop):
    shop.ago(minutes=20).enqueue_many("text", range(100))
    shop.ran("text", [], seconds=3)


@healthy("no_worker")
def a_deploy_that_waits_for_a_long_job(shop):
    shop.ago(minutes=20).enqueue_many("encode", ["hang"] * 4)
    old = shop.worker(grace_ms=600_000)
    shop.callback(shop.seqctl, "jobs", "remove", "--state", "active", "--yes")
    shop.running(3)
    old.stop()
    wait_for(lambda: shop.workers()[0]["state"] == "stopping", interval=0.1)


@healthy("no_handler")
def a_new_type_whose_workers_are_not_up_yet(shop):
    shop.worker()
    shop.ago(seconds=10).enqueue_many("invoice", range(50))


@healthy("retrying", on=SQL)
def a_stray_retry(shop):
    shop.ran("charge", [*range(50), "bad"], seconds=5)


@healthy("retrying")
def a_few_bad_jobs_retry_through_a_quiet_night(shop):
    shop.ran("sync", [*["bad"] * 8, *range(200)], minutes=180)
    for minutes in (120, 30, 3, 0.5, 0):
        shop.ran("sync", [], minutes=minutes)


@healthy("retrying")
def one_in_ten_fails(shop):
    shop.ran("hooks", ["bad", *range(9)] * 20, seconds=5)


@healthy("retrying")
def an_outage_is_over_and_its_retries_still_wait(shop):
    shop.outage()
    shop.ran("charge", range(200), minutes=3)
    shop.outage(False)
    shop.ran("charge", range(30), minutes=2)


@healthy("retrying")
def an_outage_ended_seconds_ago_in_a_slow_queue(shop):
    shop.outage()
    shop.ran("charge", range(200), seconds=20)
    shop.outage(False)
    shop.ran("charge", range(6), seconds=15)


@healthy("dead", on=(*EVERY, "redis alone"))
def old_dead_letters(shop):
    bury(shop.ago(minutes=9 * 1440).driver, "hooks", range(100))


@healthy("jobs")
def a_batch_that_gave_up_yesterday(shop):
    shop.ran("charge", ["gone"] * 20, minutes=1440)


@healthy("behind")
def a_big_backlog_that_is_draining(shop):
    shop.ago(minutes=180).enqueue_many("encode", [*range(100), *["hang"] * 2000])
    shop.worker()
    shop.running(3)


@healthy("long_running")
def long_jobs_fill_their_queue_within_their_timeout(shop):
    hang(shop, "encode", 4, running=3)
