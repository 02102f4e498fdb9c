"""Work that is not a no-op, each as a ratio to seqctl's own plain drain on the same store."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks import measures
from benchmarks.catalog import APP, seqctl_on
from benchmarks.report import against
from benchmarks.trial import Trial

PAYLOAD = {"pad": "x" * 90}
DAY_US = 86_400_000_000
SWEEP_LIMIT = 50_000  # all that one pass looks at


def drain(trial, n):
    shape = {name: trial.spec[name] for name in ("workers", "attempts") if name in trial.spec}
    return measures.drain(trial, n, **shape)


def shaped(trial, n):
    """A drain of jobs whose type and priority are SQL expressions of their number, i."""
    spec, now = trial.spec, time.time_ns() // 1000

    def add(count, priority, run_at):
        trial.client.execute(
            f"insert into {trial.system.work} (queue, type, priority, run_at, created_at, state, payload)"
            f" with recursive s(i) as (select 0 union all select i + 1 from s where i + 1 < {count})"
            f" select 'q0', 't' || ({spec.get('type', 0)}), {priority}, {run_at}, {now}, 'ready',"
            f" '{json.dumps({'t': 0, **PAYLOAD})}' from s"
        )

    if delayed := spec.get("delayed"):
        add(delayed, "1000000 + i", now + DAY_US)
    add(n, spec.get("priority", 0), now + spec.get("delay_us", 0))
    trial.analyze()
    trial.start_role("work", expect=n)
    return {"per_s": measures.handled_per_s(trial, n)}


def one_by_one(trial, n):
    return {"per_s": measures.enqueue(trial, "single", n, producers=trial.spec.get("producers", 1))}


def _rate_of(command, n):
    return {"per_s": n / command.seconds, "peak_mb": command.peak_mb}


def from_file(trial, n):
    path = measures.write_lines(trial, ({"i": i, **PAYLOAD} for i in range(n)))
    arguments = ["jobs", "add", "t0"] if trial.system.kind == "jobs" else ["queues", "send", "q0"]
    command = trial.seqctl(*arguments, "--file", path)
    trial.expect_stored(n)
    return _rate_of(command, n)


def move(trial, n):
    measures.enqueue(trial, "bulk", n)
    with Trial(seqctl_on("postgres" if trial.system.store == "redis" else "redis", "messages")) as target:
        command = trial.seqctl("queues", "move", "q0", "--to", target.dsn, "--yes")
        target.expect_stored(n)
    trial.expect_stored(0)
    return _rate_of(command, n)


def sweep(trial, n):
    """Passes over a table of n rows, until each has its message."""
    trial.client.execute("create table invoices (id bigint primary key)")
    numbers = f"with recursive s(i) as (select 1 union all select i + 1 from s where i < {n}) select i from s"
    trial.client.execute(f"insert into invoices {numbers}")
    trial.env["SEQ_APP"] = APP
    passes = [
        trial.seqctl("schedules", "run", "invoices", sweep=SWEEP_LIMIT) for _ in range(0, n, SWEEP_LIMIT)
    ]
    trial.expect_stored(n)
    return {"per_s": n / sum(one.seconds for one in passes), "peak_mb": max(one.peak_mb for one in passes)}


@dataclass(frozen=True)
class Case:
    spec: dict = field(default_factory=dict)
    measure: Callable = drain
    kind: str | None = None
    stores: tuple = ("postgres", "redis", "sqlite")
    most: int = 10**9  # caps n where the full size would take hours or fill the disk
    target: float | None = None
    ideal_per_s: float | None = None  # what the ratio is to, if not the plain drain


SERVERS, DATABASES = ("postgres", "redis"), ("postgres", "sqlite")
RETRY_AT_ONCE = {"base_delay_ms": 1, "max_delay_ms": 1}
CASES = {
    "plain": Case(),
    "def": Case({"handler": "threaded"}, target=0.8),
    "dataclass": Case({"handler": "typed"}, kind="jobs"),
    "10kb": Case({"size": 10_000}, most=20_000),
    "500kb": Case({"size": 500_000, "concurrency": 20}, most=1000),
    "listener": Case({"listener": True}, kind="jobs"),
    "order-keys": Case({"order_keys": 10_000}, kind="jobs", target=1 / 3),
    "hot-key": Case({"order_keys": 1}, kind="jobs", most=10_000),
    "priorities": Case({"priorities": 10}, kind="jobs"),
    "types": Case({"types": 100}, kind="jobs"),
    "distinct-priorities": Case({"priority": "1 + i"}, shaped, kind="jobs"),
    "negative-priorities": Case({"priority": "-1 - i"}, shaped, kind="jobs"),
    "delayed-priorities": Case({"delayed": 100_000}, shaped, kind="jobs", target=0.5),
    "priorities-come-due": Case({"priority": "1 + i", "delay_us": 1}, shaped, kind="jobs"),
    "busy-types": Case({"types": 200, "type": "i % 200"}, shaped, kind="jobs", target=0.5),
    "busy-types-in-runs": Case({"types": 200, "type": "i / 50 % 200"}, shaped, kind="jobs", target=0.5),
    "busy-types-ranked": Case({"types": 200, "type": "i % 200", "priority": "i % 3"}, shaped, kind="jobs"),
    "idle-types": Case({"types": 201}, shaped, kind="jobs"),
    "queues": Case({"queues": 50, "concurrency": 20}),
    "limits": Case({"types": 10, "limited": True}, kind="jobs"),
    "fail-once": Case({"handler": "failing_once", "attempts": 2, "policy": RETRY_AT_ONCE}),
    "pgbouncer": Case({"pooled": True}, stores=("postgres",)),
    "wait-50ms": Case({"handler": "waiting", "concurrency": 1000}, target=0.85, ideal_per_s=20_000),
    "workers-2": Case({"workers": 2}),
    "workers-8": Case({"workers": 8}),
    "delay-1ms": Case({"delay_ms": 1}, stores=SERVERS),
    "delay-5ms": Case({"delay_ms": 5}, stores=SERVERS),
    "enqueue": Case({}, one_by_one, most=10_000),
    "producers-16": Case({"producers": 16}, one_by_one, most=32_000),
    "aenqueue": Case({"call": "async"}, one_by_one, most=10_000),
    "transaction": Case({"call": "transaction"}, one_by_one, stores=DATABASES, most=10_000),
    "file": Case({}, from_file),
    "move": Case({}, move, kind="messages"),
    "sweep": Case({}, sweep, kind="messages", stores=DATABASES),
}


def run(args, report):
    def once(system, case, n, **spec):
        with Trial(system, **(spec | case.spec | args.tuning)) as trial:
            return case.measure(trial, min(n, case.most))

    for system in args.ours:
        n, place = args.n or system.n, f"{system.store} {system.kind}"
        plain = report.median(f"plain {place}", once, system, CASES["plain"], n)
        for name in args.cases:
            case = CASES[name]
            if system.store not in case.stores or case.kind not in (None, system.kind):
                continue
            found = report.median(f"{name} {place}", once, system, case, n)
            if case.measure is drain and system.store in SERVERS and "round_trips" not in found:
                # Counted in a run of its own, because the proxy that counts also slows.
                found["round_trips"] = once(system, case, min(n, 50_000), delay_ms=0)["round_trips"]
            cpu = found.get("store_cpu_us")
            row = {
                "Case": name,
                "n": min(n, case.most),
                "Items/s": found["per_s"],
                **against(found["per_s"] / (case.ideal_per_s or plain["per_s"]), case.target),
                "Round trips per item": found.get("round_trips"),
                "Store CPU µs per item": cpu,
                "Items/s per store core": 1e6 / cpu if cpu else None,
                "Peak MB": found.get("peak_mb"),
            }
            report.add(f"Against the plain drain: {place}", row)
