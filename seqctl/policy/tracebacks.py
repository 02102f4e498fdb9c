"""Shortening a stored traceback for a person to read."""

import re
from itertools import groupby

from seqctl.policy.text import plural

# A frame is its "File" line, and the lines below it that are indented further. Exception groups add a margin of bars.
_FRAME = re.compile(
    r'(^(?P<margin>[ |]*)File "(?P<path>[^"\n]*)", line .*\n(?:(?P=margin) .*\n)*)', re.MULTILINE
)
_LIBRARY = re.compile(r".*/(?:site|dist)-packages/(\w+)|.*/lib(?:64)?/python3[\w.]*/(\w+)|<frozen (\w+)")
_START = "Traceback (most recent call last):\n"


def _library(path: str) -> str | None:
    match = _LIBRARY.match(path)
    return match and match[match.lastindex or 0]


def fold(traceback: str) -> str:
    """Replace each run of frames in libraries by one line that names them. Every error message stays."""
    # The last traceback of a chain begins in the handler, whose own package may be installed like any library.
    handler = _FRAME.search(traceback, max(0, traceback.rfind(_START)))
    own = handler and _library(handler["path"])
    parts: list[tuple[str | None, str, str]] = []  # library, margin, text
    position = 0
    for frame in _FRAME.finditer(traceback):
        if frame.start() > position:
            parts.append((None, "", traceback[position : frame.start()]))
        library = _library(frame["path"])
        parts.append((None if library == own else library, frame["margin"], frame[0]))
        position = frame.end()
    folded: list[str] = []
    for is_library, grouped in groupby(parts, lambda part: part[0] is not None):
        libraries, margins, texts = zip(*grouped, strict=True)
        names = ", ".join(dict.fromkeys(filter(None, libraries)))
        folded += [f"{margins[0]}[{plural(len(texts), 'frame')} in {names}]\n"] if is_library else texts
    return "".join(folded) + traceback[position:]
