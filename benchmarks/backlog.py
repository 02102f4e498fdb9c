"""What it costs to reach ready work behind a small and a large backlog of work that cannot run."""

import time

from benchmarks import measures
from benchmarks.report import against
from benchmarks.trial import Trial

SMALL, READY = 1000, 5000
HOUR_MS = 3_600_000

# case: {kind: how the backlog is enqueued}
CASES = {
    "same-queue": {"jobs": {}, "messages": {}},
    "other-queue": {"jobs": {"options": {"queue": "other"}}, "messages": {"name": "other"}},
    "delayed": {kind: {"options": {"delay_ms": HOUR_MS}} for kind in ("jobs", "messages")},
    "rate-limited": {"jobs": {"name": "rationed"}},
    "no-handler": {"jobs": {"name": "unhandled"}},
    "order-key": {"jobs": {"name": "stuck", "order_keys": 1}},
}


def behind(system, backlog, size, statistics, tuning):
    with Trial(system, **({"concurrency": 10} | tuning)) as trial:
        if statistics == "stale":
            measures.enqueue(trial, "bulk", 2)
            trial.analyze()
            if system.store == "postgres":
                trial.client.execute(f"alter table {system.work} set (autovacuum_enabled = false)")
        measures.enqueue(trial, "bulk", size, **backlog)
        measures.enqueue(trial, "bulk", READY)
        if statistics == "fresh":
            trial.analyze()
        began = time.monotonic()
        stuck_types = backlog.get("name") in ("stuck", "rationed")
        worker = trial.start_role("work", expect=READY, flags=["-q", "q0"], stuck_types=stuck_types)
        per_s = measures.handled_per_s(trial, READY)
        last_ms = (trial.marks("last")[0]["at"] - began) * 1000
        return {"per_s": per_s, "total_ms": last_ms, "peak_mb": worker.peak_mb}


def run(args, report):
    size = args.n or 1_000_000
    for system in args.ours:
        for case in args.cases:
            if (backlog := CASES[case].get(system.kind)) is None:
                continue
            for statistics in [None] if system.store == "redis" else ["fresh", "stale"]:
                label = f"{case} {system.store} {system.kind} {statistics or ''}"
                small, large = (
                    report.median(f"{label} {n}", behind, system, backlog, n, statistics, args.tuning)
                    for n in (SMALL, size)
                )
                row = {
                    "Backlog": case,
                    "Statistics": statistics,
                    "Items/s, small": small["per_s"],
                    "Items/s, large": large["per_s"],
                    **against(large["per_s"] / small["per_s"], 0.8),
                    "Launch to last ms, small": small["total_ms"],
                    "Launch to last ms, large": large["total_ms"],
                    "Peak MB": large["peak_mb"],
                }
                report.add(
                    f"{READY:,} ready behind {SMALL:,} and {size:,}: {system.store} {system.kind}", row
                )
