"""The same payload, handler and producer loop for every Python system. workload.mjs is its Node twin.

A program gets its role as its argument and its settings in $BENCH_SPEC. It reports by leaving marks:
small JSON files in its working directory. Times are time.monotonic(), which all processes share.
"""

import inspect
import itertools
import json
import logging
import os
import sys
import time
from pathlib import Path

SPEC = json.loads(os.environ["BENCH_SPEC"])
CHUNK = 1000
PACE_S = 0.01
LEAD = 50_000  # how far a steady producer may run ahead of the worker

_padding = "x" * (SPEC.get("size", 100) - 40)
_counter = itertools.count(1)
_expected, _every = SPEC.get("expect"), SPEC.get("progress_every", sys.maxsize)
_waits = [] if SPEC.get("time_pickup") else None


def mark(name, **facts):
    draft = Path(f"draft.{name}.{os.getpid()}")
    draft.write_text(json.dumps({"at": time.monotonic(), **facts}))
    draft.replace(f"{name}.{os.getpid()}.mark")


def payload(number):
    return {"i": number, "t": time.monotonic(), "pad": _padding}


def handle(sent_at):
    """The body of every handler."""
    if _waits is not None:
        _waits.append(time.monotonic() - sent_at)
    count = next(_counter)
    if count == 1:
        mark("first")
    if count == _expected:
        mark("last", waits=_waits)
    if count % _every == 0:
        mark("progress", count=count)


async def produce(one, many):
    """Enqueue SPEC["n"] items as the role says. The first one connects, and is not timed."""
    role, n = sys.argv[1], SPEC["n"]
    in_chunks = role in ("bulk", "steady")
    step = min(CHUNK, 10_000_000 // SPEC.get("size", 100)) if in_chunks else 1

    async def send(start, stop):
        result = many([payload(i) for i in range(start, stop)]) if in_chunks else one(payload(start))
        if inspect.isawaitable(result):
            await result

    await send(0, 1)
    if others := SPEC.get("producers"):
        mark("connected")
        while len(list(Path().glob("connected.*"))) < others:
            time.sleep(0.01)
    began = time.monotonic()
    for number in range(1, n, step):
        if role == "paced":
            time.sleep(max(0, began + number * PACE_S - time.monotonic()))
        while role == "steady" and number - _handled() > LEAD:
            time.sleep(0.02)
        await send(number, min(n, number + step))
    mark("produced", began=began)


def _handled():
    return sum(json.loads(path.read_text())["count"] for path in Path().glob("progress.*"))


def run_peer(producer, worker):
    """Peers get uvloop, and do not log each job."""
    import uvloop

    logging.disable(logging.INFO)
    if sys.argv[1] == "work":
        mark("ready")
    result = worker() if sys.argv[1] == "work" else producer()
    if inspect.isawaitable(result):
        uvloop.run(result)
