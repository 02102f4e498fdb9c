"""One store's run: push work through a seeded series of faults, let it come to rest, and check it."""

import json
import math
import random
import time
from collections import Counter
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from seqctl import UnreachableError
from seqctl.records import Scope
from tests.chaos import ledger, shape
from tests.chaos.checker import Fault, Violation, check, check_apps, check_copies, check_ticks
from tests.chaos.drills import Operator
from tests.chaos.producers import Producers
from tests.chaos.stores import ARENAS
from tests.support.waiting import wait_for


class Result(NamedTuple):
    figures: dict
    faults: Counter
    violations: list
    commands: Counter  # the kills and doublings that landed in mid-command
    partners: Counter  # moves there and back, by the other store's backend


def run(
    store, folder, *, seed, items, faults, only=None, drills=(), sabotage="", rest_s=30, say=lambda text: None
):
    """`only` narrows the kinds of fault, and `drills` are spread over them.

    Work that has not moved for `rest_s` at the end counts as stranded.
    """
    chance, began = random.Random(f"{seed} {store}"), time.monotonic()
    kinds = only or ARENAS[store].faults
    series = list(chain.from_iterable(chance.sample(kinds, len(kinds)) for _ in range(faults)))[:faults]
    with ARENAS[store](folder, chance, sabotage) as arena:
        arena.start()
        at_work = time.monotonic()
        operator = arena.enter_context(Operator(arena, random.Random(f"{seed} {store} drills"), sabotage))
        with (
            Producers(
                arena.new_app, seed, batch=min(1000, max(20, items // max(1, faults) // 20))
            ) as producers,
            operator.in_background() as start_drill,
        ):
            arena.producers, history, started = producers, [], []
            for number, name in enumerate(series, 1):
                producers.quota = items * number // faults
                _await_progress(arena)
                started += map(start_drill, drills[len(started) : math.ceil(len(drills) * number / faults)])
                history.append(_inject(arena, name))
                _await_quota(producers)
                say(f"{store} {number}/{faults} {name}: {producers.acknowledged:,} items")
            producers.quota = items
            for drill in [*started, *map(start_drill, drills[len(started) :])]:
                drill.result()
            _await_quota(producers)
            producers.stop()
            _await_rest(arena, rest_s)
        ended = time.monotonic()
        exits = [
            Violation("worker exited", w.output[-500:])
            for w in arena.workers + arena.billing
            if not w.alive or w.stop()
        ]
        left = _stored(arena.app)
    stored, copies = dict(left), Counter(serial for serial, _ in left)
    runs = ledger.read_runs(folder)
    stalls = [Fault("stall", *stall) for stall in ledger.read_stalls(folder)]
    excuses = [fault for fault in history if fault.name != "deploy"] + stalls
    violations = [
        *exits,
        *check(producers.items, runs, excuses, stored, producers.finished_outside, arena.loosened),
    ]
    violations += check_apps(producers.items, runs, {worker.pid for worker in arena.billing})
    ticks = ledger.read_ticks(folder)
    if arena.billing:
        violations += check_ticks(ticks, excuses, at_work, ended)
    violations += [*operator.violations, *check_copies((), copies, "the run")]
    planned = sum(run.answer == "retry" for run in runs)
    given_up = [serial for serial, state in stored.items() if state == "given up"]
    figures = {
        "acknowledged": producers.acknowledged,
        "faults": len(history),
        "commands killed": sum(n for name, n in operator.landed.items() if name.startswith("kill")),
        "commands doubled": sum(n for name, n in operator.landed.items() if name.startswith("double")),
        "not in mid-command": operator.missed.total(),
        "refused commands": operator.shell.failures,
        "stalled calls": len(stalls),
        "refused calls": len(producers.errors),
        "handler runs": len(runs),
        "overruns": sum(
            producers.items[run.serial].kind.startswith("slow") and run.end - run.start > shape.TIMEOUT_S
            for run in runs
        ),
        "ticks": len(ticks),
        "retries": planned,
        "repeats": len(runs) - planned - len({run.serial for run in runs}),
        "waiting": len(stored) - len(given_up),
        "given up": len(given_up),
        "given up by faults": sum(producers.items[serial].kind != "doomed" for serial in given_up),
        "lost": sum(violation.promise == "lost" for violation in violations),
        "doubled": sum(violation.promise == "doubled" for violation in violations),
        "violations": len(violations),
        "seconds": round(time.monotonic() - began),
    }
    return Result(figures, Counter(series), violations, operator.landed, operator.partners)


def _inject(arena, name):
    start = time.monotonic()
    pid = getattr(arena, name)()
    return Fault(name, start, time.monotonic(), pid)


def _await_progress(arena):
    """So that the next fault hits a system at work."""
    acknowledged, size = arena.producers.acknowledged, ledger.size(arena.folder)
    wait_for(
        lambda: arena.producers.acknowledged > acknowledged and ledger.size(arena.folder) > size,
        120,
        what="work to resume",
    )


def _await_quota(producers):
    wait_for(lambda: producers.acknowledged >= producers.quota, 600, what="the producers")


def _await_rest(arena, rest_s):
    items, size, moved_at = arena.producers.items, 0, time.monotonic()
    while time.monotonic() - moved_at < rest_s:
        time.sleep(0.2)
        if size < (size := ledger.size(arena.folder)):
            moved_at = time.monotonic()
        elif all(state == "given up" or items[n].kind == "far" for n, state in _stored(arena.app)):
            return


def _stored(app):
    for _ in range(20):
        with suppress(UnreachableError):  # the last fault may have left connections half-open
            return _states(app)
    return _states(app)


def _states(app):
    """The serial and state of each item that is in the store."""
    states, driver = [], app.driver
    for message in chain.from_iterable(page for queue in driver.queues() for page in driver.scan(queue)):
        states.append((json.loads(message.raw)["n"], "queued"))
    for letter in chain.from_iterable(driver.dead.scan(Scope())):
        states.append((json.loads(letter.raw)["n"], "given up"))
    for job in chain.from_iterable(app.stores.jobs.scan(Scope()) if app.stores.db else ()):
        states.append(
            (json.loads(job.raw)["n"], "given up" if job.stored_state == "failed" else job.stored_state)
        )
    return states
