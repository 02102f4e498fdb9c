"""The promises, checked against the ledger.

A run whose answer the store accepted held its lease from start to end, so no fault excuses anything that it
did. Any other run is excused only if a fault that could reach its worker came at about that time.
"""

import bisect
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from tests.chaos import shape

AFTERMATH_S = shape.SILENCE_TIMEOUT_S + shape.LEASE_S
CLOCKS_S = 0.005  # the stores keep wall-clock time, to the millisecond


@dataclass(slots=True)
class Item:
    kind: str
    key: str | None = None
    not_before: float = 0.0
    acknowledged: bool = False


class Fault(NamedTuple):
    name: str
    start: float
    end: float
    pid: int | None = None  # the one worker that it hit


class Violation(NamedTuple):
    promise: str
    detail: str


def check(items, runs, faults, stored, finished_outside=()):
    """`items` and `stored` are by serial; `stored` gives the state of what is left in the store."""
    by_item, by_key, by_kind = defaultdict(list), defaultdict(list), defaultdict(list)
    for run in sorted(runs, key=lambda run: run.start):
        item = items[run.serial]
        by_item[run.serial].append(run)
        by_kind[item.kind].append(run)
        if item.key:
            by_key[item.key].append(run)
        if run.start < item.not_before - CLOCKS_S:
            yield Violation("early", f"{run} was due at {item.not_before}")

    def excused(run):
        return not run.accepted and any(
            fault.pid in (None, run.pid)
            and fault.start - AFTERMATH_S < run.end
            and run.asked < fault.end + AFTERMATH_S
            for fault in faults
        )

    for serial, item in items.items():
        own = by_item.get(serial, ())
        if item.acknowledged:
            yield from _accounted_for(serial, item, own, stored.get(serial), finished_outside)
        if sum(run.answer == "completed" for run in own) > 1:
            yield Violation("doubled", f"{item} was completed more than once: {own}")
        elif len(own) > 1:
            yield from _repeats(own, excused)
    for own in by_key.values():
        yield from _in_order([run for run in own if not excused(run)], items)
    yield from _within_concurrency([run for run in by_kind["limited"] if not excused(run)])
    yield from _within_rate(by_kind["rated"])


def check_copies(serials, copies, place):
    """`copies` counts what a store holds, by serial. It must have each of `serials`, and nothing twice."""
    yield from (
        Violation("lost", f"{serial} is missing after {place}") for serial in serials if not copies[serial]
    )
    for serial, count in copies.items():
        if count > 1:
            yield Violation("doubled", f"{serial} is stored {count} times after {place}")


def _accounted_for(serial, item, runs, state, finished_outside):
    if state is None:
        finished = (
            serial in finished_outside if item.kind == "detached" else any(run.returned for run in runs)
        )
        if not finished:
            yield Violation("lost", f"{serial}, {item}, {runs}")
    elif state != "given up" and item.kind != "far":
        yield Violation("stranded", f"{serial} is {state}, {item}")


def _repeats(runs, excused):
    for place, run in enumerate(runs):
        later = [other for other in runs[place + 1 :] if other.asked > run.start]
        if run.accepted and any(other.start < run.end for other in later) and run.answer != "released":
            yield Violation("stale answer", f"{run} was accepted although another had taken over: {later}")
        elif later and run.answer not in ("retry", "released") and not excused(run):
            yield Violation("ran twice", f"{run}, then {later}")


def _in_order(runs, items):
    for run, following in pairwise(runs):
        if following.start < run.end:
            yield Violation("key overlap", f"{run} and {following}")
    # An enqueue that was not acknowledged may have committed at any time.
    for run, following in pairwise(run for run in runs if items[run.serial].acknowledged):
        if following.serial < run.serial:
            yield Violation("key order", f"{run} before {following}")


def _within_concurrency(runs):
    active = []
    for run in runs:
        active = [*(other for other in active if other.end > run.start), run]
        if len(active) > shape.AT_ONCE:
            yield Violation("concurrency", str(active))


def _within_rate(runs):
    """Each claim happened between its `asked` and its `start`."""
    starts = [run.start for run in runs]
    for place, run in enumerate(runs):
        since = run.start - shape.RATE_PER_S + CLOCKS_S
        window = runs[bisect.bisect(starts, since) : place + 1]
        if (count := sum(other.asked > since for other in window)) > shape.RATE_MAX:
            yield Violation("rate", f"{count} claims in the window that ends with {run}")
