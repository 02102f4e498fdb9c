"""Talking to Redis: its DSN, its scripts, its errors and its wake-ups."""

import re
import select
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha1
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from seqctl.db.database import Clock
from seqctl.db.dsn import clean, kind_of, split_url
from seqctl.errors import InvalidInputError, StoreDownError, StoreError, UnreachableError
from seqctl.policy.text import printable, redact

_CHANNEL = "seqctl:wake"
_RESUBSCRIBE_S = 30  # a silent subscription may be half-open, and a new one costs little
_ENCRYPTED = ("rediss", "valkeys")
# For the other clients that share a DSN. Here they would change the shape of replies, or repeat commands.
_NOT_OURS = ("decode_responses", "protocol", "retry_on_timeout", "retry_on_error", "max_connections")


def _load_scripts() -> dict[str, tuple[str, str]]:
    blocks = [
        block.split("\n", 1)
        for block in Path(__file__).with_name("scripts.lua").read_text().split("-- name: ")
    ]
    scripts = {}
    for header, body in blocks[2:]:
        name, *flags = header.split()
        source = f"#!lua flags={','.join(['no-cluster', *flags])}\n{blocks[1][1]}{body}"
        scripts[name] = (sha1(source.encode(), usedforsecurity=False).hexdigest(), source)
    return scripts


LOOKING_ACL = "+@read +@connection +@scripting +time +info"
IS_CLUSTER = (
    "is a Redis Cluster, where no message can be sent or read. "
    "Point SEQ_REDIS_DSN at a Redis with cluster mode off, which may have replicas and Sentinel."
)
_CLUSTER = re.compile("no-cluster|in cluster mode|hash to the same slot")
_SCRIPT_DENIED = re.compile("user executing the script|ACL failure in script")  # Redis 7.0; Valkey 8
# Connection errors that waiting cannot mend. Sentinel's own refusal arrives inside a "no master found".
_LOGIN_REFUSED = re.compile("CERTIFICATE_VERIFY_FAILED|Authentication")
_SCRIPTS = _load_scripts()


def _open(dsn: str) -> tuple[Any, str]:
    """A connection pool, and a label without secrets."""
    if kind_of(dsn) != "redis":
        raise InvalidInputError("The Redis DSN must start with redis://, rediss:// or unix://.")
    scheme, _, variant = clean(dsn).partition("://")[0].lower().partition("+")
    user, password, place, params = split_url(dsn, "Redis")
    hosts, _, path = place.partition("/")
    service, _, number = path.partition("/") if variant == "sentinel" else ("", "", path)
    if scheme != "unix" and not (hosts and re.fullmatch(r"[0-9]{0,5}/?", number)):
        raise InvalidInputError(
            "Write the Redis DSN as redis://:password@host:6379/0; the database is a number."
        )
    if variant == "sentinel" and not service:
        raise InvalidInputError(
            "A Sentinel DSN needs the name of the service: redis+sentinel://host:26379/name/0."
        )
    if "," in hosts and variant != "sentinel":
        raise InvalidInputError("A Redis DSN names one host. For Sentinel, start it with redis+sentinel://.")
    label = printable(f"redis {place}")
    params = {name: value for name, value in params.items() if name not in _NOT_OURS}
    if "ssl_cert_reqs" in params:  # Celery's spelling is CERT_REQUIRED
        params["ssl_cert_reqs"] = params["ssl_cert_reqs"].lower().removeprefix("cert_")
    # No retries: after a lost reply, a repeated command would run twice.
    given: dict[str, Any] = {
        "socket_timeout": 4,
        "socket_connect_timeout": 2,
        "socket_keepalive": True,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        "max_connections": 2**31,
    }
    try:
        target = f"unix://{quote(place)}" if scheme == "unix" else f"redis{'s' * (scheme in _ENCRYPTED)}://"
        target += "" if scheme == "unix" else f"{hosts.split(',')[0]}/{number}"
        given |= parse_url(f"{target}?{urlencode(params)}")  # type: ignore[no-untyped-call]
        given |= {name: value for name, value in (("username", user), ("password", password)) if value}
        if scheme == "unix":
            del given["socket_keepalive"]
        pool = (
            _sentinel_pool(hosts, service, given) if variant == "sentinel" else redis.ConnectionPool(**given)
        )
        pool.connection_class(**pool.connection_kwargs)  # refuses unknown options now, without connecting
    except (ValueError, TypeError, redis.RedisError):
        raise InvalidInputError("The Redis DSN has a bad port, or an option that redis-py lacks.") from None
    return pool, label


def _sentinel_pool(hosts: str, service: str, given: dict[str, Any]) -> Any:
    """For redis+sentinel://:password@host:26379,host:26379/service/0."""
    addresses = [(host, int(port or 26379)) for host, _, port in (h.partition(":") for h in hosts.split(","))]
    asking = {"socket_timeout": 1, "socket_connect_timeout": 1, "retry": given["retry"]}
    asking["password"] = given.pop("sentinel_password", None)
    given = {name: value for name, value in given.items() if name not in ("host", "port")}
    if given.pop("connection_class", None):
        given["ssl"] = True
    manager = redis.Sentinel(addresses, sentinel_kwargs=asking)
    return redis.SentinelConnectionPool(service, manager, **given)  # type: ignore[no-untyped-call]


class RedisClient:
    """Safe across threads and after fork. It connects on first use."""

    def __init__(self, dsn: str, clock: Clock | None = None) -> None:
        self.clock = clock
        self._pool, self.label = _open(dsn)
        self.redis: Any = redis.Redis(connection_pool=self._pool)

    @property
    def cli(self) -> str:
        """The start of a redis-cli command line for this server."""
        given = self._pool.connection_kwargs
        if "path" in given:
            return shlex.join(["redis-cli", "-s", given["path"]])
        return shlex.join(
            ["redis-cli", "-h", given.get("host", "PRIMARY"), "-p", str(given.get("port", 6379))]
        )

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> StoreError:
        message = re.split(r" script: \w{40}", redact(str(error)))[0].rstrip(".")
        if isinstance(error, redis.AuthenticationError):
            return UnreachableError(f"{self.label} refused the user or password. Check the DSN.")
        if isinstance(error, redis.ConnectionError | redis.TimeoutError | OSError):
            unreachable = UnreachableError if _LOGIN_REFUSED.search(message) else StoreDownError
            return unreachable(f"Cannot reach {self.label}: {message}. Check that it is up, and the DSN.")
        if isinstance(error, redis.exceptions.OutOfMemoryError):
            return StoreError(f"{self.label} is full. Drain or purge a queue, or raise maxmemory.")
        if isinstance(error, redis.exceptions.ReadOnlyError):
            self._pool.disconnect(inuse_connections=False)  # after a failover, the name leads somewhere new
            return StoreError(f"{self.label} is a read-only replica. Use the primary.")
        if isinstance(error, redis.exceptions.NoPermissionError) or _SCRIPT_DENIED.search(message):
            return StoreError(
                f"{self.label} refused: {message}. Looking takes the ACL {LOOKING_ACL}, "
                "and changing also +@write +@pubsub."
            )
        if isinstance(error, redis.exceptions.ClusterError | redis.exceptions.AskError) or _CLUSTER.search(
            message
        ):
            return StoreError(f"{self.label} {IS_CLUSTER}")
        if "unexpected symbol near '#'" in message:
            return StoreError(f"{self.label} is older than Redis 7. Upgrade it.")
        return StoreError(f"{self.label} refused: {message}.")

    def script(self, name: str, *arguments: Any) -> Any:
        digest, source = _SCRIPTS[name]
        now = self.clock() // 1000 if self.clock else ""
        with self.errors():
            connection = self._pool.get_connection()
            try:
                connection.send_command("EVALSHA", digest, 0, now, *arguments)
                return connection.read_response()
            except redis.exceptions.NoScriptError:
                connection.send_command("EVAL", source, 0, now, *arguments)
                return connection.read_response()
            except redis.exceptions.ReadOnlyError:
                connection.disconnect()
                raise
            finally:
                self._pool.release(connection)

    def now(self) -> int:
        if self.clock:
            return self.clock()
        with self.errors():
            seconds, micros = self.redis.time()
        return int(seconds * 1_000_000 + micros)

    def queue_names(self) -> list[str]:
        with self.errors():
            return sorted(name.decode(errors="replace") for name in self.redis.smembers("oseq:queues"))

    def close(self) -> None:
        self._pool.disconnect(inuse_connections=False)


class RedisWakeups:
    """A subscription that is dropped at the first error and made again later: polling covers the gap."""

    def __init__(self, client: RedisClient) -> None:
        self._redis = client.redis
        self._subscription: Any = None
        self._renew_at = 0.0

    def wait(self, wake_fd: int, timeout_s: float) -> None:
        if time.monotonic() > self._renew_at:
            self._subscribe()
            return  # the caller looks again, for what came while nothing listened
        events = select.poll()
        events.register(wake_fd, select.POLLIN)
        if self._subscription:
            events.register(self._subscription.connection._sock, select.POLLIN)
        events.poll(timeout_s * 1000)

    def _subscribe(self) -> None:
        self.close()
        self._renew_at = time.monotonic() + _RESUBSCRIBE_S
        self._subscription = self._redis.pubsub()
        with self._dropping_on_error():
            self._subscription.subscribe(_CHANNEL)

    def take(self) -> set[str]:
        hints = set()
        with self._dropping_on_error():
            for _ in range(1000):
                if not (self._subscription and self._subscription.connection.can_read()):
                    break
                kind, _, data = self._subscription.connection.read_response(push_request=True)
                hints.add(data.decode(errors="replace") if kind == b"message" else "")
        return hints

    @contextmanager
    def _dropping_on_error(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError):
            self.close()
            self._renew_at = time.monotonic() + 1

    def close(self) -> None:
        if self._subscription:
            with suppress(redis.RedisError, OSError):
                self._subscription.close()
            self._subscription = None
