"""The three stores, each with the faults that only it can have."""

import sqlite3
import threading
from contextlib import closing, suppress
from unittest.mock import patch

from tests.chaos import full_file, shape
from tests.chaos.arena import Arena, ServedArena
from tests.support.proxy import Proxy
from tests.support.servers import Postgres, Redis, Sentinel
from tests.support.servers.base import HOST
from tests.support.waiting import wait_for

# Holds a transaction open between finishing a keyed job and committing, which is when key races happen.
SLOW_COMMITS = """
create function dawdle() returns trigger language plpgsql as $$ begin perform pg_sleep(0.6); return null; end $$;
create constraint trigger dawdle after delete on seqctl.jobs initially deferred
    for each row when (old.order_key like 'slow %') execute function dawdle();
"""


class PostgresArena(ServedArena):
    """Jobs and messages. The DSN names two hosts: the primary is behind one, and nothing behind the other."""

    faults = (*ServedArena.faults, "slow_commit", "deploy")

    def open(self):
        self.server = self.enter_context(Postgres(settings={"fsync": "off", "autovacuum_naptime": "5s"}))
        self.proxy, self._spare = (self.enter_context(Proxy(self.server.port)) for _ in range(2))
        self._spare.refuse()
        hosts = ",".join(f"{HOST}:{proxy.port}" for proxy in (self.proxy, self._spare))
        self.routes = [{"db_dsn": f"postgresql://postgres@{hosts}/postgres"}]

    def start(self):
        super().start()
        self.server.query(SLOW_COMMITS)

    def slow_commit(self):
        """A job joins a key while the end of the one before it is being committed."""

        def push():
            return self.producers.push(self.app, True, "keyed", [key])

        key, asleep = (
            f"slow {self.chance.random()}",
            "select 1 from pg_stat_activity where wait_event = 'PgSleep'",
        )
        wait_for(push)
        with suppress(TimeoutError):  # on a busy machine we can miss the moment
            wait_for(lambda: self.server.query(asleep), 3, interval=0.05)
        wait_for(push)
        wait_for(lambda: not self.server.query(asleep), interval=0.05)

    def fail_over(self):
        """To a standby that has every acknowledged commit, as synchronous replication would ensure."""
        standby = self.enter_context(self.server.standby())
        self._spare.target_port = standby.port
        self._spare.resume()
        self.proxy.refuse()
        self.server.wait_for_standby(standby)
        self.server.crash()
        self.server.close()
        standby.promote()
        self.server, self.proxy, self._spare = standby, self._spare, self.proxy


class RedisArena(ServedArena):
    """Messages. Some clients ask Sentinel for the primary, and the others use an address that follows it."""

    faults = (*ServedArena.faults, "fill")

    def open(self):
        self.server = self.enter_context(Redis(settings={"appendfsync": "always"}))
        self.proxy = self.enter_context(Proxy(self.server.port))
        self._sentinel = self.enter_context(Sentinel(self.server, down_after_ms=500))
        dsns = self.proxy.route(self.server.dsn), f"redis+sentinel://{HOST}:{self._sentinel.port}/seqctl/0"
        self.routes = [
            {"backend": "redis", "redis_dsn": f"{dsn}?socket_timeout={shape.SILENCE_TIMEOUT_S}"}
            for dsn in dsns
        ]

    def fill(self):
        self.server.call("CONFIG", "SET", "maxmemory", 1)
        self.await_refusal("is full")
        self.linger()
        self.server.call("CONFIG", "SET", "maxmemory", 0)

    def fail_over(self):
        """To a replica that has every acknowledged write. Redis itself does not ensure that."""
        replica = self.enter_context(self.server.replica())
        self._sentinel.rediscover(replicas=1)
        self.server.call("CLIENT", "PAUSE", 60_000, "WRITE")
        self.server.wait_for_replica(replica)
        self.server.crash()
        wait_for(lambda: self._sentinel.primary_port() == replica.port, 120, what="Sentinel to fail over")
        self.server.close()
        self.server, self.proxy.target_port = replica, replica.port


class SqliteArena(Arena):
    """Jobs and messages."""

    faults = (*Arena.faults, "hold_the_lock", "fill", "deploy")

    def open(self):
        self._path = self.folder / full_file.NAME
        self.enter_context(patch("sqlite3.connect", full_file.connector(self.folder)))
        self.routes = [{"db_dsn": f"sqlite:///{self._path}"}]

    def _connect(self):
        return closing(sqlite3.connect(self._path, 60, isolation_level=None, check_same_thread=False))

    def hold_the_lock(self):
        with self._connect() as connection:
            connection.execute("begin immediate")
            self.linger()

    def fill(self):
        """The file may not grow, and ballast takes each page that the workers free."""
        done = threading.Event()

        def add_ballast():
            size = 1 << 20
            while not done.wait(0.002):
                connection.execute("begin immediate")
                try:
                    connection.execute("insert into ballast values (zeroblob(?))", [size])
                    connection.commit()
                except sqlite3.OperationalError:
                    size = max(3000, size // 4)
                    connection.rollback()

        with self._connect() as connection:
            connection.execute("create table if not exists ballast (bytes blob)")
            (self.folder / "full").touch()
            (thread := threading.Thread(target=add_ballast)).start()
            try:
                self.await_refusal("is full")
                self.linger()
            finally:
                done.set()
                thread.join()
                (self.folder / "full").unlink()
            connection.execute("delete from ballast")


ARENAS = {"postgres": PostgresArena, "redis": RedisArena, "sqlite": SqliteArena}
