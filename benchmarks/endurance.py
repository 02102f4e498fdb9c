"""Long runs: behind an old snapshot, over millions of items, with nothing to do, and in a crowd."""

import time
from pathlib import Path

import psycopg

from benchmarks import measures
from benchmarks.child import cpu_seconds
from benchmarks.report import against
from benchmarks.trial import Trial

CROWD = 32
CLEAN_S = 45  # without a snapshot the rate is steady, so a short stretch tells it
CHECKPOINTS = 5


def handled(trial):
    return sum(mark["count"] for mark in trial.marks("progress"))


def watch(trial, seconds):
    end = time.monotonic() + seconds
    trial.wait_until(lambda: time.monotonic() >= end, "the time to pass", interval=0.1)


def flow(trial, n, **spec):
    """Start a producer that stays a little ahead of a worker, and return the worker."""
    trial.start_role("steady", n=n)
    worker = trial.start_role("work", progress_every=1000, **spec)
    trial.wait_for_marks("first")
    return worker


def snapshot(system, args):
    def rate(held):
        with Trial(system, **args.tuning) as trial:
            if held:
                reader = trial.enter_context(psycopg.connect(trial.dsn))
                reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
                reader.execute("select count(*) from pg_class")
            flow(trial, 10**12)
            seconds = min(args.seconds or 600, 10**9 if held else CLEAN_S)
            watch(trial, seconds * 0.9)
            before = handled(trial)
            watch(trial, seconds * 0.1)
            return handled(trial) / seconds, (handled(trial) - before) / (seconds * 0.1)

    (clean, _), (held, at_end) = rate(False), rate(True)
    return {
        "Clean, items/s": clean,
        "Snapshot held": held,
        "In its last tenth": at_end,
        "Ratio": held / clean,
    }


def leaks(system, args):
    """One item in fifty fails for good."""
    n, found = max(args.n or 5_000_000, 1000 * CHECKPOINTS) // 1000 * 1000, {}
    with Trial(system, **args.tuning) as trial:
        worker = flow(trial, n, handler="one_in_fifty_fails").process
        for count in (n * step // CHECKPOINTS for step in range(1, CHECKPOINTS + 1)):
            trial.wait_until(lambda count=count: handled(trial) >= count, f"{count:,} items", interval=0.1)
            log = Path(f"{trial.file}-wal")
            found |= {
                f"MB@{count}": worker.memory_info().rss / 1e6,
                f"Threads@{count}": worker.num_threads(),
                f"File descriptors@{count}": worker.num_fds(),
                f"SQLite log MB@{count}": log.stat().st_size / 1e6 if system.store == "sqlite" else None,
            }
    return found


def idle(system, args):
    with Trial(system, **args.tuning) as trial:
        measures.enqueue(trial, "single", 2)
        worker = trial.start_role("work")
        trial.wait_until(trial.is_drained, "the worker to start")
        watch(trial, 2)
        seconds, before = args.seconds or 60, cpu_seconds([worker.process])
        watch(trial, seconds)
        return {"% of a core": (cpu_seconds([worker.process]) - before) / seconds * 100}


def crowd(system, args):
    n = args.n or 500_000
    others = "select count(*) - 1 from pg_stat_activity where datname = current_database() and usesysid > 0"
    with Trial(system, **({"concurrency": 100} | args.tuning)) as trial:
        log_start, connections = trial.server.log_path.stat().st_size, []
        measures.enqueue(trial, "bulk", n)
        trial.analyze()
        measures.start_workers(trial, CROWD)

        def drained():
            connections.append(trial.query(others))
            return trial.is_drained()

        trial.wait_until(drained, "the store to empty", interval=0.1)
        return {
            "Items/s": n / (time.monotonic() - min(mark["at"] for mark in trial.marks("first"))),
            "Most connections per worker": max(connections) / CROWD,
            "Deadlocks": trial.server.log_path.read_bytes()[log_start:].count(b"deadlock detected"),
        }


# case: (measure, title, whether it is for Postgres only)
CASES = {
    "snapshot": (snapshot, "With an old snapshot held open", True),
    "leaks": (leaks, "A worker's resources as items pass (target: they level off)", False),
    "idle": (idle, "An idle worker (target: under 1%)", False),
    "crowd": (crowd, f"{CROWD} workers on one Postgres", True),
}


def run(args, report):
    for case in args.cases:
        measure, title, postgres_only = CASES[case]
        for system in args.ours:
            if postgres_only and system.store != "postgres":
                continue
            rows = {}  # a figure named "name@count" goes in the row for that many items
            for key, value in report.median(
                f"{case} {system.store} {system.kind}", measure, system, args
            ).items():
                name, _, count = key.partition("@")
                rows.setdefault(count, {"After": int(count)} if count else {})[name] = value
            for row in rows.values():
                verdict = against(row["Ratio"], 0.5) if "Ratio" in row else {}
                report.add(title, {"Store": system.store, "Kind": system.kind, **row, **verdict})
