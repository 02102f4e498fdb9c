import fcntl
import json
import os
import pty
import re
import signal
import sqlite3
import struct
import termios
from contextlib import closing

import pytest

from seqctl import App, Rate
from seqctl.cli import output, views
from seqctl.monitor import causes, findings
from seqctl.monitor.overview import Overview, QueueRow, read_overview
from seqctl.monitor.trends import Trend, Trends
from seqctl.testing import Harness
from seqctl.worker.log import Log
from seqctl.worker.registry import Report, Slots, Tally, WorkerRecord, WorkerRegistry
from tests.support.letters import bury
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


def test_tonights_cause_comes_before_a_commoner_one_of_last_week(seqctl, app, monkeypatch):
    with Harness(
        App(), **{name: getattr(app.settings, name) for name in ("db_dsn", "backend", "redis_dsn")}
    ) as past:
        past.clock.advance(-9 * 86_400_000)
        bury(past.app.driver, "a", range(40), "HTTP 410")
    bury(app.driver, "z", range(10), "HTTP 503")
    for sample in (2000, 20):
        monkeypatch.setattr(causes, "SAMPLE", sample)
        shown = seqctl("status", "--json").json["causes"]
        assert [cause["last_error"] for cause in shown] == ["HTTP 503", "HTTP 410"]


def test_a_flood_of_one_error_does_not_hide_another_types(seqctl, lite, monkeypatch):
    monkeypatch.setattr(causes, "SAMPLE", 10)
    for type, handler in (("rare", lambda job: {}["key"]), ("flood", lambda job: 1 / 0)):
        lite.job(type, base_delay_ms=60_000)(handler)
        lite.enqueue_many(type, range(20))
        lite.run(burst=True, log=Log())
    texts = sorted(finding["text"] for finding in seqctl("status", "--json").json["findings"])
    assert ["ZeroDivisionError" in texts[0], "KeyError" in texts[1]] == [True, True]
    (row,) = seqctl("queues", "stats", "default", "--json").json
    assert (row["retrying"], row["failure_share"]) == (40, 1)


def test_findings_come_first_worst_first_and_once_for_fifty_queues(seqctl, lite, yesterday):
    bury(lite.driver, "q0", [1])
    for number in range(50):
        yesterday.app.send(f"q{number}", 1)
    heading, first, _, second, *_ = seqctl("status").out.splitlines()
    assert heading == "2 findings, 1 critical:"
    assert re.match(
        r"\* Critical: No live worker.* and 47 more\. Since [-\d]+ [:\d]+ UTC \(24h ago\)\.$", first
    )
    assert second == "* Warning: 1 dead letter to decide on."


def test_status_reads_no_receipts_so_their_number_cannot_slow_it(seqctl, lite):
    lite.job("t", keep_result_ms=60_000, base_delay_ms=60_000)(lambda job: 1 / job.payload)
    lite.enqueue_many("t", range(3))
    lite.run(burst=True, log=Log())
    with closing(sqlite3.connect("store.db")) as db:
        db.executescript("drop table seqctl_receipts; drop table seqctl_results")
    assert found(seqctl).keys() == {"retrying"}


def test_a_small_screen_keeps_the_findings_and_marks_what_it_cut(lite, yesterday, spawn):
    for number in range(12):
        yesterday.app.send(f"a_queue_with_a_long_name_{number % 3}", 1)
        bury(
            lite.driver,
            "q",
            [1],
            f"{'xyz'[number % 3]}.HTTPStatusError: the upstream server replied 50{number % 3}",
        )
        pretend_worker(lite, "messages", f"w{number}", "other", 0)
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    spawn("status", "--watch", env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}, **terminal)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as screen:
        shown = b""
        while b"to see them" not in shown:
            shown += screen.read(65536)
    frame = next(part for part in shown.decode(errors="ignore").split("\x1b[H") if "to see them" in part)
    lines = re.sub(r"\x1b\[[0-9;?]*\w", "", frame).splitlines()
    assert (len(lines), max(map(len, lines))) == (24, 80)
    assert lines[2].startswith("* Critical:")
    assert "more lines" in lines[-1]
    assert any(line.startswith("QUEUE") and "RETRYING" in line for line in lines)
    assert any(re.search(r"…\w+ 502", line) for line in lines)


def test_findings_that_have_scrolled_off_the_screen_are_pointed_to(yesterday, seqctl, monkeypatch):
    yesterday.app.send("hooks", 1)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    for height, is_pointed_to in ((5, True), (50, False)):
        monkeypatch.setenv("LINES", str(height))
        assert ("1 finding, 1 critical: see the top." in seqctl("status").out) == is_pointed_to


def test_drains_heeds_a_rate_limit_that_quicker_types_would_hide(lite):
    lite.job("limited", rate=Rate(max=1, per_ms=1000))(print)
    lite.run(burst=True, log=Log())
    lite.enqueue_many("limited", range(3000))
    quick, trends = lite.enqueue_many("quick", range(300)), Trends()
    for second in range(2):
        lite.stores.job_store().remove([int(id) for id in quick[: 100 * second]], ["ready"])
        trends.add(read_overview(lite.stores), second)
    assert trends["default", "jobs"].drains_in_ms == 3_000_000


@pytest.mark.parametrize(
    ("depths", "drawn"), [([1000, 990, 970], "███"), ([1000, 570, 1, 0], "█▅▂▁"), ([0], "▁")]
)
def test_a_trend_is_drawn_from_zero(depths, drawn):
    _, row = views.queues([QueueRow("q", "jobs")], {("q", "jobs"): Trend(depths)})
    assert output.plain(row).endswith(f" {drawn}")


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
    assert trend([50, 40], [0, 0]) == (0, 10, 4000, False)  # purged, or between two reports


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
