"""The same worker process goes on after its store was away, read-only, busy, full or locked."""

import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest
import redis

from seqctl import App, StoreError
from seqctl.cli.main import run
from seqctl.db.postgres import Postgres
from seqctl.records import Scope
from seqctl.worker.log import Log
from tests.process.rig import EMBEDDED, every_server, on_stores
from tests.support.servers.base import HOST, reserve_port
from tests.support.waiting import wait_for

own_redis = on_stores("messages-redis-private")
on_postgres = on_stores("jobs-postgres", "messages-postgres")


def works(rig, name):
    rig.put(name)
    rig.await_ledger("end", name)
    rig.await_empty()


@every_server
def test_a_dropped_listener_is_replaced_without_a_busy_loop(rig, proxy):
    def listening():
        if rig.store == "redis":
            return rig.server.call("PUBSUB", "NUMSUB", "seqctl:wake")[1]
        return sent_listen.is_set()

    sent_listen = proxy.watch_for(b"listen seqctl_")
    rig.start(dsn=proxy.route(rig.dsn))
    works(rig, "before")
    wait_for(listening)
    sent_listen = proxy.watch_for(b"SUBSCRIBE" if rig.store == "redis" else b"listen seqctl_")
    proxy.cut()
    works(rig, "after")
    assert sent_listen.wait(30)
    wait_for(listening)
    before = proxy.round_trips
    rig.put("a second later", options={"delay_ms": 1000})
    rig.await_ledger("end", "a second later")
    assert proxy.round_trips - before < 200


@every_server
def test_connections_that_have_gone_silent_are_replaced(rig, proxy):
    dsn = proxy.route(rig.dsn) + "?socket_timeout=1" * (rig.store == "redis")
    worker = rig.start(dsn=dsn, patches={"seqctl.db.postgres.REPLY_TIMEOUT_S": 1})
    works(rig, "before")
    proxy.half_open()
    works(rig, "after")
    assert worker.alive


def test_a_worker_runs_no_statement_that_would_wait_minutes_on_a_silent_connection(postgres_dsn, monkeypatch):
    app, send, patient = App(postgres_dsn, name="shop"), Postgres._send, set()
    app.job("t", queue="q")(lambda job: None)
    app.consumer("m")(lambda message: None)
    app.schedule_job("s", "t", every_ms=60_000)
    app.stores.prepare()
    app.send("m")

    def noting(db, pipeline, statements, **how):
        patient.update(query.name for query, _ in statements if query.report)
        return send(db, pipeline, statements, **how)

    monkeypatch.setenv("SEQ_RELEASE", "v1")
    monkeypatch.setattr(Postgres, "_send", noting)
    app.run(burst=True, log=Log())
    app.close()
    assert patient == set()


@on_stores("jobs-postgres-private", "messages-postgres-private", "messages-redis-private")
def test_work_that_ends_while_the_store_is_down_is_settled_when_it_is_back(rig):
    worker = rig.start()
    for end in ("stop", "crash"):
        rig.put(end, "wait", gate=end)
        rig.await_ledger("start", end)
        errors = len(worker.logged("store_error"))
        getattr(rig.server, end)()
        rig.open_gate(end)
        wait_for(lambda errors=errors: len(worker.logged("store_error")) > errors)
        rig.server.start()
        rig.app.close()
        rig.await_empty()
        assert rig.attempts(end) == [1]
    works(rig, "afterwards")
    assert worker.stop() == 0


@own_redis
def test_the_worker_goes_on_after_redis_was_a_replica_and_lost_its_scripts(rig):
    worker = rig.start()
    rig.put("during", "wait")
    rig.await_ledger("start")
    holder, unused_port = reserve_port()
    with holder:
        rig.server.call("REPLICAOF", HOST, unused_port)
        rig.open_gate()
        wait_for(lambda: "read-only replica" in worker.output)
        rig.server.promote()
    rig.await_empty()
    rig.server.call("SCRIPT", "FLUSH")
    works(rig, "afterwards")
    assert rig.names("start") == ["afterwards", "during"]
    assert worker.stop() == 0


@own_redis
def test_a_message_that_falls_due_while_redis_is_busy_runs_afterwards(rig):
    def occupy():
        with suppress(redis.RedisError):
            rig.server.call("EVAL", "while true do end", 0)

    rig.server.call("CONFIG", "SET", "busy-reply-threshold", 20)
    worker = rig.start().ready()
    with rig.server.client() as client:
        client.ping()
        rig.put("due", options={"delay_ms": 700})
        past_due = threading.Timer(0.8, int)
        past_due.start()
        threading.Thread(target=occupy).start()
        wait_for(lambda: "BUSY" in worker.output)
        past_due.join()
        client.script_kill()
    rig.await_ledger("end")
    assert rig.attempts("due") == [1]


@own_redis
def test_a_full_redis_refuses_sends_clearly_and_can_still_be_drained_and_purged(rig):
    def fill(queue):
        with pytest.raises(StoreError, match="is full"):
            for _ in range(1000):
                rig.put_all(["x" * 5000] * 20, to=queue)

    rig.server.call("CONFIG", "SET", "maxmemory", "3mb")
    fill("quiet")
    rig.server.call("CONFIG", "SET", "maxmemory", "1mb")
    rig.drain()
    assert rig.left() == []
    rig.server.call("CONFIG", "SET", "maxmemory", "3mb")
    fill("other")
    assert rig.command("queues", "purge", "other", "--yes").returncode == 0
    assert rig.left() == []


@own_redis
def test_an_evicting_redis_is_warned_about_and_a_denied_config_is_not_fatal(rig):
    rig.server.call("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
    assert any("allkeys-lru" in entry["message"] for entry in rig.drain().logged("warning"))
    rig.server.call("ACL", "SETUSER", "default", "-config")
    rig.put("allowed")
    rig.drain()
    assert rig.names("end") == ["allowed"]


@own_redis
def test_bulk_changes_go_in_batches_and_end_although_workers_refill_the_list(rig):
    count, driver = 6000, rig.app.driver
    rig.put_all(["cannot be handled"] * count)
    while messages := driver.read("plain", count=1000):
        driver.archive_many([message.id for message in messages], "first")
    rig.configure(tries=1)
    worker = rig.start("--concurrency", 100).ready()
    assert rig.command("dead", "requeue", "--all", "--yes").returncode == 0
    rig.await_empty()
    assert worker.stop() == 0
    assert worker.logged("stopped")[0]["outcomes"] == {"dead": count}
    batches = list(driver.dead.remove(Scope([letter.number for letter in rig.given_up()])))
    assert sum(batches) == count
    assert max(batches) <= 2000


@on_postgres
def test_an_old_snapshot_loses_nothing_and_is_named_and_no_transaction_spans_a_handler(
    rig, monkeypatch, capsys
):
    with psycopg.connect(rig.dsn) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("select 1")
        rig.put("running", "wait")
        rig.put_all([None] * 20_000, to="quiet")
        worker = rig.start("--drain", "--concurrency", 100)
        rig.await_ledger("start")
        others = "select 1 from pg_stat_activity where datname = %s and pid <> %s and xact_start is not null"
        wait_for(lambda: not rig.server.query(others, [old.info.dbname, old.info.backend_pid]))
        rig.open_gate()
        assert worker.wait() == 0
        assert worker.logged("stopped")[0]["outcomes"] == {"completed": 20_001}
        monkeypatch.setattr("seqctl.monitor.checks.store.OLD_TRANSACTION_MS", 0)
        run(["status", "--db", rig.dsn])
        assert f"pid {old.info.backend_pid}" in capsys.readouterr().out


@on_stores(*EMBEDDED)
def test_many_processes_share_one_sqlite_file_and_outlast_a_long_write_lock(rig):
    def produce(prefix):
        app = App(rig.dsn)
        for number in range(150):
            (app.enqueue if rig.jobs else app.send)("plain", {"name": f"{prefix}{number}"})

    workers = [rig.start(patches={"seqctl.db.sqlite.BUSY_TIMEOUT_S": 1}).ready() for _ in range(3)]
    rig.put("held", "wait")
    rig.await_ledger("start")
    with ThreadPoolExecutor() as producers:
        sending = [producers.submit(produce, prefix) for prefix in "ab"]
        with closing(sqlite3.connect(rig.app.stores.db.path, 30, isolation_level=None)) as other:
            other.execute("begin immediate")
            rig.open_gate()
            wait_for(lambda: any("locked by another process" in worker.output for worker in workers))
        for future in sending:
            future.result()
    rig.await_empty()
    assert rig.names("start") == sorted(["held", *(f"{p}{n}" for p in "ab" for n in range(150))])
    assert [worker.stop() for worker in workers] == [0, 0, 0]


@on_stores("messages-postgres", "messages-redis", "messages-sqlite")
def test_a_backlog_is_found_whichever_of_the_workers_queues_are_empty(rig):
    rig.put("behind an empty queue", to="awaited")
    rig.drain()
    assert rig.names("end") == ["behind an empty queue"]


@on_stores("messages-redis")
def test_ids_with_no_body_or_broken_json_in_redis_become_dead_letters(rig):
    broken, bodiless = rig.put("broken"), rig.put("bodiless")
    rig.server.call("HSET", f"oseq:m:{broken}", "payload", b'{"a": \xff')
    rig.server.call("DEL", f"oseq:m:{bodiless}")
    good = rig.put_quick(5)
    rig.drain()
    assert rig.names("end") == good
    listed = json.loads(rig.command("dead", "list", "--json").stdout)
    assert ["corrupt" in letter["reason"] for letter in listed] == [True, True]
    assert rig.command("dead", "show", listed[0]["id"]).returncode == 0
