"""queues peek, show and why."""

import shlex

import pytest

from seqctl import RetryAfterError
from seqctl.cli.main import run
from seqctl.worker.log import Log
from tests.cli.conftest import use
from tests.support.servers import Redis
from tests.support.servers.base import reserve_port
from tests.support.waiting import wait_for

TASKS = """
import time
from seqctl import App
app = App()
app.consumer("q", concurrency=1)(lambda message: time.sleep(60))
app.consumer("slow", timeout_ms=50)(lambda message: time.sleep(60))
"""


def fail_once(app, payloads):
    @app.consumer("q", concurrency=1)
    def refuse(message):
        raise RetryAfterError(
            3_600_000, f"HTTP 503 for {message.payload['n']} \x1b[2J password=hunter2hunter2"
        )

    ids = app.send_many("q", payloads)
    app.run(burst=True, log=Log())
    return ids


def why(seqctl, id):
    answer = seqctl("queues", "why", id, "--json").json
    return answer["state"], {reason["reason"]: reason["command"] for reason in answer["reasons"]}


def follow(seqctl, command):
    return seqctl(*shlex.split(command)[1:])


def test_a_retrying_message_shows_its_last_error_everywhere(seqctl, app):
    [id] = fail_once(app, [{"n": 1}])
    app.send("q", {"n": 2})
    shown = seqctl("queues", "show", id, "--json").json
    assert (shown["state"], shown["read_count"], shown["payload"]) == ("retrying", 1, {"n": 1})
    assert shown["failed_at"] and shown["cause"]
    peeked = seqctl("queues", "peek", "q", "--json").json
    assert [m["error"] for m in peeked] == [None, shown["error"]]
    assert seqctl("queues", "peek", "q", "--retrying", "--json").json[0]["id"] == id
    assert seqctl("queues", "peek", "q", "--retrying", "--where", "n=2", "--json").json == []
    for command in (["show", id], ["why", id], ["peek", "q"]):
        text = seqctl("queues", *command).out
        assert "HTTP 503 for 1" in text and "\x1b" not in text and "hunter2" not in text


def test_where_finds_the_next_matches_however_far_back_they_are(seqctl, app):
    app.send("q", {"user": {"id": 7}, "n": "delayed"}, delay_ms=3_600_000)
    app.send_many("q", [{"user": {"id": 7 if n % 1100 == 5 else 8}, "n": n} for n in range(3400)])
    app.send("other", {"user": {"id": 7}})

    def found(*flags):
        return [m["payload"]["n"] for m in seqctl("queues", "peek", "q", *flags, "--json").json]

    assert found("--where", "user.id=7") == [5, 1105, 2205, 3305, "delayed"]
    assert found("--where", "user.id=7", "--limit", 3) == [5, 1105, 2205]
    assert found("--where", "user.id=8", "--limit", 2) == [0, 1]
    assert found("--where", "user.id=7", "--where", "n=3305") == [3305]
    assert "No message of q matches" in seqctl("queues", "peek", "q", "--where", "n=-1").err
    assert "PATH=VALUE" in seqctl("queues", "peek", "q", "--where", "n", code=2).err


def test_why_gives_every_reason_and_its_commands_clear_them(seqctl, app):
    [id] = fail_once(app, [{"n": 1}])
    app.send("q", "first")
    seqctl("queues", "pause", "q")
    state, reasons = why(seqctl, id)
    assert (state, list(reasons)) == ("retrying", ["backing_off", "paused", "no_worker"])
    follow(seqctl, reasons["backing_off"])
    follow(seqctl, reasons["paused"])
    assert list(why(seqctl, id)[1]) == ["no_worker", "ahead"]
    assert "1 message ahead" in seqctl("queues", "why", id).out

    assert list(why(seqctl, app.send("q", delay_ms=60_000))[1]) == ["not_due", "no_worker"]
    seqctl("queues", "read", "q", "--count", 2)
    assert why(seqctl, id)[0] == "hidden"


def test_why_tells_a_running_message_from_a_lost_one_and_one_that_waits_for_a_slot(
    seqctl, lite, spawn, tmp_path, monkeypatch
):
    (tmp_path / "tasks.py").write_text(TASKS)
    running, waiting, unhandled = lite.send("q"), lite.send("q"), lite.send("other")
    slow = lite.send("slow")
    worker = spawn("worker", "--app", "tasks:app")
    wait_for(lambda: why(seqctl, running)[0] == "active", interval=0.1)
    assert f"worker {worker.pid} on" in seqctl("queues", "why", running).out
    assert list(why(seqctl, waiting)[1]) == ["slots_full"]
    assert list(why(seqctl, unhandled)[1]) == ["no_handler"]
    wait_for(lambda: list(why(seqctl, slow)[1]) == ["overrun"], interval=0.1)
    assert "timed out" in seqctl("queues", "show", slow).out
    worker.kill()
    monkeypatch.setattr("seqctl.worker.registry.LOST_AFTER_MS", -1)
    state, reasons = why(seqctl, running)
    assert (state, list(reasons)) == ("lost", ["lost_worker", "no_worker"])
    follow(seqctl, reasons["lost_worker"])
    assert why(seqctl, running)[0] == "ready"


def test_a_dead_letters_id_points_to_dead_show_and_an_unknown_one_to_jobs(seqctl, app):
    id = app.send("q", "payload")
    app.driver.archive(id, "customer is gone")
    state, reasons = why(seqctl, id)
    assert state == "dead" and "customer is gone" in follow(seqctl, reasons["dead"]).out
    assert f"seqctl dead show {id}" in seqctl("queues", "show", id, code=1).err
    for command in ("show", "why"):
        assert "No message" in seqctl("queues", command, "9" * 30, code=1).err
        seqctl("queues", command, " ", code=2)


def test_with_redis_alone_why_does_not_claim_that_no_worker_is_live(seqctl, redis_dsn):
    id = use({"backend": "redis", "redis_dsn": redis_dsn}).send("q")
    assert list(why(seqctl, id)[1]) == ["unknown_workers"]


@pytest.mark.parametrize("has_slots", [False, True])
def test_a_redis_cluster_is_named_as_the_trouble(seqctl, has_slots, capsys):
    holder, port = reserve_port()
    holder.close()
    with Redis(settings={"cluster-enabled": "yes", "cluster-port": port}) as server:
        if has_slots:
            server.call("CLUSTER ADDSLOTSRANGE", 0, 16383)
            wait_for(lambda: server.call("CLUSTER INFO")["cluster_state"] == "ok")
        store = ["--backend", "redis", "--redis", server.dsn]
        assert "is a Redis Cluster" in seqctl("queues", "send", "q", "1", *store, code=1).err
        run(["status", *store])
        assert "is a Redis Cluster" in "".join(capsys.readouterr())
        [warning] = use({"backend": "redis", "redis_dsn": server.dsn}).driver.warnings()
        assert warning.critical
