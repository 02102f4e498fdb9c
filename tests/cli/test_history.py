"""seqctl history"""

import os
from bisect import bisect_left

import pytest

from seqctl import NonRetryableError
from seqctl.policy.histogram import BOUNDS_S
from seqctl.policy.units import format_time
from seqctl.worker.history.counts import DAY, HOUR, MINUTE, SECOND, Counts, Series
from seqctl.worker.history.outbox import Outbox
from seqctl.worker.history.rollup import Rollup
from seqctl.worker.log import Log


def totals(rows):
    found = {}
    for row in rows:
        counts = found.setdefault((row["queue"], row["type"]), [0, 0, 0])
        for index, name in enumerate(("completed", "retried", "failed")):
            counts[index] += row[name]
    return found


def test_jobs_messages_and_ticks_are_there_as_soon_as_a_burst_has_ended(app, seqctl, monkeypatch):
    def handle(work):
        if work.payload:
            raise {"retry": ValueError, "fail": NonRetryableError}[work.payload]("no")

    monkeypatch.setenv("SEQ_RELEASE", "v7")
    app.job("mail", queue="out")(handle)
    app.consumer("hooks")(handle)
    app.schedule("nightly", every_ms=3_600_000)(lambda: None)
    app.enqueue_many("mail", [None] * 40 + ["retry"] * 2 + ["fail"])
    app.send_many("hooks", [None] * 3 + ["retry", "fail"])
    app.run(burst=True, log=Log())
    app.run(schedule="nightly", burst=True, log=Log())
    rows = seqctl("history", "--json").json
    found = totals(rows)
    assert (found["out", "mail"][::2], found["hooks", "hooks"][::2]) == ([40, 1], [3, 1])
    assert found["out", "mail"][1] >= 2
    assert found["schedules", "nightly"][0] >= 1
    assert all(0 < row["p50_ms"] <= row["p95_ms"] for row in rows)
    assert list(totals(seqctl("history", "--json", "-q", "hooks").json)) == [("hooks", "hooks")]
    assert list(totals(seqctl("history", "--json", "--type", "mail").json)) == [("out", "mail")]
    assert "release v7" in seqctl("history", "--since", "today").out
    assert "Did you mean 'mail'" in seqctl("history", "--type", "mial", code=1).err


@pytest.fixture
def hour(lite):
    """The start of an hour, three hours ago. The day before it was steady; in it, work stopped and then failed."""
    db = lite.stores.db
    start = db.now() // HOUR * HOUR - 3 * HOUR
    outbox, quick, slow = Outbox(db, "w"), *(bisect_left(BOUNDS_S, seconds) for seconds in (0.02, 2))
    minutes = {start - DAY + n * MINUTE: Counts(600, durations={quick: 600}) for n in range(60)}
    minutes |= {start + n * MINUTE: Counts(300, durations={quick: 300}) for n in range(20)}
    minutes |= {start + n * MINUTE: Counts(0, 50, 10, durations={slow: 60}) for n in range(40, 60)}
    for at, counts in minutes.items():
        db.clock = lambda at=at: at + SECOND
        outbox.put([(Series("jobs", "default", "mail\x1b[2J"), counts)], [])
        outbox.flush()
    db.clock = None
    Rollup(db).run()
    return start


def test_the_charts_start_at_zero_leave_gaps_and_compare_with_the_day_before(hour, seqctl):
    out = seqctl("history", "--since", format_time(hour), "--until", format_time(hour + HOUR)).out
    lines = out.splitlines()

    def chart(title):
        return [line.ljust(67) for line in lines[lines.index(title) + 1 :][:3]]

    assert chart("Completed a second") == [
        "    10┤" + " " * 60,
        "      │" + "▄" * 20 + " " * 40,
        "     0┤" + "█" * 20 + " " * 20 + "." * 20,
    ]
    assert chart("The day before")[0] == "    10┤" + "█" * 60
    assert chart("Share of attempts that failed")[0] == "  100%┤" + " " * 40 + "█" * 20
    assert chart("Duration, p95")[2] == "     0┤" + "▁" * 20 + " " * 20 + "█" * 20
    rows = [" ".join(line.split()) for line in lines]
    assert "This period 6,000 1,000 200 20ms 1.9s 16.7%" in rows
    assert "The day before 36,000 0 0 20ms 20ms 0%" in rows
    assert any(row.startswith("default mail") and row.endswith("-83%") for row in rows)
    assert "\x1b" not in out


@pytest.mark.parametrize(("since", "total"), [("24h", 6000), ("2 days ago", 42_000), ("30d", 42_000)])
def test_any_period_fits_in_80_columns_and_has_the_same_total_as_its_json(hour, seqctl, since, total):
    out = seqctl("history", "--since", since).out
    assert max(map(len, out.splitlines())) <= 80
    assert f" {total:,} " in next(line for line in out.splitlines() if line.startswith("This period"))
    assert sum(row["completed"] for row in seqctl("history", "--since", since, "--json").json) == total


def test_an_empty_period_and_a_wrong_one_say_so(lite, seqctl):
    assert "No attempt ended" in seqctl("history").out
    assert seqctl("history", "--json").json == []
    assert "in the future" in seqctl("history", "--since", "2999-01-01", code=2).err
    assert "not before --until" in seqctl("history", "--since", "1h", "--until", "2h", code=2).err


@pytest.mark.parametrize("command", ["history", "running", "tail"])
def test_with_redis_alone_it_says_that_it_needs_a_database(redis_dsn, seqctl, command):
    os.environ.update(SEQ_QUEUE="redis", SEQ_REDIS_DSN=redis_dsn)
    assert "need a database" in seqctl(command, code=2).err
