import json
import signal

import pytest

from seqctl import App
from seqctl.monitor import causes, findings
from seqctl.monitor.overview import Overview, QueueRow
from seqctl.monitor.trends import Trends
from seqctl.testing import Harness
from seqctl.worker.registry import Report, Slots, Tally, WorkerRecord, WorkerRegistry
from tests.support.servers import Redis


def found(seqctl, *flags):
    return {finding["code"]: finding for finding in seqctl("status", "--json", *flags).json["findings"]}


def pretend_worker(app, kind, name, queue, busy):
    report = Report("host", 1, slots=[Slots(kind, queue, 8, busy)], tallies=[Tally(kind, name, queue)])
    WorkerRegistry(app.stores.db).heartbeat(name, report, draining=False)


@pytest.fixture
def yesterday(lite):
    """An app on the same store, whose clock is a day behind."""
    with Harness(App(), db_dsn=lite.settings.db_dsn) as harness:
        harness.clock.advance(-86_400_000)
        yield harness


def test_an_empty_store_has_no_findings(seqctl, app):
    assert "No problem found" in seqctl("status").out


def test_top_causes_and_the_next_command(seqctl, incident, monkeypatch):
    status = seqctl("status", "--json").json
    assert [cause["count"] for cause in status["causes"]] == [6, 3]
    assert not status["causes_sampled"]
    assert any(f["command"].startswith(f"seqctl {incident.group} causes") for f in status["findings"])
    monkeypatch.setattr(causes, "SAMPLE", 4)
    assert "the newest 4 of 9" in seqctl("status").out


def test_waiting_work_is_blamed_on_the_right_thing(seqctl, lite, yesterday):
    yesterday.app.send("q", 1)
    assert found(seqctl).keys() == {"no_worker"}
    pretend_worker(lite, "messages", "other", "other", 0)
    assert found(seqctl).keys() == {"no_handler"}
    pretend_worker(lite, "messages", "q", "q", 8)
    assert "Add a replica or raise SEQ_CONCURRENCY" in found(seqctl)["behind"]["text"]


def test_a_depth_that_grows_while_workers_are_up(lite):
    pretend_worker(lite, "messages", "q", "q", 8)
    workers, trends = WorkerRegistry(lite.stores.db).all(), Trends()
    for second in range(6):
        overview = Overview(0, [QueueRow("q", "messages", 10 + second, 10, oldest_ms=5000)], workers=workers)
        trends.add(overview, second)
        texts = [finding.text for finding in findings.Examiner(lite.stores).examine(overview).findings]
        assert len(texts) == (second == 5)
    assert "q is growing" in texts[0]
    assert "Add a replica or raise SEQ_CONCURRENCY" in texts[0]


def test_a_type_without_a_handler_is_not_called_a_slow_worker(seqctl, lite, yesterday):
    yesterday.app.enqueue("orphan")
    pretend_worker(lite, "jobs", "t", "default", 0)
    assert found(seqctl).keys() == {"no_handler"}
    yesterday.app.enqueue("t")
    assert found(seqctl).keys() == {"no_handler", "held_back"}


def test_old_detached_jobs_and_overdue_schedules(seqctl, yesterday):
    yesterday.app.job("upload")(lambda job: job.detach("x"))
    yesterday.app.schedule("hourly", every_ms=3_600_000)(lambda: None)
    yesterday.app.enqueue("upload")
    yesterday.run()
    assert found(seqctl).keys() == {"detached", "overdue"}


def test_rates_come_from_depth_and_from_what_workers_finished():
    def trend(depths, finished):
        trends = Trends()
        for second, (depth, done) in enumerate(zip(depths, finished, strict=True)):
            worker = WorkerRecord(
                "w", 0, 0, False, Report(tallies=[Tally("jobs", "t", "q", {"completed": done})])
            )
            trends.add(Overview(0, [QueueRow("q", "jobs", depth)], workers=[worker]), second)
        return trends["q", "jobs"][1:]

    assert trend([100, 90, 80], [500, 530, 560]) == (20, 30, 8000, False)
    assert trend(range(0, 60, 10), range(0, 30, 5)) == (15, 5, None, True)
    assert trend([50, 40], [0, 0]) == (0, 10, 4000, False)  # someone else's workers


@pytest.mark.parametrize("command", [["status"], ["queues", "stats"]])
def test_watch_prints_a_line_a_tick_and_outlives_an_outage(spawn, command):
    with Redis() as server:
        watcher = spawn(*command, "--watch", "--json", "--backend", "redis", "--redis", server.dsn)
        ticks = (json.dumps(json.loads(line)) for line in watcher.stdout)
        assert "out_per_s" in next(ticks)
        server.stop()
        assert "Cannot reach" in next(tick for tick in ticks if '"error"' in tick)
        server.start()
        assert next(tick for tick in ticks if "seq_email" in tick)
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait() == 130
