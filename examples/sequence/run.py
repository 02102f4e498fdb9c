"""Run the engine until every row is finished, and print what arrived."""

import argparse
import os
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing
from uuid import uuid4

import psycopg
from engine import TABLES, app, record_signal, start_run
from outside import Outside

UNFINISHED = """select (select count(*) from runs where status = 'running')
    + (select count(*) from signals where processed_at is null)
    + (select count(*) from deliveries where status = 'pending')"""


def connect(dsn):
    is_sqlite = dsn.startswith("sqlite:///")
    return sqlite3.connect(dsn.removeprefix("sqlite:///"), 30) if is_sqlite else psycopg.connect(dsn)


def fill(dsn, count):
    """Make the tables, and `count` emails, texts and signals. Each signal leads to a webhook."""
    app.stores.prepare()
    with closing(connect(dsn)) as conn, conn:
        for table in TABLES:
            conn.execute(table)
        for n in range(count):
            start_run(conn, uuid4().hex, "email", f"user{n}@example.test")
            start_run(conn, uuid4().hex, "sms", f"+1555{n:07}")
            record_signal(conn, uuid4().hex, '{"type": "replied"}')


def unfinished(dsn):
    with closing(connect(dsn)) as conn:
        return conn.execute(UNFINISHED).fetchone()[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many of each to send (100)")
    parser.add_argument("--db", help="a scratch database (a temporary SQLite file)")
    parser.add_argument("--redis", help="a scratch Redis for the messages (they stay in the database)")
    given = parser.parse_args()
    # Never the store that this shell names: real messages have no rows here, and would be deleted as stale.
    for name in [name for name in os.environ if name.startswith("SEQ_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder, Outside() as outside, closing(app):
        os.environ.update(outside.environment)
        dsn = given.db or f"sqlite:///{folder}/engine.db"
        app.configure(db_dsn=dsn, backend=given.redis and "redis", redis_dsn=given.redis, config=os.devnull)
        fill(dsn, given.count)
        app.run(drain=True)
        if unfinished(dsn):  # Redis can hand out a message before its row is committed, so sweep once more
            app.run(drain=True, schedule="webhooks")
            app.run(drain=True)
        for kind, count in sorted(Counter(kind for kind, _ in outside.received.elements()).items()):
            print(f"{kind}: {count} received")
        print(f"unfinished rows: {unfinished(dsn)}")


if __name__ == "__main__":
    main()
