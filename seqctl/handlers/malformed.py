"""Reading the status of a reply that breaks HTTP's rules.

Real servers repeat Content-Length, or send a body after a 204. aiohttp rejects such a reply without telling its
status, so work that the receiver has done would be posted again.
"""

import asyncio
import re

import aiohttp
from aiohttp.connector import Connection

from seqctl.handlers.reply import MAX_REPLY_BYTES, Reply

_END_OF_HEADERS = re.compile(rb"\r?\n\r?\n")
_STATUS = re.compile(rb"HTTP/1\.[01] +(\d{3})\b")
_RETRY_AFTER = re.compile(rb"^retry-after:(.*)", re.IGNORECASE | re.MULTILINE)


class MalformedReplyError(Exception):
    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class RecordedResponse(aiohttp.ClientResponse):
    """Raises MalformedReplyError when aiohttp rejects a reply that has a status."""

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        transport = connection.transport
        if transport is None or connection.protocol is None or self.method == "CONNECT":  # a proxy's reply
            return await super().start(connection)
        if not isinstance(recorder := transport.get_protocol(), _Recorder):
            transport.set_protocol(recorder := _Recorder(connection.protocol))
        recorder.received = b""
        try:
            return await super().start(connection)
        except aiohttp.ClientResponseError:
            if reply := _parse(recorder.received):
                raise MalformedReplyError(reply) from None
            raise


def _parse(received: bytes) -> Reply | None:
    while status := _STATUS.match(received):
        headers, received, *_ = *_END_OF_HEADERS.split(received, 1), b""
        if int(status[1]) >= 200:  # a 1xx is followed by the real reply
            wait = _RETRY_AFTER.search(headers)
            return Reply(int(status[1]), wait[1].decode("latin-1") if wait else None, received)
    return None


class _Recorder(asyncio.Protocol):
    """Passes a connection's events on to aiohttp, and keeps the first bytes that arrive."""

    def __init__(self, protocol: asyncio.Protocol) -> None:
        self.received = b""
        self._protocol = protocol

    def data_received(self, data: bytes) -> None:
        if len(self.received) < MAX_REPLY_BYTES:
            self.received += data[:MAX_REPLY_BYTES]
        self._protocol.data_received(data)

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._protocol.connection_lost(error)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
