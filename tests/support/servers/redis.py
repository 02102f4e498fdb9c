"""Redis (or Valkey), its replica, and Sentinel."""

import json
from urllib.parse import quote

import redis

from tests.support.programs import require
from tests.support.servers.base import HOST, Server
from tests.support.waiting import wait_for


class RespServer(Server):
    """Anything that speaks the Redis protocol."""

    password = None
    certificate = None

    @property
    def dsn(self):
        secret = f":{quote(self.password, safe='')}@" if self.password else ""
        if self.certificate:
            return f"rediss://{secret}{HOST}:{self.port}/0?ssl_ca_certs={self.certificate}"
        return f"redis://{secret}{HOST}:{self.port}/0"

    def client(self):
        """A new client that returns text. Use it in a `with` block."""
        return redis.Redis.from_url(self.dsn, decode_responses=True)

    def call(self, *command):
        """Run one command on a connection of its own."""
        with self.client() as client:
            return client.execute_command(*command)

    def answers(self):
        try:
            return self.call("PING")
        except redis.ConnectionError:  # includes "still loading"
            return False


class Redis(RespServer):
    """Keeps an append-only file. With `tls`, it refuses plain connections. `settings` go into redis.conf."""

    def __init__(self, *, password=None, tls=False, settings=None):
        program = require("redis-server")
        super().__init__()
        self.password, self.settings = password, dict(settings or {})
        own = {"bind": HOST, "port": self.port, "appendonly": "yes", "repl-diskless-sync-delay": 0}
        if password:
            own["requirepass"] = own["masterauth"] = json.dumps(password, ensure_ascii=False)
        if tls:
            self.certificate, key = self._make_certificate()
            own |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no"}
            own |= {"tls-cert-file": self.certificate, "tls-key-file": key}
        lines = [f"{name} {value}" for name, value in (own | self.settings).items()]
        self.command = [program, self._write("redis.conf", lines)]
        self.start()

    def flush(self):
        self.call("FLUSHALL")

    def replica(self):
        """Return a read-only copy that follows this server, which must not use TLS. The caller closes it."""
        replica = Redis(password=self.password, settings=self.settings | {"replicaof": f"{HOST} {self.port}"})
        self.wait_for_replica(replica)
        return replica

    def wait_for_replica(self, replica):
        """Wait until `replica` holds all that this server has written so far."""
        written = self.call("INFO", "replication")["master_repl_offset"]

        def caught_up():
            state = replica.call("INFO")
            if state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"]:
                return False  # it refuses to stop until its first append-only file is written
            return state["master_link_status"] == "up" and state["slave_repl_offset"] >= written

        wait_for(lambda: replica.answers() and caught_up(), what="the replica to catch up")

    def promote(self):
        self.call("REPLICAOF", "NO", "ONE")
        self.call("CONFIG REWRITE")


class Sentinel(RespServer):
    """One Sentinel that watches `primary` under the name `service`, and fails over on its own vote.

    Start the replicas first: Sentinel looks for new ones only every ten seconds.
    """

    def __init__(self, primary, *, service="seqctl", down_after_ms=1000):
        program = require("redis-server")
        super().__init__()
        self.service = service
        lines = [
            f"bind {HOST}",
            f"port {self.port}",
            f"sentinel monitor {service} {HOST} {primary.port} 1",
            f"sentinel down-after-milliseconds {service} {down_after_ms}",
            f"sentinel failover-timeout {service} 5000",
        ]
        if primary.password:
            lines.append(f"sentinel auth-pass {service} {json.dumps(primary.password, ensure_ascii=False)}")
        self.command = [program, self._write("sentinel.conf", lines), "--sentinel"]
        self.start()
        replicas = primary.call("INFO", "replication")["connected_slaves"]
        wait_for(lambda: self._usable_replicas() >= replicas, what="Sentinel to find the replicas")

    def rediscover(self, *, replicas):
        """Forget servers that have gone, and wait until it knows this many replicas."""
        self.call("SENTINEL", "RESET", self.service)
        wait_for(lambda: self._usable_replicas() >= replicas, 60, what="Sentinel to find the replicas")

    def primary_port(self):
        """The port of the server that Sentinel now names as primary."""
        return int(self.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service)[1])

    def _usable_replicas(self):
        with self.client() as client:
            replicas = client.sentinel_slaves(self.service)
        return sum(replica["master-link-status"] == "ok" for replica in replicas)
