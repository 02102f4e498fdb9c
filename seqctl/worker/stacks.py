"""Where running handlers are, for `seqctl running --stack`. Nothing is noted for an attempt until someone asks."""

import linecache
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import dropwhile, groupby
from pathlib import Path
from time import monotonic
from types import FrameType
from typing import Any, NamedTuple

from seqctl.policy.text import MAX_TRACEBACK_CHARS, plural, storable
from seqctl.work.attempt import Attempt
from seqctl.worker.frames import other_threads

MAX_STACKS = 200  # in one answer
_ANSWER_WITHIN_S = 2
_OURS = f"{Path(__file__).parent.parent}/"
_LIBRARIES = (
    _OURS,
    "<frozen",
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
)

StackElsewhere = Callable[[Attempt], traceback.StackSummary | None]


class _Place(NamedTuple):
    file: str
    line: int
    function: str


def read_stacks(attempts: Sequence[Attempt], elsewhere: StackElsewhere) -> Iterator[tuple[Attempt, str]]:
    """The masked stack of each attempt that has one. `elsewhere` gives those of other processes."""
    give_up_at = monotonic() + _ANSWER_WITHIN_S
    attempts = attempts[:MAX_STACKS]
    for attempt, places in zip(attempts, _places_here(attempts), strict=True):
        if monotonic() < give_up_at and (remote := elsewhere(attempt)):
            places = [_Place(frame.filename, frame.lineno or 0, frame.name) for frame in remote]
        if places:
            yield attempt, storable("\n".join(_format(places)), MAX_TRACEBACK_CHARS)


def _places_here(attempts: Sequence[Attempt]) -> list[list[_Place]]:
    """Where each attempt is in this process, outermost first."""
    found = []
    with other_threads() as threads:
        # The frames that are executing, from each one inwards.
        executing = {frame: (frames, index) for frames in threads for index, frame in enumerate(frames)}
        calls = {
            frame.f_locals.get("self"): frame for frame in executing if frame.f_code is Attempt.call.__code__
        }
        for attempt in attempts:
            frames = [calls[attempt]] if attempt in calls else list(_awaiting(attempt.task))
            if first := next((frame for frame in frames if frame in executing), None):
                thread, index = executing[first]
                frames = thread[index:]
            found.append([_Place(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames])
    return found


def _awaiting(task: Any) -> Iterator[FrameType]:
    """The frames of a task's chain of awaits, outermost first. `Task.get_stack` gives only the first."""
    awaited = task and task.get_coro()
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)


def _format(places: Sequence[_Place]) -> Iterator[str]:
    """Begin at the handler. Of each stretch in libraries, keep the way in and the innermost frame."""
    # A handler may itself be ours, as with --exec, or be installed as a library.
    own = list(dropwhile(lambda place: place.file.startswith(_OURS), places)) or places
    is_installed = all(place.file.startswith(_LIBRARIES) for place in own)
    for in_library, group in groupby(own, lambda place: place.file.startswith(_LIBRARIES)):
        stretch = list(group)
        if in_library and not is_installed and len(stretch) > 3:
            yield from _lines(stretch[:1])
            yield f"... {plural(len(stretch) - 2, 'frame')} in libraries"
            stretch = stretch[-1:]
        yield from _lines(stretch)


def _lines(places: Iterable[_Place]) -> Iterator[str]:
    for file, line, function in places:
        yield f'File "{file}", line {line}, in {function}'
        if source := linecache.getline(file, line).strip():
            yield f"  {source}"
