"""Making text from users and libraries safe to store and to print."""

import re
from urllib.parse import quote, unquote

MAX_ERROR_CHARS = 2000
MAX_TRACEBACK_CHARS = 6000

# Controls, bidirectional overrides, line separators and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_CREDENTIALS = re.compile(
    r"(://[^\s:/@]{0,200}:)[^\s/]{1,500}(?=@)"
    r"|((?:password|passwd|secret|token|api[_-]?key)(?:=|['\"]: ?(?=['\"])))"
    r"(?:'[^'\n]{0,500}'|\"[^\"\n]{0,500}\"|[^\s&,;)]+)"
    r"|(\bBearer |\bAuthorization['\"]?: ?['\"]?Basic )[\w.~+/=-]{8,}",
    re.IGNORECASE,
)
# Every match holds one of these, and looking for them is many times cheaper.
_CREDENTIAL_SIGNS = ("@", "passw", "secret", "token", "key", "bearer ", "basic ")
_SHORTEST_SECRET = 4  # masking shorter ones would shred ordinary words, and so give them away
_secrets: tuple[str, ...] = ()


def keep_secret(secret: str | None) -> None:
    """From now on `redact` masks this value, however a URL spells it."""
    global _secrets
    if secret and len(secret) >= _SHORTEST_SECRET and secret not in _secrets:
        spellings = (secret, unquote(secret), quote(secret, safe="", errors="replace"))
        _secrets = tuple(sorted({*_secrets, *spellings}, key=len, reverse=True))


def redact(text: str, *, also: tuple[str, ...] = ()) -> str:
    """Mask this process's secrets, those in `also`, and whatever is shaped like a credential."""
    for secret in (*filter(None, also), *map(unquote, filter(None, also)), *_secrets):
        text = text.replace(secret, "***")
    if not any(map(text.lower().__contains__, _CREDENTIAL_SIGNS)):
        return text
    return _CREDENTIALS.sub(lambda match: f"{match[1] or match[2] or match[3]}***", text)


def _escape(match: re.Match[str]) -> str:
    return {"\n": "\\n", "\r": "\\r", "\t": "\\t"}.get(match[0]) or f"\\u{ord(match[0]):04x}"


def printable(text: str) -> str:
    """One line that cannot steer a terminal. The escapes are JSON's, so JSON stays valid."""
    return _UNPRINTABLE.sub(_escape, text)


def storable(text: str, limit: int = MAX_ERROR_CHARS) -> str:
    """Text that every store accepts: no secrets, no NUL, and its middle cut out past `limit`."""
    size = len(text)
    if size > 4 * limit:  # cut roughly first, so that a huge error costs no more than a long one
        text = text[: 2 * limit] + text[-2 * limit :]
    text = UNSTORABLE.sub(_escape, redact(text))
    if len(text) <= limit and size <= 4 * limit:
        return text
    mark = f" [... cut from {size:,} characters ...] "
    half = (limit - len(mark)) // 2
    return text[:half] + mark + text[-half:]


def headline(error: str | None, limit: int = 300) -> str:
    """The first line of an error, short and without secrets, for a log or a table."""
    return redact((error or "").partition("\n")[0][:MAX_ERROR_CHARS])[:limit]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
