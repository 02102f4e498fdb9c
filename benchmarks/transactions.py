"""What enqueueing inside the application's own transactions costs it, on a usual disk."""

from benchmarks import measures
from benchmarks.report import against
from benchmarks.trial import Trial

CALLERS = 16
CASES = {"commits": None}


def commits(system, n, beside):
    """Each caller commits a row of its own and, `beside` it, work or a plain insert."""
    with Trial(system, usual_disk=True, call="transaction", beside=beside, producers=CALLERS) as trial:
        for table in ("orders", "outbox"):
            trial.client.execute(f"create table {table} (id bigserial primary key, payload text)")
        return {"per_s": measures.produce(trial, "single", n)}


def run(args, report):
    for system in args.ours:
        if system.store == "postgres":
            n = args.n or 16_000
            plain = report.median("a plain insert", commits, system, n, "insert")["per_s"]
            ours = report.median(system.kind, commits, system, n, "work")["per_s"]
            row = {"Kind": system.kind, "Commits a second": ours, "With a plain insert": plain}
            report.add(
                f"{CALLERS} callers, each committing a row and work", row | against(ours / plain, 0.85)
            )
