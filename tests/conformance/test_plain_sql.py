"""The statements of a job's life run as they stand in their files, in each database's own client."""

import json
import re
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

from seqctl import App
from seqctl.db.queries import load_queries
from tests.support.programs import require

JOB = {
    "queue": "q",
    "type": "t",
    "priority": 0,
    "requires_network": 1,
    "delay": 0,
    "payload": "7",
}
UNSET = dict.fromkeys(("app", "hint", "notify_lock"))
CLAIM = {"network": 1, "run_at": 0, "id": 0, "count": 5}
RETRY = {"token": 1, "state": "ready", "attempts_used": 1, "delay": 0, "interruptions": 0}
VALUES = (
    JOB
    | UNSET
    | CLAIM
    | {"now": 1000, "lease": 30, "worker": "me", "process": "p", "outcome": "completed", "ids": "{1}"}
)
VALUES |= {"changes": json.dumps({"1": RETRY}), "tokens": json.dumps({"1": 3})}
LIFE = ["enqueue_plain", "claim", "settle", "claim", "delete_without_receipts"]


def life(dialect):
    """With the text of each named block in its place."""
    queries = load_queries("jobs", dialect)
    return [re.sub(r"\{(\w+)\}", lambda block: queries.text(block[1]), queries.texts[name]) for name in LIFE]


def prepare(dsn):
    with closing(App(dsn)) as app:
        app.stores.prepare()


def test_enqueue_claim_and_settle_can_be_pasted_into_psql(postgres_dsn):
    prepare(postgres_dsn)
    literals = {k: "null" if v is None else f"'{v}'" if isinstance(v, str) else v for k, v in VALUES.items()}
    psql = Path(require("initdb")).resolve().with_name("psql")
    script = "\n".join(life("postgres"))
    result = subprocess.run(
        [
            psql,
            "-XqAt",
            "-vON_ERROR_STOP=1",
            *(f"-v{name}={text}" for name, text in literals.items()),
            postgres_dsn,
        ],
        input=f"{script}\nselect count(*) from seqctl.jobs;",
        capture_output=True,
        text=True,
    )
    assert [line.split("|")[0] for line in result.stdout.splitlines()] == ["1"] * 5 + ["0"], result.stderr


def test_enqueue_claim_and_settle_run_as_they_are_in_sqlite(sqlite_dsn):
    prepare(sqlite_dsn)
    with closing(sqlite3.connect(sqlite_dsn.removeprefix("sqlite:///"))) as conn:
        assert [conn.execute(text, VALUES).fetchall()[0][0] for text in life("sqlite")] == ["1"] * 5
        assert conn.execute("select count(*) from seqctl_jobs").fetchall() == [(0,)]
