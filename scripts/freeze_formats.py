"""Saves a populated store of each format to tests/formats/VERSION. Run it once, when a schema is released."""

import json
import os
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from seqctl import App, NonRetryableError, Rate
from seqctl.db.schema import VERSION
from seqctl.records import Scope
from seqctl.testing import Harness
from tests.formats.contents import FROZEN_AT, contents
from tests.support.programs import require
from tests.support.servers import Postgres, Redis

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "formats" / f"v{VERSION}"


def handle(work):
    if work.payload == "detach":
        return work.detach("upload-1")
    raise (NonRetryableError if work.payload == "refuse" else ConnectionError)("HTTP 503 from Zoë's server")


# Keeps the checkout's path out of tracebacks.
handle.__code__ = handle.__code__.replace(co_filename="tasks.py")


def populate(name, *, jobs=True, **store):
    app = App()
    app.consumer("mail", jitter=False)(handle)
    if jobs:
        app.job("task", jitter=False, concurrency=5, rate=Rate(100, 1000))(handle)
        app.schedule("nightly", cron="0 3 * * *")(print)
    with Harness(app, **store) as harness:
        harness.clock.advance((FROZEN_AT - harness.clock()) / 1000)
        app.send_many("mail", ["refuse", "retry"])
        if jobs:
            app.enqueue_many("task", ["refuse", "detach"])
            app.enqueue_many("task", ["retry", "second"], order_key="k")
        harness.run()
        app.send("mail", {"name": "Zoë", "n": [1, 2.5, None]}, delay_ms=60_000)
        if jobs:
            app.enqueue("task", {"nul": "\0"}, priority=3, ttl_ms=10**9, dedupe_key="d", max_attempts=2)
        for store in [app.driver.dead, *([app.stores.jobs] if jobs else [])]:
            failed = next(store.scan(Scope(state="failed")))
            store.restore({record.origin("elsewhere"): record for record in failed})
        app.stores.pause("mail", None, "frozen")
        (FOLDER / f"{name}.contents.json").write_text(json.dumps(contents(app), indent=1) + "\n")


def dump_redis(client):
    read = {
        "hash": lambda key: ["hset", key, *(part for pair in client.hgetall(key).items() for part in pair)],
        "list": lambda key: ["rpush", key, *client.lrange(key, 0, -1)],
        "set": lambda key: ["sadd", key, *client.smembers(key)],
        "string": lambda key: ["set", key, client.get(key)],
        "zset": lambda key: [
            "zadd",
            key,
            *(p for pair in client.zrange(key, 0, -1, withscores=True) for p in pair[::-1]),
        ],
    }
    return "".join(json.dumps(read[client.type(key)](key)) + "\n" for key in sorted(client.keys()))


if __name__ == "__main__":
    os.environ["SEQ_APP"] = "tasks:app"  # schedules record their owner, which would otherwise be a path
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        populate("sqlite", db_dsn=f"sqlite:///{scratch}/store.db")
        with closing(sqlite3.connect(f"{scratch}/store.db")) as file:
            (FOLDER / "sqlite.sql").write_text("\n".join(file.iterdump()) + "\n")
    with Postgres() as postgres:
        populate("postgres", db_dsn=postgres.dsn)
        dump = subprocess.check_output(
            [require("pg_dump"), "--inserts", "--no-owner", postgres.dsn], text=True
        )
        lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\", "SET "))]
        (FOLDER / "postgres.sql").write_text("\n".join(lines) + "\n")
    with Redis() as redis:
        populate("redis", jobs=False, backend="redis", redis_dsn=redis.dsn)
        (FOLDER / "redis.jsonl").write_text(dump_redis(redis.client()))
