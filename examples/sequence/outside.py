"""The outside world, on loopback: a mail server, and an HTTP receiver for texts and webhooks."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import Future
from email import message_from_bytes

from aiohttp import web
from aiosmtpd.smtp import SMTP

HOST = "127.0.0.1"


class Outside:
    """`received` counts each (kind, id) that arrived. The mail server turns away the `refused` addresses."""

    def __init__(self):
        self.received = Counter()
        self.refused = set()

    def __enter__(self):
        ready = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(ready)], daemon=True)
        self._thread.start()
        self.environment = ready.result(10)  # tells the engine where to send
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        http = web.ServerRunner(web.Server(self._receive))
        await http.setup()
        await web.TCPSite(http, HOST, 0).start()
        async with await self._loop.create_server(lambda: SMTP(self, hostname="localhost"), HOST, 0) as smtp:
            url, port = f"http://{HOST}:{http.addresses[0][1]}", smtp.sockets[0].getsockname()[1]
            ready.set_result({"RECEIVER_URL": url, "SMTP_PORT": str(port)})
            await self._stop.wait()
        await http.cleanup()

    async def _receive(self, request):
        await request.json()
        self.received[request.path.strip("/"), request.headers["Idempotency-Key"]] += 1
        return web.Response()

    async def handle_DATA(self, server, session, envelope):
        if self.refused.intersection(envelope.rcpt_tos):
            return "451 Try again later"
        id = message_from_bytes(envelope.content)["Message-ID"].lstrip("<").partition("@")[0]
        self.received["email", id] += 1
        return "250 OK"
