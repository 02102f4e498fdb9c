"""seqctl beside the fastest other queues on each store."""

import sys

from benchmarks import measures
from benchmarks.catalog import BIN, PEERS, PROGRAMS, SEQCTL, System
from benchmarks.report import against
from benchmarks.trial import Trial

TYPER = System("typer", "sqlite", 0, "")
RIVALS = PEERS | {"typer": TYPER}


def drain(trial, n):
    if trial.system.store == "sqlite":
        trial.spec["handler"] = "threaded"  # a plain function, as huey's is
    return {"per_s": measures.drain(trial, n or trial.system.n)["per_s"]}


def drain_at_ten(trial, n):
    trial.spec |= trial.system.at_ten
    return drain(trial, n or trial.system.n // 5)


def bulk(trial, n):
    return {"per_s": measures.enqueue(trial, "bulk", n or trial.system.n)}


def single(trial, n):
    return {"per_s": measures.enqueue(trial, "single", n or 1000)}


def pickup(trial, _):
    return measures.pickup(trial)


def stats(trial, n):
    measures.enqueue(trial, "bulk", n or 1000)
    commands = {
        "seqctl": [SEQCTL, "queues", "stats"],
        "pgqueuer": [BIN / "pgq", "--pg-dsn", trial.dsn, "backlog"],
        "rq": [BIN / "rq", "info", "--url", trial.dsn],
    }
    return {"ms": measures.command_ms(trial, *commands[trial.system.name])}


def backoff(trial, _):
    command = [sys.executable, PROGRAMS / "empty_typer.py"] if trial.system is TYPER else [SEQCTL, "backoff"]
    return {"ms": measures.command_ms(trial, *command)}


# case: (measure, {store: {rival: how many times as fast seqctl aims to be}})
CASES = {
    "drain": (
        drain,
        {
            "postgres": {"pgqueuer": 3, "graphile": 1.25},
            "redis": {"bullmq": 4, "taskiq": 2, "rq": None},
            "sqlite": {"huey": 10},
        },
    ),
    "drain-10": (drain_at_ten, {"postgres": {"pgqueuer": 2}}),
    "bulk": (
        bulk,
        {"postgres": {"graphile": 2.5, "pgqueuer": 2.5}, "redis": {"bullmq": 2.5}, "sqlite": {"huey": 2.5}},
    ),
    "single": (single, {"postgres": {"pgqueuer": 1.5}, "redis": {"taskiq": 1.5}, "sqlite": {"huey": 1.5}}),
    "pickup": (
        pickup,
        {"postgres": {"graphile": 2, "pgqueuer": 2}, "redis": {"taskiq": 1 / 1.5}, "sqlite": {"huey": None}},
    ),
    "stats": (
        stats,
        {"postgres": {"pgqueuer": 1}, "redis": {"pgqueuer": 1, "rq": None}, "sqlite": {"pgqueuer": 1}},
    ),
    "backoff": (backoff, {"sqlite": {"typer": 1 / 1.3}}),
}


def run(args, report):
    def figures(case, system):
        def once():
            with Trial(system, **(args.tuning if system.kind else {})) as trial:
                return CASES[case][0](trial, args.n)

        label = " ".join(filter(None, [case, system.name, system.store, system.kind]))
        return report.median(label, once) if args.wants(system) else {}

    for case in args.cases:
        for system in args.ours[-1:] if case == "backoff" else args.ours:
            if not (targets := CASES[case][1].get("sqlite" if case == "backoff" else system.store)):
                continue
            ours = figures(case, system)
            place = {} if case == "backoff" else {"Store": system.store, "Kind": system.kind}
            rivals = {name: found for name in targets if (found := figures(case, RIVALS[name]))}
            for name, theirs in rivals.items() or [(None, {})]:
                for unit in ours or theirs:
                    row = {"Work": case, **place, "Unit": unit.replace("_", " "), "seqctl": ours.get(unit)}
                    row |= {"Against": name, "Theirs": theirs.get(unit)}
                    ratio = _times_as_fast(unit, ours[unit], theirs[unit]) if ours and theirs else None
                    report.add("Side by side", row | against(ratio, targets.get(name)))


def _times_as_fast(unit, ours, theirs):
    return ours / theirs if unit == "per_s" else theirs / ours
