"""`queues move`: each message and dead letter arrives once, however the move ends."""

import os
import sqlite3
import threading
from contextlib import closing
from itertools import count
from pathlib import Path

import psycopg
import pytest

from seqctl import App
from seqctl.monitor.checks import store as store_checks
from seqctl.worker.log import Log
from tests.cli.conftest import use
from tests.support.letters import bury, dead_payloads, live_payloads
from tests.support.steps import killed_after, overtaken_before

# Each backend once as the source and once as the target.
PAIRS = ["postgres-redis", "redis-sqlite", "sqlite-postgres"]


def settings_for(dsn):
    return {"backend": "redis", "redis_dsn": dsn} if dsn.startswith("redis") else {"db_dsn": dsn}


def flags_for(dsn):
    kind = dsn.partition(":")[0].replace("postgresql", "postgres")
    return "--backend", kind, "--redis" if kind == "redis" else "--db", dsn


def opened(dsn):
    app = App(**settings_for(dsn), **({} if dsn.startswith("redis") else {"backend": flags_for(dsn)[1]}))
    app.stores.prepare()
    return app


@pytest.fixture(params=PAIRS)
def stores(request):
    """The source, which the environment names, the target, and the target's DSN."""
    source_dsn, target_dsn = (request.getfixturevalue(f"{kind}_dsn") for kind in request.param.split("-"))
    with closing(opened(target_dsn)) as target, closing(use(settings_for(source_dsn))) as source:
        yield source, target, target_dsn


def fill(app, queue):
    bury(app.driver, queue, ["dead 1", "dead 2"])
    app.send_many(queue, range(70))  # more than one batch


def assert_arrived_once(source, target, queue):
    assert sorted(live_payloads(target.driver, queue)) == list(range(70))
    assert sorted(dead_payloads(target.driver, queue)) == ["dead 1", "dead 2"]
    assert (source.driver.counts(), source.driver.moves.outbox()) == ({}, [])


def test_a_move_killed_at_any_step_is_finished_by_the_next(seqctl, stores):
    source, target, dsn = stores

    def move():
        seqctl("queues", "move", "--to", dsn, "--yes")

    for step in count(1):
        fill(source, f"q{step}")
        killed = killed_after(step, move)
        move()
        assert_arrived_once(source, target, f"q{step}")
        if not killed:
            break
    assert step > 9


def test_two_moves_at_once_double_nothing(seqctl, stores):
    source, target, dsn = stores

    def move():
        seqctl("queues", "move", "--to", dsn, "--yes")

    for step in count(1):
        fill(source, f"q{step}")
        overtaken = overtaken_before(step, move, move)
        assert_arrived_once(source, target, f"q{step}")
        if not overtaken:
            break
    assert step > 9


def test_two_processes_share_a_move(stores, spawn):
    source, target, dsn = stores
    source.send_many("q", range(10_000))
    movers = [spawn("queues", "move", "--to", dsn, "--yes") for _ in range(2)]
    assert [mover.wait() for mover in movers] == [0, 0]
    assert sorted(live_payloads(target.driver, "q")) == list(range(10_000))


def test_a_move_keeps_the_order_of_a_queue(seqctl, stores):
    source, target, dsn = stores
    source.send_many("q", range(500))
    seqctl("queues", "move", "--to", dsn, "--yes")
    assert live_payloads(target.driver, "q") == list(range(500))


def test_what_a_worker_is_running_stays_with_it(seqctl, stores):
    source, target, dsn = stores
    started, may_end, ran = threading.Event(), threading.Event(), []

    @source.consumer("q", concurrency=1)
    def handle(message):
        ran.append(message.payload)
        started.set()
        may_end.wait(30)

    source.send_many("q", range(5))
    worker = threading.Thread(target=lambda: source.run(drain=True, log=Log()))
    worker.start()
    try:
        assert started.wait(30)
        result = seqctl("queues", "move", "--to", dsn, "--yes", "--wait", "0s", "--json", code=1)
        assert (result.json["moved"], result.json["left"]) == (4, 1)
    finally:
        may_end.set()
        worker.join()
    seqctl("queues", "move", "--to", dsn, "--yes")
    assert sorted(ran + live_payloads(target.driver, "q")) == list(range(5))


def test_a_move_waits_for_a_read_to_end_and_force_does_not(seqctl, stores):
    source, target, dsn = stores
    source.send_many("q", ["brief", "long"])
    source.driver.read("q", 300)
    assert seqctl("queues", "move", "--to", dsn, "--yes", "--json").json["moved"] == 2
    source.send("q", "hidden")
    source.driver.read("q", 3_600_000)
    assert seqctl("queues", "move", "--to", dsn, "--yes", "--force", "--json").json["moved"] == 1
    assert sorted(live_payloads(target.driver, "q")) == ["brief", "hidden", "long"]


def test_a_batch_bound_for_one_store_goes_to_no_other_unless_forced(seqctl, stores, tmp_path, monkeypatch):
    source, _, dsn = stores
    source.send("q", 1)
    for step in count(1):
        assert killed_after(step, lambda: seqctl("queues", "move", "--to", dsn, "--yes"))
        if source.driver.moves.outbox():
            break
    assert "1 that a move took" in seqctl("queues", "stats").err
    assert "stopped halfway" not in seqctl("status").out  # it may still be running
    monkeypatch.setattr(store_checks, "UNFINISHED_MOVE_MS", 0)
    assert "stopped halfway" in seqctl("status").out
    other = f"sqlite:///{tmp_path}/other.db"
    with closing(opened(other)) as third:
        assert "has not finished" in seqctl("queues", "move", "--to", other, "--yes", code=1).err
        assert third.driver.counts() == {}
        seqctl("queues", "move", "--to", other, "--yes", "--force")
        assert live_payloads(third.driver, "q") == [1]
    assert "stopped halfway" not in seqctl("status").out


@pytest.mark.parametrize("kind", ["postgres", "redis", "sqlite"])
def test_a_store_is_not_moved_onto_itself_under_another_name(seqctl, request, kind):
    dsn = request.getfixturevalue(f"{kind}_dsn")
    app = use(settings_for(dsn))
    id = app.send("q", 1)
    Path("link").symlink_to(".")
    alias = dsn.replace("127.0.0.1", "localhost").replace("store.db", "link/store.db")
    assert "already in" in seqctl("queues", "move", "--to", alias, "--yes", code=2).err
    assert [message.id for message in app.driver.peek("q", 5)] == [id]


@pytest.fixture(params=["postgres", "redis", "sqlite"])
def cloned(request, seqctl, tmp_path):
    """A store, and a function that restores a dump of it and returns the DSN of that."""
    dsn = request.getfixturevalue(f"{request.param}_dsn")
    app = use(settings_for(dsn))

    def clone():
        seqctl("dead", "export")  # Redis gets its id when that is first needed
        if request.param == "sqlite":
            with closing(sqlite3.connect("store.db")) as old, closing(sqlite3.connect("clone.db")) as new:
                old.backup(new)
                new.execute("pragma journal_mode = wal")
            return f"sqlite:///{tmp_path}/clone.db"
        place, _, name = dsn.rpartition("/")
        if request.param == "redis":
            server = request.getfixturevalue("redis_server")
            for key in server.call("KEYS", "*"):
                server.call("COPY", key, key, "DB", 5)
            return f"{place}/5"
        with psycopg.connect(f"{place}/postgres", autocommit=True) as conn:
            conn.execute("select pg_terminate_backend(pid) from pg_stat_activity where datname = %s", [name])
            conn.execute(f"create database {name}_clone template {name}")
        return f"{place}/{name}_clone"

    return app, clone


def test_a_store_restored_from_a_dump_gets_what_it_lacks(seqctl, cloned):
    source, clone = cloned
    bury(source.driver, "q", ["dead in both"])
    source.send("q", "in both")
    with closing(opened(dsn := clone())) as target:
        for app, name in (target, "target"), (source, "source"):  # these take the same ids
            bury(app.driver, "later", [f"dead in {name}"])
            app.send("q", f"in {name}")
        seqctl("queues", "move", "--to", dsn, "--yes")
        assert sorted(live_payloads(target.driver, "q")) == ["in both", "in source", "in target"]
        assert sorted(dead_payloads(target.driver)) == ["dead in both", "dead in source", "dead in target"]


def test_an_export_newer_than_a_dump_is_added_to_the_store_restored_from_it(seqctl, cloned):
    source, clone = cloned
    bury(source.driver, "q", ["in both"])
    with closing(opened(dsn := clone())) as target:
        bury(source.driver, "q", ["newer 1", "newer 2"])
        seqctl("dead", "export", "-o", "saved")
        bury(target.driver, "q", ["took its id"])
        for added in 2, 0:
            assert seqctl("dead", "import", "saved", *flags_for(dsn), "--json").json["added"] == added
        assert dead_payloads(target.driver) == ["in both", "took its id", "newer 1", "newer 2"]


def test_an_export_mends_dead_letters_wherever_they_have_been_moved(seqctl, stores):
    source, target, dsn = stores
    source_dsn = os.environ.get("SEQ_REDIS_DSN") or os.environ["SEQ_DB_DSN"]
    bury(source.driver, "q", ["bad 1", "bad 2"])
    export = seqctl("dead", "export").out
    seqctl("queues", "move", "--to", dsn, "--yes")
    mended = seqctl(
        "dead", "import", "-", *flags_for(dsn), "--json", stdin=export.replace("bad", "good").encode()
    )
    assert mended.json == {"added": 0, "updated": 2, "skipped": 0}
    assert dead_payloads(target.driver) == ["good 1", "good 2"]
    assert seqctl("dead", "import", "-", "--json", stdin=export.encode()).json["added"] == 0

    seqctl("queues", "move", "--to", source_dsn, "--yes", *flags_for(dsn))
    seqctl("dead", "import", "-", stdin=export.replace("bad", "best").encode())
    assert dead_payloads(source.driver) == ["best 1", "best 2"]


def test_a_move_does_not_double_what_an_import_has_brought(seqctl, stores):
    source, target, dsn = stores
    bury(source.driver, "q", [1, 2])
    seqctl("dead", "import", "-", *flags_for(dsn), stdin=seqctl("dead", "export").out.encode())
    bury(source.driver, "q", [3])
    seqctl("queues", "move", "--to", dsn, "--yes")
    assert (dead_payloads(target.driver), source.driver.counts()) == ([1, 2, 3], {})
