"""Making text from users and libraries safe to store and to print."""

import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from seqctl.policy.credentials import MASK, is_secret_variable, mask_credentials, password_in

MAX_ERROR_CHARS = 2000
MAX_TRACEBACK_CHARS = 6000
_MARGIN_CHARS = 4000

# Controls, bidirectional overrides, line separators and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_SHORTEST_SECRET = 4  # masking shorter ones would shred ordinary words, and so give them away
_SHORTEST_IN_ENVIRONMENT = 10  # shorter values, such as "postgres" or "true", are often ordinary words
_FORMER_VALUES = 200  # of variables that have changed since; a rotated secret may still be valid


def _spellings(secrets: Iterable[str]) -> tuple[str, ...]:
    """Each secret as a URL, a repr, JSON or HTML would quote it."""
    found: set[str] = set()
    for given in secrets:
        for secret in {given, unquote(given)}:
            found |= {secret, secret.strip(), repr(secret)[1:-1], secret.replace("&", "&amp;")}
            found |= {quote(secret, "", errors="replace"), quote_plus(secret, errors="replace")}
            escaped = secret.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
            found |= {escaped, escaped.replace("/", "\\/")}
    return tuple(text for text in found if len(text) >= _SHORTEST_SECRET)


class _Environment:
    """The secrets in this process's environment."""

    def __init__(self) -> None:
        self._cached: tuple[dict[Any, Any], list[str], tuple[str, ...]] = ({}, [], ())

    def spellings(self) -> tuple[str, ...]:
        # dotenv sets variables at any time, so look at each call. Comparing the dict inside os.environ takes
        # about a microsecond; going through os.environ itself decodes every variable.
        environment: Any = getattr(os.environ, "_data", os.environ)
        seen, former, spellings = self._cached
        if environment != seen:
            seen = dict(environment)
            found = (_secret_in(os.fsdecode(name), os.fsdecode(value)) for name, value in seen.items())
            values = [value for value in found if value and len(value) >= _SHORTEST_IN_ENVIRONMENT]
            values = list(dict.fromkeys(values + former))[: len(values) + _FORMER_VALUES]
            spellings = _spellings(values)
            self._cached = seen, values, spellings  # one assignment, so that other threads see all or nothing
        return spellings


def _secret_in(name: str, value: str) -> str | None:
    return value if is_secret_variable(name) else password_in(value)


_environment = _Environment()
_secrets: tuple[str, ...] = ()


def keep_secret(secret: str | None) -> None:
    """Have `redact` mask this value for the rest of the process's life."""
    global _secrets
    if secret and secret not in _secrets:
        _secrets = tuple({*_secrets, *_spellings([secret])})


def redact(text: str, *, also: Iterable[str] = ()) -> str:
    """Mask this process's secrets, those in `also`, and whatever is spelt like a credential."""
    known = _secrets + _environment.spellings() + (_spellings(also) if also else ())
    # Longest first, since one secret may hold another.
    for secret in sorted(filter(text.__contains__, known), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return mask_credentials(text)


def _escape(match: re.Match[str]) -> str:
    return {"\n": "\\n", "\r": "\\r", "\t": "\\t"}.get(match[0]) or f"\\u{ord(match[0]):04x}"


def printable(text: str) -> str:
    """One line that cannot steer a terminal. The escapes are JSON's, so JSON stays valid."""
    return _UNPRINTABLE.sub(_escape, text)


def storable(text: str, limit: int = MAX_ERROR_CHARS) -> str:
    """Text that every store accepts: no secrets, no NUL, and its middle cut out past `limit`."""
    size = len(text)
    # Skip the middle of a huge error, to bound the cost. The margin keeps a secret that this cuts in two out of sight.
    margin = limit + _MARGIN_CHARS
    huge = size > 2 * margin
    text = UNSTORABLE.sub(_escape, redact(f"{text[:margin]}\n{text[-margin:]}" if huge else text))
    if len(text) <= limit and not huge:
        return text
    mark = f" [... cut from {size:,} characters ...] "
    half = (limit - len(mark)) // 2
    return text[:half] + mark + text[half:][-half:]


def headline(error: str | None, limit: int = 300) -> str:
    """The first line of an error, short and without secrets, for a log or a table."""
    return redact((error or "").partition("\n")[0][:MAX_ERROR_CHARS])[:limit]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
