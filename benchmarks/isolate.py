"""`isolate=True` beside Celery's prefork pool: jobs that do nothing, and jobs that keep a CPU busy."""

import os
import struct
from contextlib import suppress

import psutil

from benchmarks import measures
from benchmarks.catalog import CELERY, SEQCTL
from benchmarks.report import against
from benchmarks.trial import Trial

APP = "benchmarks.systems.seqctl_in_children:app"
CPUS = os.cpu_count()
CASES = {"short": None, "cpu": None}
SETTINGS = {"default": (3, 4), "best": (200, 128)}  # our concurrency, and Celery's prefetch multiplier
STEPS = 1_000_000  # about 50 ms


def drain(system, n, **spec):
    """The rate from the first handler's start to the last one's end."""
    with Trial(system, **spec) as trial:
        measures.enqueue(trial, "bulk", n)
        trial.analyze()
        if system is CELERY:
            worker = trial.start_role("work")
        else:
            worker = trial.start(SEQCTL, "worker", "--app", APP, "--concurrency", spec["concurrency"])
        trial.callback(_kill_children, worker.process)
        path = trial.directory / "times"
        trial.wait_until(lambda: path.exists() and path.stat().st_size >= 16 * n, "the jobs", interval=0.05)
        starts, ends = zip(*struct.iter_unpack("dd", path.read_bytes()), strict=True)
        return {"per_s": n / (max(ends) - min(starts))}


def _kill_children(process):
    """Celery's children outlive a worker that is killed."""
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


def short(args, report, system, celery):
    n = args.n or 20_000
    for name, (concurrency, prefetch) in SETTINGS.items():
        concurrency = args.concurrency or concurrency
        theirs = (
            celery
            and report.median(f"celery, short, {name}", drain, CELERY, n // 2, prefetch=prefetch)["per_s"]
        )
        label = f"{system.store}, short, concurrency {concurrency}"
        ours = report.median(label, drain, system, n, isolate=True, concurrency=concurrency)["per_s"]
        row = {"Store": system.store, "Settings of both": name, "Jobs a second": ours, "Celery": theirs}
        report.add("Jobs that do nothing, in child processes", row | against(theirs and ours / theirs, 3))


def cpu(args, report, system, celery):
    n, spec = args.n or 50 * CPUS, {"steps": STEPS, "concurrency": args.concurrency or CPUS + 1}
    theirs = celery and report.median("celery, cpu", drain, CELERY, n, steps=STEPS)["per_s"]
    ours, threads = (
        report.median(f"{system.store}, cpu, {isolate=}", drain, system, n, isolate=isolate, **spec)["per_s"]
        for isolate in (True, False)
    )
    row = {"Store": system.store, "Jobs a second": ours, "Celery": theirs, "In threads": threads}
    report.add(f"CPU-bound jobs on {CPUS} cores, against threads", row | against(ours / threads, 0.85 * CPUS))


def run(args, report):
    celery = args.wants(CELERY) or None
    for case in args.cases:
        for system in args.ours:
            if system.kind == "jobs":
                {"short": short, "cpu": cpu}[case](args, report, system, celery)
