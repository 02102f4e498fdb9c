import json
from pathlib import Path

import pytest

from seqctl.policy.units import parse_time
from tests.support.waiting import wait_for


def row(seqctl, queue, *flags):
    return next(row for row in seqctl("queues", "stats", "--json", *flags).json if row["queue"] == queue)


def test_the_six_operations(seqctl, app):
    listed = [row["queue"] for row in seqctl("queues", "stats", "--json").json]
    assert listed == ["seq_email", "seq_signals", "seq_sms", "seq_webhooks"]
    first = seqctl("queues", "send", "q", '{"n": 1}').out.strip()
    later = seqctl("queues", "send", "q", "[2]", "--delay", "1h", "--json").json["id"]
    peeked = seqctl("queues", "peek", "q", "--json").json
    assert [(m["id"], m["payload"], m["read_count"]) for m in peeked] == [
        (first, {"n": 1}, 0),
        (later, [2], 0),
    ]
    assert {"kind": "messages", "depth": 2, "ready": 1, "dead": 0}.items() <= row(seqctl, "q").items()

    read = seqctl("queues", "read", "q", "--count", 5, "--json").json
    assert read == [{"id": first, "queue": "q", "payload": {"n": 1}, "read_count": 1}]
    assert row(seqctl, "q")["oldest_ms"] is None
    seqctl("queues", "release", first)
    assert row(seqctl, "q")["ready"] == 1
    seqctl("queues", "archive", first, "--reason", "by hand")
    seqctl("queues", "delete", later)
    assert {"depth": 0, "dead": 1}.items() <= row(seqctl, "q").items()
    for command in (["release"], ["delete"], ["archive", "--reason", "again"]):
        assert "No message" in seqctl("queues", *command, first, code=1).err

    seqctl("dead", "requeue", first, "--to", "other")
    assert seqctl("queues", "peek", "other", "--json").json[0]["read_count"] == 0


def test_read_release_and_pause_last_as_long_as_asked(seqctl, lite):
    def hidden_minutes():
        return seqctl("queues", "peek", "seq_email", "--json").json[0]["visible_in_ms"] / 60_000

    id = lite.send("seq_email", 1)
    seqctl("queues", "read", "seq_email")
    assert 1 < hidden_minutes() <= 2
    seqctl("queues", "release", id)
    seqctl("queues", "read", "seq_email", "--visibility", "1h30m")
    assert 80 < hidden_minutes() <= 90
    seqctl("queues", "release", id, "--delay", "1h")
    assert 50 < hidden_minutes() <= 60
    seqctl("queues", "pause", "seq_email", "--for", "1h")
    left_us = parse_time(row(seqctl, "seq_email")["paused_until"]) - lite.stores.db.now()
    assert 50 < left_us / 60e6 <= 60


def test_stats_list_a_queue_that_is_only_paused_or_has_only_failed_jobs(seqctl, db_app):
    db_app.job("t", queue="broken", max_attempts=1)(lambda job: 1 / 0)
    db_app.enqueue("t")
    db_app.run(burst=True)
    seqctl("queues", "pause", "unused", "--force")
    failed = {"kind": "jobs", "depth": 0, "ready": 0, "oldest_ms": None, "failed": 1}
    assert failed.items() <= row(seqctl, "broken").items()
    assert row(seqctl, "unused")["paused"]


def test_a_misspelt_queue_is_not_shown_as_empty(seqctl, app):
    for command in ("stats", "peek", "read", "purge", "pause", "resume"):
        assert "Did you mean 'seq_email'" in seqctl("queues", command, "seq_emial", code=1).err
    assert "Did you mean 'seq_email'" in seqctl("queues", "send", "seq_emial", "1").err


def test_a_drained_queue_is_shown_as_empty(seqctl, app):
    app.consumer("q")(lambda message: None)
    app.send("q", 1)
    app.run(drain=True)
    assert seqctl("queues", "stats", "q", "--json").json[0]["depth"] == 0


def test_purge_asks_and_keeps_dead_letters(seqctl, app):
    app.driver.archive(app.send_many("q", range(300))[0], "kept")
    seqctl("queues", "purge", "q", code=2)
    assert seqctl("queues", "purge", "q", "--dry-run", "--json").json["matched"] == 299
    assert seqctl("queues", "purge", "q", "--yes", "--json").json["changed"] == 299
    assert {"depth": 0, "dead": 1}.items() <= row(seqctl, "q").items()


def test_pause_holds_both_kinds_and_shows_its_reason(seqctl, app):
    ran = []
    app.consumer("q")(ran.append)
    app.job("t", queue="q")(ran.append)
    app.send("q", 1)
    id = app.enqueue("t")
    seqctl("queues", "pause", "q", "--for", "1h", "--reason", "receiver is down")
    app.run(burst=True)
    assert not ran
    for command in (["queues", "stats"], ["status"], ["health"], ["jobs", "why", id], ["jobs", "show", id]):
        assert "receiver is down" in seqctl(*command).out
    assert [r["paused"] for r in seqctl("queues", "stats", "q", "--json").json] == [True, True]
    assert seqctl("queues", "resume", "q", "--json").json["resumed"]
    assert not seqctl("queues", "resume", "q", "--json").json["resumed"]
    app.run(burst=True)
    assert len(ran) == 2


def test_move_carries_messages_dead_letters_and_pauses(seqctl, db_app, redis_dsn):
    db_app.driver.archive(db_app.send_many("q", range(3))[0], "kept")
    db_app.send("q", "later", delay_ms=3_600_000)
    seqctl("queues", "pause", "q", "--reason", "moving")
    seqctl("queues", "move", "--to", db_app.settings.db_dsn, "--yes", code=2)
    assert seqctl("queues", "move", "--to", redis_dsn, "--yes", "--json").json["moved"] == 4
    there = row(seqctl, "q", "--backend", "redis", "--redis", redis_dsn)
    assert {"depth": 3, "ready": 2, "dead": 1, "pause_reason": "moving"}.items() <= there.items()
    assert db_app.driver.counts() == {}


def test_move_takes_only_the_queues_named_and_nothing_in_a_dry_run(seqctl, lite, tmp_path):
    other = f"sqlite:///{tmp_path}/other.db"
    seqctl("init", "--db", other)
    for queue in "abc":
        lite.send(queue, 1)
    seqctl("queues", "move", "a", "b", "--to", other, code=2)
    assert seqctl("queues", "move", "a", "b", "--to", other, "--dry-run", "--json").json["matched"] == 2
    assert lite.driver.counts().keys() == {"a", "b", "c"}
    seqctl("queues", "move", "a", "b", "--to", other, "--yes")
    assert lite.driver.counts().keys() == {"c"}
    assert [row(seqctl, queue, "--db", other)["depth"] for queue in "ab"] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["q", "{n: 1}"], "Not valid JSON"),
        (["q", "[NaN]"], "NaN"),
        (["q", "1e999"], "Not valid JSON"),
        (["q", '"\\ud800"'], "Not valid JSON"),
        (["q", json.dumps("x" * 2**20)], "1 MiB"),
        (["q", "[" * 65 + "]" * 65], "64 levels"),
        (["q", "[" * 100_000], "64 levels"),
        (["q" * 33, "1"], "32 characters"),
        (["q", "1", "--delay", "4000d"], "ten years"),
        (["q", "1", "--delay", "30"], "needs a unit"),
        (["q", "1", "--file", "-"], "not both"),
        (["q", "--file", "absent"], "Cannot read absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_stores_nothing(seqctl, lite, arguments, cause):
    errors = [
        line for line in seqctl("queues", "send", *arguments, code=2).err.splitlines() if "Store:" not in line
    ]
    assert len(errors) == 1
    assert cause in errors[0]
    assert lite.driver.stats() == []


CLEAN = '{"name": "Zoë"}\n[1]\n'


@pytest.mark.parametrize(
    "saved",
    [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\n\n  \n"), CLEAN.rstrip()],
)
def test_files_as_people_save_them(seqctl, lite, saved):
    Path("in.jsonl").write_bytes(saved.encode())
    assert seqctl("queues", "send", "q", "--file", "in.jsonl", "--json").json == {"count": 2}
    assert [m.payload for m in lite.driver.read("q", count=9)] == [{"name": "Zoë"}, [1]]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"1\n" * 5000 + b"{oops\n", "line 5001"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.encode("latin-1"), "UTF-8"),
        (CLEAN.replace("\n", "\r").encode(), "carriage return"),
        (b'[{"n": 1}, {"n": 2}]', "JSON array"),
        (json.dumps([{"n": 1}], indent=2).encode(), "one JSON document"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_nothing_is_stored(seqctl, lite, saved, cause):
    for command in (["queues", "send"], ["jobs", "add"]):
        assert cause in seqctl(*command, "q", "--file", "-", stdin=saved, code=2).err
    assert lite.driver.stats() == []
    assert lite.stores.jobs.counts() == []


def test_workers_show_idle_then_busy_then_lost(seqctl, lite, spawn, monkeypatch):
    assert seqctl("queues", "workers", "--json").json == []
    worker = spawn("worker", "--type", "t", "--exec", "sleep 60")

    def seen(state):
        return [w for w in seqctl("queues", "workers", "--json").json if w["state"] == state]

    assert wait_for(lambda: seen("idle"))[0]["pid"] == worker.pid
    id = lite.enqueue("t")
    assert [running["id"] for running in wait_for(lambda: seen("busy"))[0]["running"]] == [id]
    assert seqctl("jobs", "why", id, "--json").json["reasons"][0]["reason"] == "running"
    worker.kill()
    monkeypatch.setattr("seqctl.worker.registry.LOST_AFTER_MS", 100)
    wait_for(lambda: seen("lost"))
    assert "was running t 1" in seqctl("queues", "workers").out
    assert seqctl("jobs", "why", id, "--json").json["reasons"][0]["reason"] == "lost_worker"
    assert "lost_worker" in [finding["code"] for finding in seqctl("status", "--json").json["findings"]]


def test_on_memory_a_forced_pause_does_not_claim_to_hold_messages(seqctl, lite):
    memory = ("--force", "--backend", "memory")
    assert "no command can pause" in seqctl("queues", "pause", "seq_email", *memory, code=2).err
    assert "none of its messages" in seqctl("queues", "pause", "later", *memory).out


def test_a_large_read_takes_each_message_once_however_short_its_visibility(seqctl, app):
    app.send_many("q", range(50))
    app.send("q", "later", delay_ms=60_000)
    read = seqctl("queues", "read", "q", "--count", 500, "--visibility", "1ms", "--json").json
    assert sorted((m["payload"], m["read_count"]) for m in read) == [(n, 1) for n in range(50)]
