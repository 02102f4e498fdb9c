"""The fault tests prove nothing unless these tools really cause the faults."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import psycopg
import pytest
import redis

from tests.support.programs import require
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer, Postgres, Redis, Sentinel
from tests.support.waiting import wait_for

PASSWORD = 'p@ss/w "ord#'


def test_postgres_keeps_commits_through_a_crash_a_restart_and_a_freeze():
    with Postgres() as server:
        server.query("create table kept as select 7")
        server.crash()
        assert not server.answers()
        server.start()
        assert "automatic recovery" in server.log_path.read_text()
        server.restart()
        server.freeze()
        with pytest.raises(psycopg.errors.ConnectionTimeout):
            psycopg.connect(server.dsn, connect_timeout=2)
        server.thaw()
        assert server.query("table kept") == [(7,)]
    assert not server.directory.exists()


def test_password_and_tls_hold_for_postgres_its_pooler_and_its_promoted_standby():
    with Postgres(password=PASSWORD, tls=True) as primary, primary.standby() as standby:
        for wrong, error in ({"password": "wrong"}, "password"), ({"sslmode": "disable"}, "no encryption"):
            with pytest.raises(psycopg.OperationalError, match=error):
                psycopg.connect(primary.dsn, **wrong)
        with PgBouncer(primary) as pooler:
            pooler.query("create table kept as select 7")
        primary.wait_for_standby(standby)
        primary.crash()
        standby.promote()
        assert standby.query("delete from kept returning *") == [(7,)]


def test_redis_with_password_and_tls_keeps_writes_through_a_crash():
    with Redis(password=PASSWORD, tls=True) as server:
        server.call("SET", "kept", "7")
        server.crash()
        server.start()
        server.restart()
        assert server.call("GET", "kept") == "7"
        with pytest.raises(redis.AuthenticationError):
            redis.Redis.from_url(f"rediss://{server.dsn.split('@')[1]}").ping()


def test_sentinel_fails_over_to_the_replica():
    with Redis(password=PASSWORD) as primary, primary.replica() as replica, Sentinel(primary) as sentinel:
        primary.call("SET", "kept", "7")
        primary.wait_for_replica(replica)
        primary.crash()
        wait_for(lambda: sentinel.primary_port() == replica.port, 60)
        assert replica.call("INCR", "kept") == 8


def test_a_promoted_replica_stays_primary():
    with Redis() as primary, primary.replica() as replica:
        replica.promote()
        replica.restart()
        assert replica.call("INCR", "n") == 1


def test_a_frozen_server_goes_with_its_killed_owner():
    require("initdb")
    program = (
        "from tests.support.servers import Postgres; server = Postgres();"
        "print(server.directory, *[p.pid for p in server.freeze()], flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[2], **pipes) as owner:
        directory, *pids = owner.stdout.readline().split()
        owner.kill()

    def alive():
        states = {process.pid: process.info["status"] for process in psutil.process_iter(["status"])}
        return [pid for pid in pids if states.get(int(pid), "zombie") != "zombie"]

    assert len(pids) > 1
    wait_for(lambda: not alive() and not Path(directory).exists())


def test_each_database_is_new_and_empty(postgres_dsn, pgbouncer_dsn):
    for dsn in postgres_dsn, pgbouncer_dsn:
        with psycopg.connect(dsn) as conn:
            assert conn.execute("select to_regclass('mine')").fetchone() == (None,)
            conn.execute("create table mine ()")


@pytest.fixture
def proxied(redis_server, redis_dsn):
    with Proxy(redis_server.port) as proxy, redis.Redis.from_url(proxy.route(redis_dsn)) as client:
        client.ping()
        yield proxy, client


@pytest.mark.parametrize(("fault", "stored"), [("drop_request", None), ("drop_reply", "1")])
@pytest.mark.parametrize(("cut", "error"), [(True, redis.ConnectionError), (False, redis.TimeoutError)])
def test_proxy_loses_one_matching_round_trip(proxied, redis_server, fault, stored, cut, error):
    proxy, client = proxied
    sprung = getattr(proxy, fault)(b"target", cut=cut)
    assert client.incr("other") == 1
    connection = client.connection_pool.get_connection()
    connection.send_command("INCR", "target")
    assert sprung.wait(30)
    with pytest.raises(error):
        connection.read_response(timeout=30 if cut else 0.1)
    assert redis_server.call("GET", "target") == stored
    assert client.incr("target") == int(stored or 0) + 1


def test_proxy_delays_and_counts_round_trips(proxied):
    proxy, client = proxied
    proxy.delay_ms, proxy.round_trips = 5, 0
    start = time.monotonic()
    for _ in range(10):
        client.ping()
    assert time.monotonic() - start >= 0.05
    assert proxy.round_trips == 10


def test_proxy_holds_traffic_while_silent_and_cuts_on_demand(proxied):
    proxy, client = proxied
    connection = client.connection_pool.get_connection()
    proxy.silence()
    connection.send_command("ECHO", "held")
    assert not connection.can_read(timeout=0.1)
    proxy.resume()
    assert connection.read_response() == b"held"
    proxy.cut()
    with pytest.raises(redis.ConnectionError):
        connection.read_response()
