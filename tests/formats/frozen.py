"""Loading a store that a released version wrote."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg

V1 = Path(__file__).with_name("v1")


def load(request, folder, name):
    """Returns the arguments for `App` that name the store."""
    dsn = request.getfixturevalue(f"{name}_dsn")
    if name == "redis":
        for line in (folder / "redis.jsonl").read_text().splitlines():
            request.getfixturevalue("redis_server").call(*json.loads(line))
        return {"backend": "redis", "redis_dsn": dsn}
    script = (folder / f"{name}.sql").read_text()
    if name == "postgres":
        with psycopg.connect(dsn) as connection:
            connection.execute(script)
    else:
        with closing(sqlite3.connect(dsn.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    return {"db_dsn": dsn}
