"""The body of an HTTP reply as text that a person can read."""

import codecs
import html
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

MAX_REPLY_BYTES = 64 << 10

_BINARY = re.compile("[\x00-\x08\x0e-\x1a]")
_DECLARED_CHARSET = re.compile(rb"(?:charset|encoding)=[\"']?([\w-]+)")
# Each alternative also ends at the end of the text, so a page that was cut short takes linear time.
_MARKUP = re.compile(r"<(script|style)\b.*?(?:</\1>|\Z)|<!--.*?(?:-->|\Z)|<[a-z/!?][^>]*>?", re.I | re.S)


class Reply(NamedTuple):
    status: int
    retry_after: str | None
    body: bytes = b""  # its start, as it was sent
    content_type: str = ""
    charset: str | None = None
    compression: str = ""

    def text(self) -> str:
        """Decompressed, decoded and without HTML's tags. What is not text is described instead."""
        body = _decompress(self.body, self.compression.lower())
        if body is None:
            return f"(a body compressed with {self.compression})"
        text = _decode(body, self.charset)
        if _BINARY.search(text):
            return f"(a binary body of type {self.content_type})"
        if self.content_type == "text/html":
            return " ".join(html.unescape(_MARKUP.sub(" ", text)).split())
        return text.replace("\r\n", "\n").strip()


def _decompress(body: bytes, compression: str) -> bytes | None:
    """Some servers compress although the request asks them not to."""
    if compression in ("br", "zstd") and body:
        return None
    if "gzip" in compression or "deflate" in compression:
        for framing in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):  # a gzip or zlib header, or none
            with suppress(zlib.error):
                return zlib.decompressobj(framing).decompress(body, MAX_REPLY_BYTES)
    return body


def _decode(body: bytes, charset: str | None) -> str:
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        charset = "utf-16"
    elif not charset and (declared := _DECLARED_CHARSET.search(body, 0, 1024)):
        charset = declared[1].decode()
    if charset:
        with suppress(LookupError, ValueError):
            return body.decode(charset, "replace").removeprefix("\ufeff")
    try:
        return codecs.getincrementaldecoder("utf-8-sig")().decode(body)  # it may end in mid-character
    except UnicodeDecodeError:
        return body.decode("cp1252", "replace")
