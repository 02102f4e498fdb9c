"""The commands of an incident, on a store full of dead letters or failed jobs."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from benchmarks import measures
from benchmarks.catalog import BIN, PEERS
from benchmarks.report import against
from benchmarks.trial import Trial
from tests.support.waiting import wait_for

CASES = ["import", "list", "show", "why", "causes", "export", "status-given-up", "requeue", "stats", "status"]
MOVERS = ["import", "export", "requeue"]
ERRORS = ["HTTP 503 from https://example.com/hook/{}", "HTTP 410 for order {}", "timed out after {} ms"]
WHEN = "2025-01-01T00:00:00Z"
OLDEST_WRITE = """
    select coalesce(extract(epoch from max(clock_timestamp() - xact_start)), 0)::float
    from pg_stat_activity where datname = current_database() and backend_xid is not null
"""


def given_up(kind, number):
    error = ERRORS[number % len(ERRORS)].format(number)
    record = {"id": str(number + 1), "queue": "q0", "payload": {"i": number, "pad": "x" * 80}}
    if kind == "messages":
        return record | {"read_count": 5, "reason": error, "created_at": WHEN, "dead_at": WHEN}
    job = {"type": "t0", "state": "failed", "attempts": 5, "run_at": WHEN, "external_id": None}
    return record | job | {"last_error": error}


def _got_write_lock(sqlite):
    with suppress(sqlite3.OperationalError):
        return sqlite.executescript("begin immediate; commit")


def longest_hold_ms(trial, finished):
    """The oldest write transaction seen on Postgres; the longest wait for Redis, or for SQLite's lock."""
    longest = 0.0
    with closing(trial.connect_sqlite()) as sqlite:
        sqlite.execute("pragma busy_timeout = 0")  # its own waiting would oversleep
        while not finished.wait(0.01):
            began = time.monotonic()
            if trial.system.store == "postgres":
                longest = max(longest, trial.query(OLDEST_WRITE))
                continue
            if trial.system.store == "redis":
                trial.client.ping()
            else:
                wait_for(lambda: _got_write_lock(sqlite), interval=0.001)
            longest = max(longest, time.monotonic() - began)
    return longest * 1000


def incident(system, n, cases):
    """Run the commands in order on one store. Import and requeue always run, as the rest builds on them."""
    noun, requeue = ("jobs", "retry") if system.kind == "jobs" else ("dead", "requeue")
    found = {}
    with Trial(system) as trial, ThreadPoolExecutor(1) as pool:

        def step(case, *arguments):
            if case not in (*cases, "import", "requeue"):
                return
            finished = threading.Event()
            hold = pool.submit(longest_hold_ms, trial, finished) if case in MOVERS else None
            try:
                command = trial.seqctl(*arguments)
            finally:
                finished.set()
            found[f"{case} ms"], found[f"{case} mb"] = command.seconds * 1000, command.peak_mb
            found[f"{case} hold"] = hold and hold.result()

        step(
            "import",
            noun,
            "import",
            measures.write_lines(trial, (given_up(system.kind, i) for i in range(n))),
        )
        trial.analyze()
        [item] = measures.listing(trial, noun, "list", "--limit", 1)
        step("list", noun, "list")
        step("show", noun, "show", item["id"])
        if system.kind == "jobs":
            step("why", noun, "why", item["id"])
        step("causes", noun, "causes")
        step("export", noun, "export", "--all", "-o", "export.jsonl")
        step("status-given-up", "status")
        step("requeue", noun, requeue, "--all", "--yes")
        trial.analyze()
        step("stats", "queues", "stats")
        step("status", "status")

        if (depth := sum(row["depth"] for row in measures.listing(trial, "queues", "stats"))) != n:
            raise RuntimeError(f"{n:,} items were requeued, and {depth:,} are waiting")
        began = time.monotonic()
        trial.unfinished()
        found["count ms"] = (time.monotonic() - began) * 1000
    return found


def pgq_requeue(n):
    n = min(n, 50_000)  # it takes ids as arguments
    with Trial(PEERS["pgqueuer"]) as trial:
        measures.enqueue(trial, "bulk", n)
        ids = [row[0] for row in trial.client.execute("update pgqueuer set status = 'failed' returning id")]
        seconds = trial.start(BIN / "pgq", "--pg-dsn", trial.dsn, "requeue", *ids).wait().seconds
        if trial.query("select count(*) from pgqueuer where status = 'queued'") != n:
            raise RuntimeError("pgq requeue left jobs behind")
    return {"per_s": n / seconds}


def rq_requeue(n):
    n = min(n, 10_000)  # each must first fail in its worker
    with Trial(PEERS["rq"]) as trial:
        measures.enqueue(trial, "bulk", n)
        trial.start_role("work", fail=True).wait()
        trial.expect_stored(0)
        seconds = (
            trial.start(BIN / "rq", "requeue", "--url", trial.dsn, "--queue=default", "--all").wait().seconds
        )
        trial.expect_stored(n)
    return {"per_s": n / seconds}


def run(args, report):
    sizes = [args.n] if args.n else [100_000, 1_000_000]
    fastest = None
    if set(args.cases) & set(MOVERS):
        for name, measure in ("pgqueuer", pgq_requeue), ("rq", rq_requeue):
            if args.wants(PEERS[name]):
                per_s = report.median(f"requeue {name}", measure, sizes[0])["per_s"]
                report.add("Other queues' requeue commands", {"System": name, "Items/s": per_s})
                fastest = max(fastest or 0, per_s)

    for system in filter(args.wants, args.ours):
        for n in sizes:
            title = f"{system.store} {system.kind}, {n:,} items"
            found = report.median(title, incident, system, n, args.cases)
            for case in (case for case in args.cases if f"{case} ms" in found):
                ms = found[f"{case} ms"]
                row = {"Command": case, "ms": ms, "Peak MB": found[f"{case} mb"]}
                if case in MOVERS:
                    row |= {"Items/s": n / ms * 1000, "Longest hold ms": found[f"{case} hold"]}
                    row |= against(fastest and n / ms * 1000 / fastest, 2)
                elif case in ("stats", "status") and system.store != "redis":
                    row |= {"Bare count ms": found["count ms"], **against(found["count ms"] / ms, 1 / 3)}
                report.add(f"{title} (targets: under 100 MB, no hold over 100 ms)", row)
