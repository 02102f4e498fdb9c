"""The app that the workers run. $SABOTAGE switches off one of the safeguards, to show that the checker notices."""

import asyncio
import os
import sqlite3
import time
from contextlib import contextmanager
from pathlib import Path

from seqctl import App, NonRetryableError, Rate
from seqctl.db import postgres, queries
from seqctl.jobs.source import JobSource
from seqctl.messages.source import MessageSource
from seqctl.work.context import attempt_of
from tests.chaos import full_file, ledger, shape

match os.environ.get("SABOTAGE"):
    case "fencing":
        for package, name in (("jobs", "delete"), ("messages", "delete")):
            table = "seqctl.jobs" if package == "jobs" else "seq.queue_messages"
            unfenced = f"delete from {table} where id = any(:ids) returning id::text"
            queries.load_queries(package, "postgres").texts[name] = unfenced
    case "key lock":
        queries.load_queries("jobs", "postgres").texts["lock_keys"] = "select 1"

postgres.REPLY_TIMEOUT_S = shape.SILENCE_TIMEOUT_S
sqlite3.connect = full_file.connector(Path.cwd())
book = ledger.Writer()
asked_at = {}


def recording(settle_and_claim):
    """A handler cannot see when its claim was sent, or whether the store took its answer."""

    def recorded(source, finished, wanted):
        with ledger.noting_stalls() as began:
            result = settle_and_claim(source, finished, wanted)
        asked_at.update(dict.fromkeys(result.claimed, began))
        refused = set(result.refused)
        answers = [
            (work, 0 if work in refused else ledger.OUTCOMES.index(work.outcome.kind))
            for work in finished
            if work.payload
        ]
        if answers:
            book.write(ledger.ANSWER, answers)
        return result

    return recorded


for source in (JobSource, MessageSource):
    source.settle_and_claim = recording(source.settle_and_claim)
    source.renew = ledger.noting_stalls()(source.renew)


@contextmanager
def recorded_run(work):
    attempt = attempt_of(work)
    book.write(ledger.START, [(attempt, 0)], asked_at.pop(attempt))
    returned = False
    try:
        yield work.payload["kind"]
        returned = True
    finally:
        book.write(ledger.END, [(attempt, returned)])


def wait_as_bait(work):
    """Stay running until the fault that wants a busy worker lets go."""
    name = f"bait-{work.payload['n']}"
    Path(f"{name}-in-{os.getpid()}").touch()
    while not (Path(f"{name}-free").exists() or Path(f"{name}-free-{os.getpid()}").exists()):
        time.sleep(0.01)


def plain(work):
    with recorded_run(work) as kind:
        if kind == "doomed":
            raise NonRetryableError("doomed")
        if work.payload["n"] % 20 == 0 and attempt_of(work).row.attempt == 1:
            raise ValueError("fails once")
        if kind == "bait":
            wait_as_bait(work)
        elif kind == "limited":
            time.sleep(0.02)
        return work.detach(f"outside-{work.payload['n']}") if kind == "detached" else None


async def awaited(work):
    with recorded_run(work):
        if work.payload["n"] % 100 == 0:
            await asyncio.sleep(0.05)


app = App()
retries = {"base_delay_ms": 10, "max_delay_ms": 50}
for handler in (plain, awaited):
    app.consumer(handler.__name__, visibility_ms=shape.LEASE_S * 1000, max_reads=20, **retries)(handler)
if os.environ.get("SEQ_DB_DSN"):
    app.job("plain", **retries)(plain)
    app.job("awaited", **retries)(awaited)
    app.job("limited", concurrency=shape.AT_ONCE, **retries)(plain)
    app.job("rated", rate=Rate(shape.RATE_MAX, shape.RATE_PER_S * 1000), **retries)(plain)
