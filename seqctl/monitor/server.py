"""The health endpoints, on a thread of their own so that no handler can block them."""

import asyncio
import hmac
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar
from uuid import uuid4

from aiohttp import web

from seqctl.errors import InvalidInputError, SeqctlError, UnreachableError
from seqctl.monitor import health, metrics
from seqctl.monitor.finding import Finding
from seqctl.monitor.findings import Examiner
from seqctl.monitor.overview import Overview, read_overview
from seqctl.settings import Settings
from seqctl.stores import Stores
from seqctl.worker.registry import Report

T = TypeVar("T")

FRESH_S = 0.25
_TIMEOUT_S = 3.5


class _Shared(Generic[T]):
    """Caches a read of the store for five times as long as it took, so that many scrapers cannot overload it."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._reading: asyncio.Future[T] | None = None
        self._stale_at = 0.0
        self._timeout_s = _TIMEOUT_S

    def _timed(self) -> T:
        began = time.monotonic()
        try:
            value = self._read()
        finally:
            self._stale_at = time.monotonic() + FRESH_S
        took = time.monotonic() - began
        self._stale_at += min(5 * took, 10)
        self._timeout_s = max(_TIMEOUT_S, 2 * took)
        return value

    async def get(self) -> T:
        if self._reading is None or (self._reading.done() and time.monotonic() >= self._stale_at):
            self._reading = asyncio.ensure_future(asyncio.to_thread(self._timed))
            self._reading.add_done_callback(lambda reading: reading.exception())
        try:
            return await asyncio.wait_for(asyncio.shield(self._reading), self._timeout_s)
        except TimeoutError:
            raise UnreachableError("The store is not answering.") from None


def _envelope(status: int, **body: Any) -> web.Response:
    meta = {"request_id": f"req_{uuid4().hex}"}
    return web.json_response({"success": status == 200, **body, "meta": meta}, status=status)


def _refusal(status: int, code: str, message: str) -> web.Response:
    return _envelope(status, error={"code": code, "message": message})


async def _guarded(
    secret: str | None, answer: Callable[[], Awaitable[web.Response]], request: web.Request
) -> web.Response:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    given, wanted = (text.encode(errors="surrogateescape") for text in (token, secret or ""))
    if not (wanted and scheme.lower() == "bearer" and hmac.compare_digest(given, wanted)):
        return _refusal(401, "UNAUTHORIZED", "The bearer token is missing or wrong.")
    return await answer()


def _bind(listen: str) -> socket.socket:
    host, _, port = listen.strip().removeprefix("http://").rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise InvalidInputError("--listen takes HOST:PORT, such as 127.0.0.1:8080 or 0.0.0.0:8080.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]") or "127.0.0.1", int(port)), family=family)
    except OSError as error:
        raise InvalidInputError(
            f"Cannot listen on {listen}: {error.strerror}. Choose another --listen."
        ) from None


class Server:
    """`last_error` and `reports` describe this process's worker. Without `reports`, metrics cover every live one."""

    def __init__(
        self,
        stores: Stores,
        settings: Settings,
        last_error: Callable[[], str | None] = lambda: None,
        reports: Callable[[], Mapping[str, Report]] | None = None,
    ) -> None:
        self._stores = stores
        self._settings = settings
        self._last_error = last_error
        self._reports = reports
        self._examiner = Examiner(stores)
        self._state = _Shared(self._examine)
        self._ping = _Shared(self._reach)

    def start(self, listen: str) -> str:
        """Returns the URL that it answers on."""
        bound = _bind(listen)
        host, port = bound.getsockname()[:2]
        threading.Thread(
            target=lambda: asyncio.run(self._serve(bound)), name="seqctl-http", daemon=True
        ).start()
        return f"http://{f'[{host}]' if ':' in host else host}:{port}"

    async def _serve(self, bound: socket.socket) -> None:
        key, token = self._settings.admin_key, self._settings.admin_token
        app = web.Application()
        app.router.add_get(health.KEY_PATH, partial(_guarded, key, self._health))
        app.router.add_get(health.TOKEN_PATH, partial(_guarded, token, self._health))
        app.router.add_get("/metrics", partial(_guarded, token, self._metrics))
        app.router.add_get("/healthz", self._alive)
        app.router.add_get("/readyz", self._ready)
        app.router.add_route("*", "/{path:.*}", self._not_found)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, bound).start()
        await asyncio.Event().wait()

    def _examine(self) -> tuple[Overview, list[Finding]]:
        overview = read_overview(self._stores, in_worker=self._reports is not None)
        return overview, self._examiner.examine(overview).findings

    async def _health(self) -> web.Response:
        try:
            return _envelope(200, data=health.document(*await self._state.get()))
        except SeqctlError as error:
            return _refusal(503, "INTERNAL_ERROR", str(error))

    async def _metrics(self) -> web.Response:
        try:
            overview, findings = await self._state.get()
        except SeqctlError:
            overview, findings = None, []
        everyone = {worker.id: worker.report for worker in overview.live} if overview else {}
        body = metrics.render(overview, findings, self._reports() if self._reports else everyone)
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _alive(self, request: web.Request) -> web.Response:
        return web.json_response({"ok": True})

    def _reach(self) -> None:
        self._stores.layout()
        self._stores.ping()

    async def _ready(self, request: web.Request) -> web.Response:
        # Anyone may ask, so the reason names no host.
        try:
            await self._ping.get()
            reason = self._last_error() and "the worker is not taking work; its log says why"
        except SeqctlError as error:
            reason = (
                "the store is unreachable"
                if isinstance(error, UnreachableError)
                else "the store is not usable"
            )
        return (
            web.json_response({"ok": False, "reason": reason}, status=503)
            if reason
            else await self._alive(request)
        )

    async def _not_found(self, request: web.Request) -> web.Response:
        return _refusal(404, "NOT_FOUND", "There is no such endpoint.")
