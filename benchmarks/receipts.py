"""What receipts cost: in the speed of a drain, in the time of a lookup as they pile up, and on disk."""

import random
import statistics
import time
from contextlib import closing

from benchmarks import measures
from benchmarks.report import against
from benchmarks.trial import Trial
from seqctl import App

CASES = ("drain", "lookup", "disk")
SMALL, ROUND, LOOKUPS = 1000, 1_000_000, 2000
DEFAULT_SLOTS = 3
SIZE = {
    "postgres": "select pg_total_relation_size('seqctl.receipts')",
    "sqlite": "select page_count * page_size from pragma_page_count, pragma_page_size",  # the whole file
}


def drain(system, n, spec):
    with Trial(system, **spec) as trial:
        return measures.drain(trial, n)


def with_and_without(system, args, report):
    """The runs alternate, so that a machine that slows down weighs on both alike."""
    for label, tuning, n in (("best", {}, 200_000), ("default", {"concurrency": DEFAULT_SLOTS}, 50_000)):
        rates = {False: [], True: []}
        for run in range(args.runs):
            for receipts in (False, True) if run % 2 else (True, False):
                spec = tuning | args.tuning | {"policy": {"receipts": receipts}}
                rates[receipts].append(drain(system, args.n or n, spec)["per_s"])
        off, on = (statistics.median(rates[receipts]) for receipts in (False, True))
        row = {"Store": system.store, "Settings": label, "Without, jobs/s": off, "With, jobs/s": on}
        report.add("A drain with and without receipts", row | against(on / off, 0.9))


def finish(trial, n):
    measures.produce(trial, "bulk", n)
    trial.start_role("work", flags=["--drain"]).wait()


def median_ms(call, arguments):
    times = []
    for argument in arguments:
        began = time.perf_counter()
        call(argument)
        times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times)


def lookups(system, n):
    with Trial(system) as trial, closing(App(trial.dsn)) as app:
        finish(trial, n)
        ids = [str(random.randint(1, n)) for _ in range(LOOKUPS)]
        if any(app.get(id).state != "completed" for id in ids[:100]):
            raise RuntimeError("A job has no receipt")
        figures = {"app.get": median_ms(app.get, ids)}
        for name, *rest in (["status"], ["history"], ["jobs show", ids[0]]):
            figures[name] = median_ms(lambda words: trial.seqctl(*words), [[*name.split(), *rest]] * 5)
        return figures


def as_they_pile_up(system, args, report):
    size = args.n or ROUND
    small, large = (report.median(f"lookup {system.store} {n}", lookups, system, n) for n in (SMALL, size))
    for name in small:
        row = {"Store": system.store, "Read": name, "ms, small": small[name], "ms, large": large[name]}
        report.add(f"With {SMALL:,} and {size:,} receipts", row | against(small[name] / large[name], 1 / 1.5))


def on_disk(system, args, report):
    """One worker stays up throughout. Postgres reuses the space of dropped receipts after its next autovacuum."""
    total, done = args.n or 10 * ROUND, 0
    with Trial(system) as trial:
        trial.start_role("work")
        while done < total:
            measures.produce(trial, "bulk", step := min(ROUND, total - done))
            trial.wait_until(trial.is_drained, "the store to empty", interval=0.5)
            done += step
            table = "seqctl.receipts" if system.store == "postgres" else "seqctl_receipts"
            row = {
                "Jobs finished": done,
                "Receipts": trial.query(f"select max(number) - min(number) from {table}"),
            }
            report.add(f"Disk: {system.store}", row | {"MB": trial.query(SIZE[system.store]) / 1e6})


def run(args, report):
    cases = {"drain": with_and_without, "lookup": as_they_pile_up, "disk": on_disk}
    for case in args.cases:
        for system in args.ours:
            if system.kind == "jobs":
                cases[case](system, args, report)
