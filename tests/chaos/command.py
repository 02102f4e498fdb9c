"""The real `seqctl`, made to die at a chosen moment, or to keep step with a second process that does the same.

    python -m tests.chaos.command PLAN ARGUMENT...

PLAN is JSON, and may have `kill` (the fields of a `Kill`), `pair` (a folder and this process's number in it) and
`sabotage`. Batches are made small, so that a few hundred items take many of them.
"""

import json
import os
import signal
import sqlite3
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from seqctl.admin import changes, export, importing, jsonlines, move
from seqctl.cli.main import main
from seqctl.db import batches, file_loads, queries
from tests.chaos import full_file, shape
from tests.support.waiting import wait_for


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Kill:
    """SIGKILL in the batch that follows `after` items: during its write number `write`, or at its end."""

    after: int
    write: int
    share: float | None  # how far into that write, going by the one before; None is just after it
    _done = _writes = _last_write_s = 0

    @contextmanager
    def around_write(self):
        self._writes += self._done >= self.after
        if (chosen := self._writes == self.write) and self.share is not None:
            threading.Timer(self.share * self._last_write_s, die).start()
        began = time.monotonic()
        yield
        self._last_write_s = time.monotonic() - began
        if chosen:
            die()

    def watch(self, steps, size):
        for step in steps:
            if self._done >= self.after:
                die()
            self._done += size(step)
            yield step


@dataclass
class Pair:
    """Two processes start their batches together, and neither ends before the other has done its own."""

    folder: str
    number: int

    def _meet(self, place):
        Path(self.folder, f"{place}-{self.number}").touch()
        other = [Path(self.folder, f"{name}-{1 - self.number}") for name in (place, "exited")]
        wait_for(lambda: any(map(Path.exists, other)), 120, interval=0.001)

    def watch(self, steps, size):
        self._meet("began")
        yield from steps
        self._meet("ended")


def watch_batches(watch, arguments):
    def wrap(owner, name, size=int):
        plain = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: watch(plain(*args, **options), size))

    for owner in move.Move, importing.Import, file_loads.ResumableLoad:
        wrap(owner, "run")
    wrap(changes, "remove", lambda step: step.changed)
    if "export" in arguments:
        to_file = export.to_file
        export.to_file = lambda store, records, path: to_file(store, watch(records, lambda _: 1), path)


def shrink_batches():
    start = batches.BatchSize.__init__

    def start_small(self, largest=None):
        start(self, shape.BATCH)
        self.size = shape.BATCH

    batches.BatchSize.__init__ = start_small
    jsonlines.by_weight = lambda items, weigh, most: batches.by_weight(items, weigh, shape.BATCH)


def forget_arrivals():
    """The SQL stores keep no record of the batches, imports and lines that they have been given."""
    for dialect in "postgres", "sqlite":
        texts = queries.load_queries("messages", dialect).texts
        texts["mark_received"] = "insert into seqctl.received (batch) values (:batch) "
        texts["mark_received"] += "on conflict (batch) do update set batch = excluded.batch returning batch"
    prepare, load = importing.prepare, file_loads.ResumableLoad.__init__
    importing.prepare = lambda *args, **options: prepare(*args, **options | {"again": True})
    file_loads.ResumableLoad.__init__ = lambda self, lines, destination: load(self, lines, uuid4().hex)


def run():
    plan = json.loads(sys.argv.pop(1))
    shrink_batches()
    sqlite3.connect = full_file.connector(Path.cwd())
    if any(argument.startswith("postgresql://") for argument in sys.argv):
        from seqctl.db import postgres  # slow to import

        postgres.REPLY_TIMEOUT_S = shape.SILENCE_TIMEOUT_S
    if plan.get("sabotage") == "arrival records":
        forget_arrivals()
    with ExitStack() as stack:
        if "kill" in plan:
            from tests.support.steps import around_writes  # slow to import

            kill = Kill(**plan["kill"])
            stack.enter_context(around_writes(kill.around_write))
            watch_batches(kill.watch, sys.argv)
        if "pair" in plan:
            pair = Pair(*plan["pair"])
            stack.callback(Path(pair.folder, f"exited-{pair.number}").touch)
            watch_batches(pair.watch, sys.argv)
        main()


if __name__ == "__main__":
    run()
