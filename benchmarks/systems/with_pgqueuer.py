import json

import asyncpg
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from benchmarks.systems.workload import SPEC, handle, produce, run_peer


async def producer():
    conn = await asyncpg.connect(SPEC["dsn"])
    queries = Queries(AsyncpgDriver(conn))
    if await conn.fetchval("select to_regclass('pgqueuer') is null"):
        await queries.install()

    def one(payload):
        return queries.enqueue("noop", json.dumps(payload).encode())

    def many(payloads):
        bodies = [json.dumps(payload).encode() for payload in payloads]
        return queries.enqueue(["noop"] * len(bodies), bodies, [0] * len(bodies))

    await produce(one, many)
    await conn.close()


async def worker():
    if (size := SPEC["connections"]) > 1:
        driver = AsyncpgPoolDriver(await asyncpg.create_pool(SPEC["dsn"], min_size=size, max_size=size))
    else:
        driver = AsyncpgDriver(await asyncpg.connect(SPEC["dsn"]))
    manager = QueueManager(Queries(driver))

    @manager.entrypoint("noop")
    async def noop(job):
        handle(json.loads(job.payload)["t"])

    await manager.run(batch_size=SPEC["batch"], max_concurrent_tasks=0)  # 0: no limit


run_peer(producer, worker)
