"""Reaching a store: TLS, Sentinel, odd passwords and encodings, outages, and the schema."""

import stat
import time
from contextlib import closing
from urllib.parse import quote

import psycopg
import pytest

from seqctl import App, InvalidInputError, StoreError, UnreachableError
from seqctl.db import schema
from tests.support.letters import bury, letters
from tests.support.proxy import Proxy
from tests.support.servers import Postgres, Redis, Sentinel
from tests.support.servers.base import HOST, reserve_port
from tests.support.waiting import wait_for

PASSWORD = "Zq7x/Kw9y@Jv3p#Hm5t?Lb2 %zz+:"


def app_for(dsn):
    is_redis = dsn.lstrip().startswith(("redis", "valkey", "unix"))
    return closing(App(backend="redis", redis_dsn=dsn) if is_redis else App(dsn))


def round_trip(dsn):
    with app_for(dsn) as app:
        app.stores.prepare()
        id = app.send("q", "é😀")
        assert [(m.id, m.payload) for m in app.driver.read("q")] == [(id, "é😀")]
        assert app.driver.delete(id)
        return app.stores.label


def failure(dsn):
    with app_for(dsn) as app, pytest.raises(UnreachableError) as caught:
        app.driver.stats()
    assert not any(piece in str(caught.value) for piece in ("Zq7x", "Kw9y", "Jv3p", "Hm5t", "\n"))
    return str(caught.value)


def test_postgres_with_tls_and_an_awkward_password():
    with Postgres(password=PASSWORD, tls=True, settings={"fsync": "off"}) as server:
        place, encoded = f"{HOST}:{server.port}/postgres", quote(PASSWORD, safe="")
        for dsn in [
            server.dsn,
            f" postgresql+psycopg://postgres:{PASSWORD}@{place}?sslmode=no-verify&pgbouncer=true\n",
            f"jdbc:postgresql://{place}?user=postgres&password={encoded}&ssl=true",
            f"host={HOST} port={server.port} dbname=postgres user=postgres password='{PASSWORD}'",
        ]:
            assert round_trip(dsn) == f"postgres {place}"
        assert "password authentication failed" in failure(server.dsn.replace(encoded, f"{encoded}x"))
        assert "no encryption" in failure(server.dsn.replace("verify-full", "disable"))
        assert "does not exist" in failure(server.dsn.replace("/postgres?", "/absent?"))


def test_redis_with_tls_and_an_awkward_password():
    with Redis(password=PASSWORD, tls=True) as server:
        place = f"{HOST}:{server.port}/0"
        for dsn in [
            server.dsn,
            f"{server.dsn}&decode_responses=True&protocol=3&family=0",
            f"valkeys://default:{PASSWORD}@{place}?ssl_cert_reqs=CERT_NONE",
        ]:
            assert round_trip(dsn) == f"redis {place}"
        assert "user or password" in failure(server.dsn.replace("Zq7x", "Zq7xx"))
        assert "certificate" in failure(server.dsn.partition("?")[0])
        assert "Cannot reach" in failure(server.dsn.partition("?")[0].replace("rediss", "redis"))


def test_redis_on_a_unix_socket():
    with Redis(settings={"unixsocket": "redis.sock"}) as server:
        round_trip(f"unix://{server.directory}/redis.sock?db=2")
        assert list(server.call("INFO", "keyspace")) == ["db2"]


def test_a_sentinel_dsn_follows_a_failover():
    with Redis(password=PASSWORD) as primary, primary.replica() as replica, Sentinel(primary) as sentinel:
        dsn = f"redis+sentinel://:{quote(PASSWORD, safe='')}@{HOST}:{sentinel.port}/{sentinel.service}/0"
        assert "No master found" in failure(dsn.replace("/seqctl/", "/absent/"))
        with app_for(replica.dsn) as app, pytest.raises(StoreError, match="read-only replica"):
            app.send("q")
        with app_for(dsn) as app:
            app.send("q", "before")
            primary.wait_for_replica(replica)
            primary.crash()

            def read():
                try:
                    return app.driver.read("q")
                except StoreError:
                    return None

            assert [message.payload for message in wait_for(read, interval=0.1)] == ["before"]


def test_a_full_redis_refuses_sends_and_can_still_be_drained():
    with Redis(settings={"appendonly": "no"}) as server, app_for(server.dsn) as app:
        app.send_many("q", range(2))
        server.call("CONFIG SET", "maxmemory", 1)
        with pytest.raises(StoreError, match="is full"):
            app.send("q")
        first, second = app.driver.read("q", count=5)
        assert app.driver.delete(first.id) and app.driver.archive(second.id, "why")
        server.call("CONFIG SET", "maxmemory-policy", "allkeys-lru")
        fixes = [fix.partition(f"-p {server.port} config set ")[2] for _, fix, _ in app.driver.warnings()]
        assert fixes == ["appendonly yes", "maxmemory-policy noeviction"]


def test_a_redis_that_denies_config_is_not_told_to_use_it():
    settings = {"appendonly": "no", "rename-command": 'CONFIG ""'}
    with Redis(settings=settings) as server, app_for(server.dsn) as app:
        [warning] = app.driver.warnings()
    assert (warning.command, warning.critical) == (None, False)
    assert "set appendonly to yes" in warning.text


@pytest.mark.parametrize("scheme", ["postgresql", "redis"])
def test_a_closed_port_is_unreachable(scheme):
    holder, port = reserve_port()
    with holder:
        assert f"{HOST}:{port}/0: " in failure(f"{scheme}://user:{PASSWORD}@{HOST}:{port}/0")


@pytest.mark.parametrize("fixture", ["postgres", "redis_server"])
def test_a_silent_store_is_given_up_on(request, fixture):
    server = request.getfixturevalue(fixture)
    with Proxy(server.port) as proxy:
        proxy.silence()
        began = time.monotonic()
        assert "Cannot reach" in failure(proxy.route(server.dsn))
        assert time.monotonic() - began < 8  # under 5 s, with room for a busy machine


def test_a_send_whose_reply_is_lost_is_not_repeated(redis_server, redis_dsn):
    with Proxy(redis_server.port) as proxy, app_for(proxy.route(redis_dsn)) as app:
        app.send("q", "first")
        proxy.drop_reply(b"second")
        with pytest.raises(UnreachableError):
            app.send("q", "second")
        assert app.driver.stats()[0].depth == 2


def test_a_sql_ascii_database(postgres):
    postgres.query("create database ascii encoding 'SQL_ASCII' template template0")
    round_trip(dsn := postgres.dsn_for("ascii"))
    with app_for(dsn) as app:
        bury(app.driver, "é", ["😀\x01"], "ü")
        assert [(d.queue, d.as_json()["payload"], d.error) for d in letters(app.driver)] == [
            ("é", "😀\x01", "ü")
        ]
    postgres.drop_database(dsn)


def test_an_up_to_date_schema_is_not_written_to(postgres_dsn):
    with app_for(postgres_dsn) as app:
        assert app.stores.prepare()
    with app_for(f"{postgres_dsn}?options=-c default_transaction_read_only=on") as app:
        assert not app.stores.prepare()
        with pytest.raises(StoreError, match="read-only"):
            app.send("q")


def test_a_newer_schema_is_refused(db_dsn):
    with app_for(db_dsn) as app:
        app.stores.prepare()
        table = "seqctl_schema_version" if db_dsn.startswith("sqlite") else "seqctl.schema_version"
        with closing(app.stores.db.pool(1)) as pool, pool.transaction() as conn:
            conn.execute(
                f"update {table} set version = {schema.VERSION + 1}, oldest_compatible = {schema.VERSION + 1}"
            )
        for call in (app.stores.prepare, app.stores.layout, lambda: app.enqueue("t")):
            with pytest.raises(InvalidInputError, match="Upgrade seqctl"):
                call()


def test_a_client_outlives_its_connections(postgres_dsn):
    with app_for(postgres_dsn) as app, psycopg.connect(postgres_dsn) as admin:
        app.stores.prepare()
        admin.execute(
            "select pg_terminate_backend(pid, 10000) from pg_stat_activity"
            " where datname = current_database() and application_name = 'seqctl'"
        )
        assert app.send("q") == "1"


def test_a_sqlite_store_is_private(tmp_path):
    with app_for("sqlite:///new folder/store.db") as app:
        app.stores.prepare(upgrade=True)
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "new folder").iterdir()}
    assert modes == dict.fromkeys(["store.db", "store.db-wal", "store.db-shm"], 0o600)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("my notes\n" * 100)
    with app_for("sqlite:///notes.txt") as app, pytest.raises(UnreachableError, match="not a database"):
        app.stores.prepare()
    assert notes.read_text() == "my notes\n" * 100
