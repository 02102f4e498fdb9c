"""A URL as a handler: the payload is POSTed, and the status code is the outcome."""

import asyncio
from contextlib import suppress

import aiohttp

from seqctl.errors import InvalidInputError
from seqctl.handlers.endpoint import parse_endpoint
from seqctl.handlers.guardian import kill_group
from seqctl.handlers.malformed import MalformedReplyError, RecordedResponse
from seqctl.handlers.reply import MAX_REPLY_BYTES, Reply
from seqctl.policy.http import classify_status, conflict_rule
from seqctl.policy.outcomes import PlainError
from seqctl.policy.text import redact
from seqctl.version import __version__
from seqctl.work.context import Work, attempt_of

# aiohttp's own limits, 8 KB and 128, would turn a success into a network error and so post the work again.
_MAX_HEADER_BYTES = 1 << 20
_MAX_HEADERS = 10_000
_QUOTED_CHARS = 300
_HEADERS = {
    "Content-Type": "application/json",
    "Accept-Encoding": "identity",
    "User-Agent": f"seqctl/{__version__}",
}


class HttpHandler:
    def __init__(
        self, url: str, token_command: str | None, idempotent: bool, *, conflict: str | None = None
    ) -> None:
        self._endpoint = parse_endpoint(url)
        if token_command and (self._endpoint.url.user or self._endpoint.url.password):
            raise InvalidInputError("Give either a user in the URL or token_command, not both.")
        self._token_command = token_command
        self._conflict = conflict_rule(idempotent, conflict)
        self._token: str | None = None
        self._refreshing = asyncio.Lock()
        self._session: aiohttp.ClientSession | None = None

    async def handle(self, work: Work) -> None:
        token = self._token or (self._token_command and await self._refresh(None))
        reply = await self._post(work, token)
        if reply.status == 401 and self._token_command:
            token = await self._refresh(token)
            reply = await self._post(work, token)
        if not 200 <= reply.status < 300:
            quoted = redact(reply.text(), also=(*self._endpoint.secrets, token or ""))[:_QUOTED_CHARS]
            # The body goes on a second line, which is stored, but is neither logged nor part of the cause.
            classify_status(reply.status, reply.retry_after, self._conflict, f"\n{quoted}".rstrip())

    async def _post(self, work: Work, token: str | None) -> Reply:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # the worker limits concurrency
                timeout=aiohttp.ClientTimeout(),  # the worker enforces the attempt's timeout
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,  # a body that cannot be decompressed must not hide the status
                response_class=RecordedResponse,
                proxy=self._endpoint.proxy,
                max_line_size=_MAX_HEADER_BYTES,
                max_field_size=_MAX_HEADER_BYTES,
                max_headers=_MAX_HEADERS,
            )
        attempt = attempt_of(work)
        headers = _HEADERS | {
            "Idempotency-Key": attempt.idempotency_key,
            "Seqctl-Attempt": str(attempt.row.attempt),
            "Seqctl-Name": attempt.handler.name,
        }
        if token:
            headers["Authorization"] = f"Bearer {token}"
        try:
            async with self._session.post(
                self._endpoint.url, data=attempt.row.raw, headers=headers, allow_redirects=False
            ) as response:
                return await _reply(response, work)
        except MalformedReplyError as error:
            return error.reply
        except aiohttp.ClientError as error:
            detail = redact(str(error).partition(", url=")[0], also=self._endpoint.secrets)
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


async def _reply(response: aiohttp.ClientResponse, work: Work) -> Reply:
    body = await _read(response, work)  # even after a success, so that the connection can be used again
    if 200 <= response.status < 300:
        return Reply(response.status, None)
    retry_after, compression = (
        response.headers.get("Retry-After"),
        response.headers.get("Content-Encoding", ""),
    )
    return Reply(response.status, retry_after, body, response.content_type, response.charset, compression)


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
