"""What each of the worker's hand-made parts is worth: the same drain with it and without it."""

from benchmarks import measures
from benchmarks.trial import Trial

# Each part is a function in systems/without.py, with the loads on which it should matter: (load, items, settings).
CASES = {
    "lingering": [
        ("concurrency 3", 10_000, {"concurrency": 3}),
        ("concurrency 10", 30_000, {"concurrency": 10}),
    ],
    "split_claims": [
        ("concurrency 300", 100_000, {"concurrency": 300}),
        ("concurrency 500", 100_000, {"concurrency": 500}),
        ("concurrency 2,000", 100_000, {}),
    ],
    "pipeline": [
        ("concurrency 3", 10_000, {"concurrency": 3}),
        ("concurrency 2,000", 100_000, {}),
    ],
    "thread_pool": [
        ("concurrency 3", 10_000, {"concurrency": 3, "handler": "threaded"}),
        ("concurrency 2,000", 100_000, {"handler": "threaded"}),
    ],
}


def drain(system, n, spec):
    with Trial(system, **spec) as trial:
        return measures.drain(trial, n)


def run(args, report):
    for system in args.ours:
        if (system.store, system.kind) != ("postgres", "jobs"):
            continue
        for part in args.cases:
            for load, n, spec in CASES[part]:
                label, n = f"{load}, {n} jobs, {spec.get('handler', 'plain')}", args.n or n
                ours = report.median(label, drain, system, n, spec)["per_s"]
                other = report.median(f"{label}, no {part}", drain, system, n, spec | {"without": part})[
                    "per_s"
                ]
                row = {"Part": part, "Load": load, "With it": ours, "Without": other, "Ratio": ours / other}
                report.add("Jobs a second from Postgres", row)
