"""Schedules while several versions of an app, or several apps, are up at once."""

from collections import Counter
from dataclasses import replace

import pytest

from seqctl import App
from seqctl.monitor.checks import schedules as checks
from seqctl.monitor.overview import read_overview
from seqctl.schedules.store import QUEUE, ScheduleStore
from seqctl.testing import Harness
from seqctl.worker.log import Log
from seqctl.worker.registry import Report, WorkerRegistry
from tests.formats.contents import FROZEN_AT
from tests.formats.frozen import V1, load

SECOND, HOUR = 1000, 3_600_000


class Deployment:
    """Workers that stay up on the fake clock, and take one turn whenever it moves."""

    def __init__(self, harness):
        self.harness, self.stores = harness, harness.app.stores
        self.runs = Counter()  # by the label that the worker was started with
        self.workers, self._apps = [], []
        self._registry = WorkerRegistry(self.stores.db)

    def app(self, label, name="default", action="work", former="default", **schedules):
        """Each schedule is an interval or a cron line."""

        def work():
            self.runs[label] += 1

        work.__name__ = action
        self._apps.append(app := App())
        app.use(replace(self.harness.app.settings, name=name, former_name=former), self.harness.clock)
        app.job(f"job-of-{name}")(print)
        for schedule, when in schedules.items():
            app.schedule(schedule, **{"cron" if isinstance(when, str) else "every_ms": when})(work)
        return app

    def start(self, label, name="default", **schedules):
        self.workers.append(worker := self.app(label, name, **schedules).worker(log=Log()))
        self.advance(0)
        return worker

    def stop(self, worker, *, killed=False):
        self.workers.remove(worker)
        if not killed:
            self._registry.leave(worker.id)
        self.advance(0)

    def advance(self, ms, times=1):
        for _ in range(times):
            self.harness.clock.advance(ms)
            for worker in self.workers:
                self._registry.heartbeat(worker.id, Report(), draining=False)
            for source in (poller.source for worker in self.workers for poller in worker.pollers):
                for task in (task for task in source.maintenance if "schedules" in task.name):
                    task.run()
                if QUEUE in source.slots:
                    self.finish(source, self.claim(source))

    def claim(self, source):
        source.refresh()
        return source.settle_and_claim([], source.slots).claimed

    def finish(self, source, ticks):
        for tick in ticks:
            tick.call()
        assert not source.settle_and_claim(ticks, {}).refused

    def listed(self):
        return {record.label: record.as_json() for record in ScheduleStore(self.stores.db).all()}

    def findings(self):
        return {f.code: f.severity for f in checks.findings(self.stores, read_overview(self.stores))}

    def close(self):
        for app in self._apps:
            app.close()


@pytest.fixture
def deploy(db_dsn):
    with Harness(App(), db_dsn=db_dsn) as harness:
        yield (deployment := Deployment(harness))
        deployment.close()


def test_the_newer_declaration_holds_through_restarts_of_old_workers_until_a_rollback(deploy):
    deploy.start("other", "blog", s=SECOND)
    old = deploy.start("old", "shop", s="0 0 1 1 *")
    new = deploy.start("new", "shop", s=SECOND)
    deploy.stop(old)
    deploy.start("old", "shop", s="0 0 1 1 *")
    deploy.advance(SECOND, times=3)
    assert deploy.runs == {"other": 4, "new": 4} and not deploy.findings()
    shown = deploy.listed()["s of shop"]["declarations"]
    assert [(each["timing"], each["in_force"]) for each in shown] == [
        ("every 1 s", True),
        ("0 0 1 1 * UTC", False),
    ]

    deploy.stop(new)
    deploy.advance(SECOND, times=2)
    assert deploy.runs == {"other": 6, "new": 4} and not deploy.findings()
    assert deploy.listed()["s of shop"]["timing"] == "0 0 1 1 * UTC"


def test_old_workers_take_over_from_a_killed_one_before_any_alarm(deploy):
    deploy.start("old", s=2 * SECOND)
    deploy.stop(deploy.start("new", s=SECOND), killed=True)
    for _ in range(8):
        deploy.advance(SECOND)
        assert not deploy.findings()
    assert deploy.runs == {"old": 3}  # at 0, 6 and 8 s


def test_new_timing_counts_from_the_last_run(deploy):
    for hours in (24, 24, 12, 24, 12):
        deploy.stop(deploy.start("any", s=hours * HOUR))
        deploy.advance(HOUR)
    deploy.start("any", s=12 * HOUR)
    deploy.advance(7 * HOUR - 1)
    assert deploy.runs == {"any": 1}
    deploy.advance(1)
    assert deploy.runs == {"any": 2}


def test_an_old_tick_that_ends_after_the_change_does_not_silence_the_new_timing(deploy):
    source = deploy.start("old", s=24 * HOUR).pollers[-1].source
    deploy.harness.clock.advance(24 * HOUR)
    running = deploy.claim(source)
    deploy.start("new", s=SECOND)
    deploy.finish(source, running)
    deploy.advance(SECOND, times=2)
    assert deploy.runs == {"old": 2, "new": 2}


@pytest.mark.parametrize("kept", [{}, {"kept": 100 * HOUR}])
def test_a_dropped_schedule_is_retired_and_runs_one_missed_tick_when_it_is_back(deploy, kept):
    deploy.start("other", "blog", s=100 * HOUR)
    old = deploy.start("old", "shop", s=HOUR)
    new = deploy.start("new", "shop", **kept)
    assert not deploy.listed()["s of shop"]["retired"]
    deploy.stop(old)
    deploy.stop(new)
    deploy.advance(5 * HOUR)
    assert deploy.listed()["s of shop"]["retired"] and not deploy.listed()["s of blog"]["retired"]
    assert not deploy.findings()
    deploy.start("old", "shop", s=HOUR)
    deploy.advance(SECOND)
    assert deploy.runs["old"] == 2 and not deploy.listed()["s of shop"]["retired"]


def test_with_no_worker_of_its_app_a_schedule_is_overdue(deploy):
    deploy.start("other", "blog")
    deploy.stop(deploy.start("one", "shop", s=SECOND))
    deploy.advance(30 * SECOND)
    assert deploy.findings() == {"overdue": "warning"}
    deploy.advance(60 * SECOND)
    assert deploy.findings() == {"overdue": "critical"}
    deploy.start("one", "shop", s=SECOND)
    assert not deploy.findings()


def test_a_schedule_that_keeps_failing_is_critical_until_a_run_by_hand_succeeds(deploy):
    app, began, divisor = deploy.harness.app, deploy.harness.clock(), []
    app.schedule("s", every_ms=SECOND)(lambda: 1 / len(divisor))
    for severity in ("warning", "warning", "critical"):
        deploy.harness.advance(SECOND)
        [finding] = checks.findings(deploy.stores, read_overview(deploy.stores))
        assert (finding.severity, finding.since) == (severity, began + 1_000_000)
    divisor.append(1)
    app.run(burst=True, schedule="s")
    assert finding.command == "seqctl schedules run s" and not deploy.findings()


def test_naming_an_app_carries_its_schedules_over(deploy):
    deploy.start("stranger", own=SECOND)
    unnamed = deploy.start("shop", s=SECOND, dropped=HOUR)
    deploy.start("shop", "shop", s=SECOND)
    deploy.stop(unnamed)
    unnamed = deploy.start("shop", s=SECOND, dropped=HOUR)
    deploy.advance(SECOND, times=3)
    assert deploy.runs == {"shop": 4 + 1, "stranger": 4}
    deploy.stop(unnamed)
    assert {label: shown["retired"] for label, shown in deploy.listed().items()} == {
        "s of shop": False,
        "dropped": True,
        "own": False,
    }


def test_a_name_in_the_code_takes_over_from_the_one_in_the_file(deploy):
    old = deploy.start("old", "folder", s=SECOND, dropped=HOUR)
    deploy.start("new", "shop", former="folder", s=SECOND)
    deploy.stop(old)
    old = deploy.start("old", "folder", s=SECOND, dropped=HOUR)
    deploy.advance(SECOND, times=3)
    assert deploy.runs == {"old": 2, "new": 3}
    deploy.stop(old)
    deploy.advance(2 * HOUR)
    assert not deploy.findings() and list(deploy.listed()) == ["dropped of folder", "s of shop"]


def test_a_schedule_dropped_as_the_app_is_named_is_retired_and_so_is_one_added_and_rolled_back(deploy):
    deploy.stop(deploy.start("unnamed", s=HOUR, dropped=SECOND))
    named = deploy.start("named", "shop", s=HOUR, added=SECOND)
    deploy.advance(100 * SECOND)
    assert deploy.listed()["dropped"]["retired"] and not deploy.findings()
    deploy.stop(named)
    deploy.start("back", s=HOUR)
    deploy.advance(HOUR)
    assert deploy.runs["back"] == 1 and deploy.listed()["added of shop"]["retired"] and not deploy.findings()


def test_a_named_app_does_not_take_a_strangers_schedule_of_the_same_name(deploy):
    deploy.start("unnamed", action="tidy_blog", s=SECOND)
    deploy.start("shop", "shop", action="tidy_shop", s=SECOND)
    deploy.advance(SECOND, times=2)
    assert deploy.runs == {"unnamed": 3, "shop": 3}


def test_two_unnamed_apps_both_tick_and_a_name_that_they_share_is_a_finding(deploy):
    deploy.start("one", a=HOUR)
    deploy.start("two", b=HOUR)
    deploy.advance(HOUR)
    assert deploy.runs == {"one": 2, "two": 2} and not deploy.findings()
    deploy.start("three", action="other", a=HOUR)
    assert not deploy.findings()
    deploy.advance(HOUR)
    assert deploy.findings() == {"schedule_disagreement": "warning"}


def test_an_unnamed_worker_says_that_it_has_retired_a_schedule(deploy, monkeypatch):
    warnings = []
    monkeypatch.setattr(Log, "warn", lambda log, event, text: warnings.append(text))
    one = deploy.start("one", a=HOUR)
    deploy.start("two")
    deploy.stop(one)
    deploy.advance(SECOND, times=2)
    assert len(warnings) == 1 and "the schedule a, so it is retired" in warnings[0]


def test_a_run_by_hand_and_a_command_worker_change_no_declaration(deploy):
    deploy.stop(deploy.start("worker", s=HOUR, other=HOUR))
    before = deploy.listed()
    deploy.app("by hand", s=SECOND).run(burst=True, schedule="s")
    deploy.app("command").run(burst=True, type="t", exec="true")
    assert deploy.runs == {"worker": 2, "by hand": 1} and deploy.listed() == before


@pytest.mark.parametrize("name", ["default", "shop"])
@pytest.mark.parametrize("dialect", ["postgres", "sqlite"])
def test_a_schedule_that_0_1_0_stored_runs_the_tick_that_it_missed(request, dialect, name):
    with Harness(App(), **load(request, V1, dialect)) as harness:
        harness.clock.advance((FROZEN_AT - harness.clock()) / 1000 + 4 * HOUR)
        deploy = Deployment(harness)
        deploy.start("upgraded", name, action="print", nightly="0 3 * * *")
        assert deploy.runs == {"upgraded": 1} and [each["app"] for each in deploy.listed().values()] == [name]
        deploy.close()
