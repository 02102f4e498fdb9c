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
SCAN_S = 0.1  # a claim that was sent before a limit came back may start this much later
SILENT_S = 6  # for a schedule; a busy machine may make a few ticks collapse into one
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


def check(items, runs, faults, stored, finished_outside=(), loosened=()):
    """`items` and `stored` are by serial; `stored` gives the state of what is left in the store.

    `loosened` has the spans of time in which only workers with the looser limits were up.
    """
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
        return not run.accepted and _is_near(
            [f for f in faults if f.pid in (None, run.pid)], run.asked, run.end
        )

    def times_limit(run):
        return (
            shape.LOOSER
            if any(start < run.start and run.asked < end + SCAN_S for start, end in loosened)
            else 1
        )

    for serial, item in items.items():
        own = by_item.get(serial, ())
        if item.acknowledged:
            yield from _accounted_for(serial, item, own, stored.get(serial), finished_outside)
        if sum(run.answer == "completed" for run in own) > 1:
            yield Violation("doubled", f"{item} was completed more than once: {own}")
        elif len(own) > 1:
            yield from _repeats(own, excused)
            yield from _after_overruns(own, excused) if item.kind.startswith("slow") else ()
    for own in by_key.values():
        yield from _in_order([run for run in own if not excused(run)], items)
    yield from _within_concurrency([run for run in by_kind["limited"] if not excused(run)], times_limit)
    yield from _within_rate(by_kind["rated"], times_limit)


def _is_near(faults, start, end):
    return any(fault.start - AFTERMATH_S < end and start < fault.end + AFTERMATH_S for fault in faults)


def check_apps(items, runs, billing_pids):
    """Both apps have a type `plain`, and no fault excuses one for running the other's."""
    for run in runs:
        if (items[run.serial].kind == "billing") != (run.pid in billing_pids):
            yield Violation("wrong app", f"{run} ran {items[run.serial]}")


def check_ticks(ticks, faults, began, ended):
    """Each app's schedule runs each tick once, and does not fall silent, whichever version is in force."""
    for app in (shape.SHOP, shape.BILLING):
        own = sorted(tick for tick in ticks if tick.app == app)
        for tick, following in pairwise(own):
            if following.planned - tick.planned < min(shape.PERIOD_S.values()) - CLOCKS_S:
                yield Violation("tick doubled", f"{tick} and {following}")
        for start, end in pairwise(sorted([began, *(tick.at for tick in own), ended])):
            if end - start > SILENT_S and not _is_near(faults, start, end):
                yield Violation("schedule silent", f"that of {app}, from {start} to {end}")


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


def _after_overruns(runs, excused):
    for run, following in pairwise(runs):
        if following.start < run.end and not excused(run):
            yield Violation("overlapped itself", f"{run} and {following}")
        elif run.returned and not excused(run):
            yield Violation("ran twice", f"{run} had finished the work before {following}")


def _in_order(runs, items):
    for run, following in pairwise(runs):
        if following.start < run.end:
            yield Violation("key overlap", f"{run} and {following}")
    # An enqueue that was not acknowledged may have committed at any time.
    for run, following in pairwise(run for run in runs if items[run.serial].acknowledged):
        if following.serial < run.serial:
            yield Violation("key order", f"{run} before {following}")


def _within_concurrency(runs, times_limit):
    active = []
    for run in runs:
        active = [*(other for other in active if other.end > run.start), run]
        if len(active) > shape.AT_ONCE * times_limit(run):
            yield Violation("concurrency", str(active))


def _within_rate(runs, times_limit):
    """Each claim happened between its `asked` and its `start`."""
    starts = [run.start for run in runs]
    for place, run in enumerate(runs):
        since = run.start - shape.RATE_PER_S + CLOCKS_S
        window = runs[bisect.bisect(starts, since) : place + 1]
        if (count := sum(other.asked > since for other in window)) > shape.RATE_MAX * times_limit(run):
            yield Violation("rate", f"{count} claims in the window that ends with {run}")
