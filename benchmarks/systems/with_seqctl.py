"""A user's app, shaped by SPEC. `seqctl worker` imports it, and run as a program it produces."""

import asyncio
import json
import sqlite3
from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module

from benchmarks.systems.workload import SPEC, handle, mark, produce
from seqctl import App, Job, NonRetryableError, Rate, RetryAfterError

HOUR_MS = 3_600_000
JOBS = SPEC["kind"] == "jobs"
TYPES, QUEUES = SPEC.get("types", 1), SPEC.get("queues", 1)
ROUTES, PRIORITIES = max(TYPES, QUEUES), SPEC.get("priorities", 1)

app = App()


@dataclass
class Invoice:
    i: int
    t: float
    pad: str


async def plain(work):
    handle(work.payload["t"])


def threaded(work):
    handle(work.payload["t"])


async def typed(job: Job[Invoice]):
    handle(job.payload.t)


async def waiting(work):
    handle(work.payload["t"])
    await asyncio.sleep(0.05)


async def failing_once(work):
    handle(work.payload["t"])
    if (work.attempt if JOBS else work.read_count) == 1:
        raise RuntimeError("the first attempt fails")


async def one_in_fifty_fails(work):
    handle(work.payload["t"])
    if work.payload["i"] % 50 == 49:
        raise NonRetryableError(f"invoice {work.payload['i']} was refused")


async def stuck(work):
    raise RetryAfterError(HOUR_MS)


HANDLERS = {f.__name__: f for f in (plain, threaded, typed, waiting, failing_once, one_in_fifty_fails)}


def register():
    handler, policy = HANDLERS[SPEC.get("handler", "plain")], SPEC.get("policy", {})
    if SPEC.get("limited"):
        policy |= {"concurrency": 10_000, "rate": Rate(max=10_000_000, per_ms=1000)}
    for route in range(ROUTES):
        if JOBS:
            app.job(f"t{route}", queue=f"q{route % QUEUES}", **policy)(handler)
        else:
            app.consumer(f"q{route}", **policy)(handler)
    if SPEC.get("stuck_types"):
        app.job("stuck", queue="q0")(stuck)
        app.job("rationed", queue="q0", rate=Rate(max=1, per_ms=HOUR_MS))(stuck)
    if part := SPEC.get("without"):
        getattr(import_module("benchmarks.systems.without"), part)()
    if SPEC.get("listener"):
        app.on("completed")(lambda event: None)
    if SPEC.get("sweep"):
        sql = "select id from invoices order by id"
        app.sweep("invoices", queue="q0", sql=sql, key="id", every_ms=HOUR_MS, limit=SPEC["sweep"])


def address(route, priority=0):
    """The first argument and the options of an enqueue or a send."""
    if not JOBS:
        return SPEC.get("name", f"q{route}"), SPEC.get("options", {})
    options = {"queue": f"q{route % QUEUES}", "priority": priority}
    if keys := SPEC.get("order_keys"):
        options["order_key"] = lambda payload: f"key{payload['i'] % keys}"
    return SPEC.get("name", f"t{route}"), options | SPEC.get("options", {})


def many(payloads):
    groups = {(0, 0): payloads}
    if ROUTES * PRIORITIES > 1:
        groups = defaultdict(list)
        for payload in payloads:
            groups[payload["i"] % ROUTES, payload["i"] % PRIORITIES].append(payload)
    for place, group in groups.items():
        name, options = address(*place)
        (app.enqueue_many if JOBS else app.send_many)(name, group, **options)


def one_at_a_time():
    name, options = address(0)
    put = app.enqueue if JOBS else app.send
    if SPEC.get("call") == "async":
        put = app.aenqueue if JOBS else app.asend
    if SPEC.get("call") != "transaction":
        return lambda payload: put(name, payload, **options)

    import psycopg

    path = SPEC["dsn"].removeprefix("sqlite:///")
    conn = sqlite3.connect(path) if path != SPEC["dsn"] else psycopg.connect(SPEC["dsn"])

    def in_transaction(payload):
        if beside := SPEC.get("beside"):
            conn.execute("insert into orders (payload) values (%s)", [json.dumps(payload)])
        if beside == "insert":
            conn.execute("insert into outbox (payload) values (%s)", [json.dumps(payload)])
        else:
            put(name, payload, conn=conn, **options)
        conn.commit()

    return in_transaction


if __name__ == "__main__":
    asyncio.run(produce(one_at_a_time(), many))
else:
    register()
    mark("ready")
