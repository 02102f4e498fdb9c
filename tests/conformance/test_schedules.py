"""Schedules: one worker for each tick, whatever happens to ticks and workers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import pytest

from seqctl import App
from seqctl.policy.backoff import Backoff
from seqctl.policy.crashes import LOSS_LIMIT
from seqctl.policy.outcomes import RELEASED
from seqctl.policy.units import format_time, parse_time
from seqctl.schedules.registrar import Registrar
from seqctl.schedules.source import ScheduleSource
from seqctl.schedules.store import QUEUE, ScheduleStore
from seqctl.schedules.timing import Timing
from seqctl.settings import AppName
from seqctl.testing import Harness
from seqctl.work.handler import SCHEDULES, Handler
from seqctl.worker.registry import WorkerRegistry

LEASE_MS = 30_000


@pytest.fixture
def app():
    return App()


@pytest.fixture
def harness(app, db_dsn):
    with Harness(app, db_dsn=db_dsn) as harness:
        yield harness


def listed(app):
    return {record.name: record.as_json() for record in ScheduleStore(app.stores.db).all()}


def source(db, every_ms=1000):
    given = {"timing": Timing(every_ms), "action": "call", "digest": ""}
    handler = Handler(SCHEDULES, "s", QUEUE, print, "thread", Backoff(max_attempts=1), 1, LEASE_MS, given)
    store = ScheduleStore(db)
    return ScheduleSource(
        store, [handler], AppName(), Registrar(store, uuid4().hex, AppName(), {"s": handler}, print), print
    )


def claim(source):
    source.refresh()
    return list(source.settle_and_claim([], {QUEUE: 1}).claimed)


def test_an_interval_runs_at_once_keeps_its_beat_and_collapses_missed_ticks(app, harness):
    began, runs = harness.clock(), []
    app.schedule("s", every_ms=1000)(lambda: runs.append((harness.clock() - began) // 1000))
    for ms in (0, 999, 1, 10_500, 499, 1):
        harness.advance(ms)
    assert runs == [0, 1000, 11_500, 12_000]
    shown = listed(app)["s"]
    assert (shown["last_outcome"], shown["last_run_at"]) == ("ok", format_time(harness.clock()))
    assert shown["next_run_at"] == format_time(harness.clock() + 1_000_000)


def test_cron_waits_for_its_time_in_its_zone(app, harness):
    runs = []

    @app.schedule("s", cron="0 9 * * *", tz="America/New_York")
    async def morning():
        runs.append(format_time(harness.clock()))

    for at in ("03-13T12:00", "03-13T13:59", "03-13T14:00", "03-14T12:59", "03-14T13:00", "03-20T20:00"):
        harness.advance((parse_time(f"2027-{at}") - harness.clock()) / 1000)
    assert [at[5:16] for at in runs] == ["03-13T14:00", "03-14T13:00", "03-20T20:00"]
    assert listed(app)["s"]["next_run_at"] == "2027-03-21T13:00:00.000Z"


def test_of_many_workers_one_runs_each_tick(app, harness):
    databases = [app.stores.db.separate() for _ in range(6)]
    sources, together = [source(db) for db in databases], threading.Barrier(6)

    def work(source):
        together.wait(60)
        ticks = claim(source)
        assert not source.settle_and_claim(ticks, {}).refused
        return len(ticks)

    with ThreadPoolExecutor(6) as pool:
        for _ in range(10):
            assert sum(pool.map(work, sources)) == 1
            harness.clock.advance(1000)
    for db in databases:
        db.close()


def test_a_long_tick_is_not_overlapped_and_a_lost_one_runs_again(app, harness):
    slow, other = source(app.stores.db), source(app.stores.db)
    [tick] = claim(slow)
    harness.clock.advance(LEASE_MS - 1)
    assert slow.renew([tick]) == [] and listed(app)["s"]["running"]
    harness.clock.advance(LEASE_MS - 1)
    assert claim(other) == []
    harness.clock.advance(1)
    [again] = claim(other)
    assert again.row.due_at == tick.row.due_at
    assert slow.renew([tick]) == [tick] and slow.settle_and_claim([tick], {}).refused == [tick]
    again.outcome = RELEASED  # at a shutdown
    other.settle_and_claim([again], {})
    assert listed(app)["s"]["last_run_at"] is None and len(claim(slow)) == 1


def test_a_failure_is_recorded_and_stops_nothing(app, harness):
    runs = []
    app.schedule("broken", every_ms=1000)(lambda: runs.append("broken") or 1 / (len(runs) > 2))
    app.schedule("fine", every_ms=1000)(lambda: runs.append("fine"))
    harness.run()
    broken, fine = listed(app).values()
    assert (broken["last_outcome"], fine["last_outcome"]) == ("failed", "ok")
    assert broken["last_detail"] == "ZeroDivisionError: division by zero"
    harness.advance(1000)
    assert sorted(runs) == ["broken", "broken", "fine", "fine"]
    assert (listed(app)["broken"]["last_outcome"], listed(app)["broken"]["last_detail"]) == ("ok", None)


def test_the_settings_file_declares_calls_and_jobs(db_dsn, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("scheduled_chores.py").write_text("def touch():\n    open('touched', 'w').close()\n")
    Path("seqctl.toml").write_text(
        '[schedules.chore]\nevery_ms = 500\ncall = "scheduled_chores:touch"\n'
        '[schedules.report]\nevery_ms = 500\njob = "report"\npayload = {kind = "daily"}\n'
    )
    app, seen = App(), []
    app.job("report", queue="reports")(lambda job: seen.append((job.queue, job.payload)))
    with Harness(app, db_dsn=db_dsn) as harness:
        harness.run()
        assert Path("touched").exists() and seen == [("reports", {"kind": "daily"})]
        assert listed(app)["report"]["last_detail"].startswith("enqueued job ")


def test_a_run_by_hand_neither_moves_nor_replaces_the_next_tick(app, harness):
    app.schedule_job("s", "report", every_ms=1000)
    harness.run()
    planned = listed(app)["s"]["next_run_at"]
    for count in (2, 3):
        harness.clock.advance(100)
        app.run(burst=True, schedule="s")
        assert len(harness.jobs()) == count and listed(app)["s"]["next_run_at"] == planned
    app.remove(harness.jobs()[-1]["id"])
    harness.advance(800)
    assert len(harness.jobs()) == 3


def test_a_tick_adds_no_job_while_the_last_one_has_not_started(app, harness):
    app.schedule_job("s", "report", every_ms=1000)
    for _ in range(4):
        harness.advance(1000)
    [job] = harness.jobs()
    shown = listed(app)["s"]
    assert (shown["last_outcome"], shown["last_detail"]) == ("skipped", f"job {job['id']} has not started")

    app.job("report", delays_ms=[60_000])(lambda job: 1 / 0)
    harness.run()  # it starts, fails and waits for its retry
    harness.advance(1000)
    assert len(harness.jobs()) == 2 and listed(app)["s"]["last_outcome"] == "ok"


@pytest.mark.parametrize("change", [{"type": "other"}, {"type": "report", "queue": "other"}])
def test_a_job_left_by_a_former_declaration_holds_up_no_tick(app, harness, change):
    app.schedule_job("s", "report", every_ms=1000)
    harness.run()
    del app.registry.schedules["s"]
    app.schedule_job("s", every_ms=1000, **change)
    harness.advance(1000)
    assert len(harness.jobs()) == 2


def test_a_job_left_in_its_types_former_queue_holds_up_no_tick(app, harness):
    app.job("report", queue="old")(lambda job: None)
    app.schedule_job("s", "report", every_ms=1000)
    app.stores.pause("old", None, None)
    harness.run()
    del app.registry.jobs["report"]
    ran = []
    app.job("report", queue="new")(ran.append)
    harness.advance(1000)
    assert len(ran) == 1


def test_a_tick_that_keeps_killing_workers_is_a_poison_candidate_and_then_fails(app, harness):
    def poll_and_die():
        poll = source(app.stores.db).settle_and_claim([], {QUEUE: 1})
        harness.clock.advance(LEASE_MS)
        return len(poll.claimed), len(poll.poison_candidates)

    polls = [poll_and_die() for _ in range(LOSS_LIMIT + 1)]
    assert polls == [(1, 0)] * 2 + [(1, 1)] * (LOSS_LIMIT - 2) + [(0, 0)]
    shown = listed(app)["s"]
    assert shown["last_outcome"] == "failed" and shown["last_detail"].startswith("worker lost")

    mended = source(app.stores.db)
    poll = mended.settle_and_claim([], {QUEUE: 1})
    assert len(poll.poison_candidates) == 1  # the next tick is not trusted either
    mended.settle_and_claim(poll.claimed, {})
    harness.clock.advance(1000)
    assert poll_and_die() == (1, 0)


def test_ticks_handed_back_at_shutdowns_are_not_crashes(app, harness):
    for _ in range(4):
        worker = source(app.stores.db)
        poll = worker.settle_and_claim([], {QUEUE: 1})
        [tick], tick.outcome = poll.claimed, RELEASED
        harness.clock.advance(LEASE_MS - 1)
        worker.settle_and_claim([tick], {})
        assert not poll.poison_candidates and listed(app)["s"]["overdue_ms"] == 0


def test_the_registry_remembers_each_queue_once(app, harness):
    registry = WorkerRegistry(app.stores.db)
    for names in (["b", "a"], [], ["a", "7"]):
        registry.remember_queues(names)
    assert registry.queues() == ["7", "a", "b"]
