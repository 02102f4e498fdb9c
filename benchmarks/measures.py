"""The timed steps that the suites share. Each works in a Trial."""

import json
import statistics
import time

PICKUPS, WARM_UP = 200, 20


def produce(trial, role, n, **spec):
    """Run producers in the role "bulk" or "single" for n items in all, and return the rate a second."""
    producers = (trial.spec | spec).get("producers", 1)
    each = max(2, n // producers)
    trial.clear_marks()
    for child in [trial.start_role(role, n=each, **spec) for _ in range(producers)]:
        child.wait()
    trial.enqueued += each * producers
    marks = trial.marks("produced")
    seconds = max(mark["at"] for mark in marks) - min(mark["began"] for mark in marks)
    return (each - 1) * producers / seconds


def enqueue(trial, role, n, **spec):
    """Like `produce`, and check that the store holds them all."""
    per_s = produce(trial, role, n, **spec)
    trial.expect_stored(trial.enqueued)
    return per_s


def start_workers(trial, count, **spec):
    """Several workers wait behind a pause until all are up, so that their start-up is not timed."""
    if count == 1:
        return [trial.start_role("work", **spec)]
    trial.seqctl("queues", "pause", "q0")
    workers = [trial.start_role("work", **spec) for _ in range(count)]
    trial.wait_for_marks("ready", count)
    trial.wait_until(lambda: len(listing(trial, "queues", "workers")) >= count, "the workers", interval=0.5)
    trial.seqctl("queues", "resume", "q0")
    return workers


def drain(trial, n, *, workers=1, attempts=1):
    """Fill the store, then time from the first handler's start until the store shows nothing unfinished."""
    enqueue(trial, "bulk", n)
    trial.analyze()
    cpu, trips = trial.store_cpu(), trial.proxy and trial.proxy.round_trips
    children = start_workers(trial, workers, expect=n * attempts // workers)
    trial.wait_for_marks("last")  # only then is the store polled, which would slow it
    trial.wait_until(trial.is_drained, "the store to empty")
    seconds = time.monotonic() - min(mark["at"] for mark in trial.marks("first"))
    return {
        "per_s": n / seconds,
        "peak_mb": max(child.peak_mb for child in children),
        "store_cpu_us": trial.server and (trial.store_cpu() - cpu) / n * 1e6,
        "round_trips": trial.proxy and (trial.proxy.round_trips - trips) / n,
    }


def handled_per_s(trial, n):
    """The rate from the first handler's start to the nth's."""
    [last], [first] = trial.wait_for_marks("last"), trial.marks("first")
    return (n - 1) / (last["at"] - first["at"])


def pickup(trial):
    """Milliseconds from just before an enqueue to its handler's start, on an idle worker at 100 a second."""
    enqueue(trial, "single", 2)  # a peer's producer also makes its tables
    trial.start_role("work", time_pickup=True, expect=2 + WARM_UP + PICKUPS)
    trial.wait_for_marks("first")
    time.sleep(1)
    trial.start_role("paced", n=WARM_UP + PICKUPS)
    [last] = trial.wait_for_marks("last")
    waits = sorted(last["waits"][-PICKUPS:])
    return {"p50_ms": waits[PICKUPS // 2 - 1] * 1000, "p99_ms": waits[PICKUPS * 99 // 100 - 1] * 1000}


def command_ms(trial, *command, times=9):
    """The median time of a whole command, after one run that compiles its bytecode."""
    return statistics.median([trial.start(*command).wait().seconds for _ in range(times + 1)][1:]) * 1000


def listing(trial, *arguments):
    return json.loads(trial.seqctl(*arguments, "--json").out.read_text())


def write_lines(trial, records):
    path = trial.directory / "input.jsonl"
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path
