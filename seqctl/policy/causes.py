"""Grouping errors by cause: what differs from one failure to the next is masked."""

import re
from functools import lru_cache
from hashlib import blake2s
from typing import NamedTuple

from seqctl.policy.text import headline

ID_LENGTH = 8

# The registered ones. They are listed here, so that a cause's id does not depend on the version of Python.
_HTTP_ERRORS = frozenset(
    map(str, (*range(400, 419), *range(421, 427), 428, 429, 431, 451, *range(500, 509), 510, 511))
)
# One of those as a lone number, with the word before it.
HTTP_ERROR = re.compile(rf"(?:\S+ )?(?<![\w./-])(?:{'|'.join(sorted(_HTTP_ERRORS))})(?![\w/-]|\.\d)")
_VARYING = re.compile(
    r"""
      (?P<url>\b[a-z][a-z0-9+.-]{1,15}://[^\s'"<>]*[^\s'"<>.,:;)] | (?<=url:\ )/\S*)
    | (?P<path>(?<![\w./])(?:/[\w.@%+=-]+){2,}/?)
    | (?P<name>\b(?:utf|sha|ipv|base|int|float|latin)-?\d{1,3}\b)
    | (?P<status>(?:\b(?:HTTP(?:/[\d.]+)?|status|code|error|errno|exit|signal|smtp\w*|returned|responded)
                    (?:\ with)?[\ :=_(\['"]{0,4}|^)(?:[1-5]\d\d|(?<!^)\d{1,2})(?![\w-]|\.\d|\ ?m?s\b)
                 | \b(?:got|received|answered)\ (?:an?\ )?[45]\d\d\b(?![.,]\d|\ (?:bytes|rows|items)\b)
                 | \b[45]\d\d(?=,\ message= | ,\ b['"] | [:,]?\ (?-i:Bad|Client|Conflict|Forbidden|Gateway|Gone
                    |Internal|Method|Not|Payment|Precondition|Request|Server|Service|Too|Un[aps])))
    | (?P<email>[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+)
    | (?P<time>\b\d{4}-\d\d-\d\d(?:[T\ ]\d\d:\d\d(?::[\d.]+)?(?:Z|[+-]\d\d:?\d\d)?)? | \b\d\d:\d\d:\d\d\b)
    | (?P<address>\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)? | \[[0-9a-f]*:[0-9a-f:]+\](?::\d+)?
                 | (?<![\w:])(?=[0-9a-f:]*\d)(?=[0-9a-f:]*::|(?:\w+:){7})[0-9a-f:]{3,39}(?![\w:])
                 | \b(?:[\w-]+\.)+[a-z]{2,}:\d{2,5}\b | (?<=host=')[^']+ | \b0x[0-9a-f]{6,}\b)
    | (?P<duration>\b(?:\d+[hm]){0,2}\d+(?:\.\d+)?\ ?(?:[mnµ]?s|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|h(?:ours?)?)\b)
    | (?P<id>\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b | \b\d+(?:[.,]\d+)*\b
            | \b[a-z]+[_-](?=[a-z]*\d)[a-z0-9]+\b | \b(?=[a-z]*\d)(?:[0-9a-f]{6,}|[a-z0-9]{16,})\b
            | \b[a-z]\d+\b | \b(?=(?:[a-z]*\d){3})[a-z0-9]{8,}\b | \b(?-i:[a-z]{2,8}_(?=[a-z]*[A-Z])[a-zA-Z]{12,})\b)
    """,
    re.IGNORECASE | re.VERBOSE,
)


class Cause(NamedTuple):
    id: str
    pattern: str


def _mask(match: re.Match[str]) -> str:
    is_kept = match.lastgroup in ("status", "name") or match[0] in _HTTP_ERRORS
    return match[0] if is_kept else f"<{match.lastgroup}>"


@lru_cache(maxsize=4096)
def _named(pattern: str) -> Cause:
    return Cause(blake2s(pattern.encode(errors="replace"), digest_size=ID_LENGTH // 2).hexdigest(), pattern)


@lru_cache(maxsize=4096)
def cause_of(error: str | None) -> Cause:
    """The cause of an error. Its id depends on the text alone, so it is the same in every store."""
    line = headline((error or "").strip(), 1000)
    # Cut after masking too, so that where a long message ends does not depend on the length of its ids.
    return _named(_VARYING.sub(_mask, line)[:300] or "(no reason given)")
