"""A URL as a handler: the payload is POSTed, and the status code is the outcome."""

import asyncio
from contextlib import suppress
from hashlib import blake2s

import aiohttp
from yarl import URL

from seqctl import __version__
from seqctl.errors import InvalidInputError
from seqctl.handlers.guardian import kill_group
from seqctl.policy.http import classify_status
from seqctl.policy.outcomes import PlainError
from seqctl.policy.text import keep_secret, redact
from seqctl.work import Work

MAX_REPLY_BYTES = 64 << 10
_QUOTED_CHARS = 300
_HEADERS = {
    "Content-Type": "application/json",
    "Accept-Encoding": "identity",
    "User-Agent": f"seqctl/{__version__}",
}


class HttpHandler:
    def __init__(self, url: str, token_command: str | None, idempotent: bool) -> None:
        try:
            self._url = URL(url)
            valid = self._url.scheme in ("http", "https") and self._url.host
        except ValueError:
            valid = False
        if not valid:
            raise InvalidInputError("http takes a URL that starts with http:// or https:// and names a host.")
        if token_command and self._url.user:
            raise InvalidInputError("Give either a user in the URL or token_command, not both.")
        for secret in (
            self._url.password or self._url.user,
            *(value for value in self._url.query.values() if len(value) >= 16),
        ):
            keep_secret(secret)
        self._token_command = token_command
        self._idempotent = idempotent
        self._token: str | None = None
        self._refreshing = asyncio.Lock()
        self._session: aiohttp.ClientSession | None = None

    async def handle(self, work: Work) -> None:
        token = self._token or (self._token_command and await self._refresh(None))
        status, retry_after, reply = await self._post(work, token)
        if status == 401 and self._token_command:
            token = await self._refresh(token)
            status, retry_after, reply = await self._post(work, token)
        if not 200 <= status < 300:
            # On a line of its own, which is stored, but is neither logged nor part of the cause.
            text = reply.decode(errors="replace")
            quoted = redact((text.replace(token, "***") if token else text)[:4000]).strip()[:_QUOTED_CHARS]
            classify_status(status, retry_after, idempotent=self._idempotent, detail=f"\n{quoted}".rstrip())

    async def _post(self, work: Work, token: str | None) -> tuple[int, str | None, bytes]:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # the worker's slots are the limit
                timeout=aiohttp.ClientTimeout(),  # and its timeout is the timeout
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
            )
        key = work.id
        if work.handler.kind == "messages":  # their ids start again after a flush or a change of backend
            key = f"message-{key}-{blake2s(work.queue.encode() + work.raw, digest_size=8).hexdigest()}"
        headers = _HEADERS | {
            "Idempotency-Key": key,
            "Seqctl-Attempt": str(work.attempt),
            "Seqctl-Name": work.handler.name,
        }
        if token:
            headers["Authorization"] = f"Bearer {token}"
        try:
            async with self._session.post(
                self._url, data=work.raw, headers=headers, allow_redirects=False
            ) as response:
                return response.status, response.headers.get("Retry-After"), await _read(response, work)
        except aiohttp.ClientError as error:
            detail = str(error).partition(", url=")[0]  # a URL's path can be a secret too
            raise PlainError(f"Network error: {type(error).__name__}: {detail}") from None

    async def _refresh(self, stale: str | None) -> str:
        """A token other than `stale`. Handlers that were refused together share one run of the command."""
        async with self._refreshing:
            if self._token is None or self._token == stale:
                pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
                process = await asyncio.create_subprocess_shell(
                    self._token_command or "", nothing, pipe, nothing, start_new_session=True
                )
                try:
                    output, _ = await process.communicate()
                except BaseException:
                    kill_group(process.pid)
                    raise
                token = output.decode(errors="replace").strip().removeprefix("Bearer ")
                if process.returncode or not (token and token.isascii() and token.isprintable()):
                    raise PlainError(
                        f"token_command must print one token and exit 0; it gave exit {process.returncode}"
                    )
                self._token = token
            return self._token

    async def close(self) -> None:
        if self._session:
            await self._session.close()


async def _read(response: aiohttp.ClientResponse, work: Work) -> bytes:
    """The start of the reply. The status has said what happened, so a body that breaks or stalls is no failure."""
    reply, content = b"", response.content
    with suppress(aiohttp.ClientError, TimeoutError):
        if content.is_eof():
            return content.read_nowait()[:MAX_REPLY_BYTES]
        async with asyncio.timeout(work.remaining_ms / 2000):
            while len(reply) < MAX_REPLY_BYTES and not content.at_eof():
                reply += await content.read(MAX_REPLY_BYTES - len(reply))
    return reply
