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
from seqctl.schedules.source import ScheduleSource
from seqctl.work.context import attempt_of
from tests.chaos import full_file, ledger, old_rules, shape

match os.environ.get("SABOTAGE"):
    case "fencing":
        for package, name in (("jobs", "delete"), ("messages", "delete")):
            table = "seqctl.jobs" if package == "jobs" else "seq.queue_messages"
            unfenced = f"delete from {table} where id = any(:ids) returning id::text"
            queries.load_queries(package, "postgres").texts[name] = unfenced
    case "key lock":
        texts = queries.load_queries("jobs", "postgres").texts
        # Maintenance would otherwise free the keys that this strands.
        texts["lock_keys"], texts["waiting_keys"] = "select 1", "select 1 where false"
    case "old rules":
        old_rules.apply()

postgres.REPLY_TIMEOUT_S = shape.SILENCE_TIMEOUT_S
sqlite3.connect = full_file.connector(Path.cwd())
NAME, VERSION = os.environ["CHAOS_APP"], os.environ["CHAOS_VERSION"]
WORKER = os.environ.setdefault("CHAOS_WORKER", str(os.getpid()))  # which its child processes inherit
book = ledger.Writer(WORKER)


def note_answers(finished, refused):
    refused = set(refused)
    answers = [(a, 0 if a in refused else ledger.OUTCOMES.index(a.outcome.kind)) for a in finished]
    book.write(ledger.ANSWER, answers)


def record(source):
    """A handler cannot see when its claim was sent, or whether the store took its answer."""
    settle_and_claim, end_overruns = source.settle_and_claim, source.end_overruns

    def recorded_poll(self, finished, wanted):
        with ledger.noting_stalls() as began:
            result = settle_and_claim(self, finished, wanted)
        book.write(ledger.ASKED, [(attempt, 0) for attempt in result.claimed], began)
        note_answers(finished, result.refused)
        return result

    def recorded_end(self, attempts):
        with ledger.noting_stalls():
            refused = end_overruns(self, attempts)
        note_answers(attempts, refused)
        return refused

    source.settle_and_claim, source.end_overruns = recorded_poll, recorded_end
    source.renew = ledger.noting_stalls()(source.renew)


def record_ticks(settle_and_claim):
    def recorded(self, finished, wanted):
        with ledger.noting_stalls():
            result = settle_and_claim(self, finished, wanted)
        for tick in finished:
            if tick.outcome.kind == "completed" and tick not in result.refused:
                ledger.write_tick(NAME, tick.row.planned_at / 1e6)
        return result

    return recorded


record(JobSource)
record(MessageSource)
ScheduleSource.settle_and_claim = record_ticks(ScheduleSource.settle_and_claim)


@contextmanager
def recorded_run(work):
    attempt = attempt_of(work)
    book.write(ledger.START, [(attempt, 0)])
    returned = False
    try:
        yield work.payload["kind"]
        returned = True
    finally:
        book.write(ledger.END, [(attempt, returned)])


def wait_as_bait(work):
    """Stay running until the fault that wants a busy worker lets go."""
    name = f"bait-{work.payload['n']}"
    Path(f"{name}-in-{WORKER}").touch()
    while not (Path(f"{name}-free").exists() or Path(f"{name}-free-{WORKER}").exists()):
        time.sleep(0.01)


def plain(work):
    with recorded_run(work) as kind:
        if kind == "doomed":
            raise NonRetryableError("doomed")
        if work.payload["n"] % 20 == 0 and attempt_of(work).row.attempt == 1:
            raise ValueError("fails once")
        if kind == "bait":
            wait_as_bait(work)
        elif kind in ("limited", "moving"):
            time.sleep(0.02)
        return work.detach(f"outside-{work.payload['n']}") if kind == "detached" else None


async def awaited(work):
    with recorded_run(work):
        if work.payload["n"] % 100 == 0:
            await asyncio.sleep(0.05)


def slow(work):
    """Its first attempt overruns its timeout, and then either finishes the work or fails."""
    with recorded_run(work) as kind:
        if attempt_of(work).row.attempt == 1:
            time.sleep(shape.OVERRUN_S)
            if kind == "slow and failing":
                raise ValueError("fails late")


def declare_shop(app, has_database):
    times = shape.LOOSER if VERSION == shape.NEW else 1
    of_messages = {"visibility_ms": shape.LEASE_S * 1000, "max_reads": 20, **RETRIES}
    for handler in (plain, awaited):
        app.consumer(handler.__name__, **of_messages)(handler)
    app.consumer("slow", timeout_ms=shape.TIMEOUT_S * 1000, **of_messages)(slow)
    if has_database:
        app.job("plain", **RETRIES)(plain)
        app.job("awaited", **RETRIES)(awaited)
        app.job("slow", timeout_ms=shape.TIMEOUT_S * 1000, **RETRIES)(slow)
        app.job("moving", queue=VERSION, **RETRIES)(plain)
        app.job("limited", concurrency=shape.AT_ONCE * times, **RETRIES)(plain)
        app.job("rated", rate=Rate(shape.RATE_MAX * times, shape.RATE_PER_S * 1000), **RETRIES)(plain)


RETRIES = {"base_delay_ms": 10, "max_delay_ms": 50}
app = App(name=old_rules.name_of(NAME))
if NAME == shape.SHOP:
    declare_shop(app, bool(os.environ.get("SEQ_DB_DSN")))
else:
    app.job("plain", queue=shape.BILLING, **RETRIES)(plain)
if os.environ.get("SEQ_DB_DSN"):
    app.schedule("pulse", every_ms=shape.PERIOD_S[VERSION] * 1000)(lambda: None)
