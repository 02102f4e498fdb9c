"""The stream broker: the list broker never acknowledges, and so loses work."""

import asyncio

from taskiq.receiver import Receiver
from taskiq.serializers import ORJSONSerializer
from taskiq_redis import RedisStreamBroker

from benchmarks.systems.workload import SPEC, handle, produce, run_peer

AT_ONCE = 50  # there is no bulk call

broker = RedisStreamBroker(SPEC["dsn"], max_connection_pool_size=1000).with_serializer(ORJSONSerializer())


@broker.task(task_name="noop")
async def noop(payload):
    handle(payload["t"])


async def many(payloads):
    for start in range(0, len(payloads), AT_ONCE):
        await asyncio.gather(*(noop.kiq(payload) for payload in payloads[start : start + AT_ONCE]))


async def producer():
    await broker.startup()
    await produce(noop.kiq, many)
    await broker.shutdown()


async def worker():
    broker.is_worker_process = True
    limits = dict.fromkeys(["max_async_tasks", "max_prefetch"], SPEC["concurrency"])
    await Receiver(broker, validate_params=False, **limits).listen(asyncio.Event())


run_peer(producer, worker)
