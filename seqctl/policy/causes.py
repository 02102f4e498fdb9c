"""Grouping errors by cause: what differs from one failure to the next is masked."""

import re
from functools import lru_cache
from hashlib import blake2s
from typing import NamedTuple

_VARYING = re.compile(
    r"""
      (?P<url>\b[a-z][a-z0-9+.-]{1,15}://[^\s'"<>]*[^\s'"<>.,:;)])
    | (?P<status>(?:\b(?:HTTP(?:/[\d.]+)?|status|code|error|errno|exit|signal|smtp\w*|returned|responded)
                    (?:\ with)?['"]?[\ :=_(\[]{0,3}|^)(?:[1-5]\d\d|(?<!^)\d{1,2})(?![\w.-]|\ ?m?s\b)
                 | \b[1-5]\d\d(?=[:,]?\ (?-i:[A-Z][a-z])))
    | (?P<email>[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+)
    | (?P<time>\b\d{4}-\d\d-\d\d(?:[T\ ]\d\d:\d\d(?::[\d.]+)?(?:Z|[+-]\d\d:?\d\d)?)?)
    | (?P<address>\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)? | \[[0-9a-f]*:[0-9a-f:]+\](?::\d+)?
                 | \b(?:[\w-]+\.)+[a-z]{2,}:\d{2,5}\b | (?<=host=')[^']+ | \b0x[0-9a-f]{6,}\b)
    | (?P<duration>\b\d+(?:\.\d+)?\ ?(?:[mnµ]?s|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|h(?:ours?)?)\b)
    | (?P<id>\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b | \b\d+(?:[.,]\d+)*\b
            | \b[a-z]+[_-](?=[a-z]*\d)[a-z0-9]+\b | \b(?=[a-z]*\d)(?:[0-9a-f]{6,}|[a-z0-9]{16,})\b
            | \b[a-z]\d+\b)
    """,
    re.IGNORECASE | re.VERBOSE,
)


class Cause(NamedTuple):
    id: str
    pattern: str


def _mask(match: re.Match[str]) -> str:
    return match[0] if match.lastgroup == "status" else f"<{match.lastgroup}>"


@lru_cache(maxsize=4096)
def _named(pattern: str) -> Cause:
    return Cause(blake2s(pattern.encode(errors="replace"), digest_size=4).hexdigest(), pattern)


@lru_cache(maxsize=4096)
def cause_of(error: str | None) -> Cause:
    """The cause of an error. Its id depends on the text alone, so it is the same in every store."""
    line = (error or "").strip().partition("\n")[0][:300]
    return _named(_VARYING.sub(_mask, line) or "(no reason given)")
