"""A receiver of POSTs, and the least that a client can do to send it what `--http` sends."""

import asyncio
import json

import aiohttp
from aiohttp import web

from benchmarks.systems.workload import SPEC, handle, mark, payload, run_peer

HEADERS = {"Content-Type": "application/json", "Seqctl-Attempt": "1", "Seqctl-Name": "t0"}


async def client():
    numbers = iter(range(SPEC["n"]))

    async def post_all(session):
        for number in numbers:
            body, headers = json.dumps(payload(number)).encode(), HEADERS | {"Idempotency-Key": str(number)}
            async with session.post(SPEC["url"], data=body, headers=headers) as reply:
                await reply.read()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(post_all(session) for _ in range(SPEC["concurrency"])))


async def receiver():
    async def accept(request):
        await request.read()
        handle(0)
        return web.Response()

    runner = web.ServerRunner(web.Server(accept, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    mark("listening", port=runner.addresses[0][1])
    await asyncio.Event().wait()


run_peer(client, receiver)
