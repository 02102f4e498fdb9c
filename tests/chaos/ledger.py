"""What workers write down as they go: one append-only file each, which survives SIGKILL."""

import json
import math
import os
import struct
import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tests.chaos.shape import LEASE_S

ASKED, START, END, ANSWER = range(4)
OUTCOMES = ("refused", "completed", "retry", "failed", "detached", "released")

_ENTRY = struct.Struct("<BIqBd")  # event, serial, token, detail, time


@dataclass(slots=True)
class Run:
    """One call of a handler. Times are time.monotonic(), which all processes share."""

    serial: int
    pid: int
    asked: float
    start: float
    end: float = math.inf
    returned: bool = False
    answer: str | None = None  # what the store accepted for it, or "refused"

    @property
    def accepted(self):
        return self.answer not in (None, "refused")


class Tick(NamedTuple):
    """A tick of a schedule that its store recorded as run."""

    app: str
    planned: float  # on the store's clock
    at: float


class Writer:
    """A worker's child processes write to its file."""

    def __init__(self, pid):
        self._file = os.open(f"ledger-{pid}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write(self, event, attempts_and_details, at=None):
        at = at or time.monotonic()
        entries = (
            _ENTRY.pack(event, json.loads(a.row.raw)["n"], a.row.token, d, at)
            for a, d in attempts_and_details
        )
        os.write(self._file, b"".join(entries))


def write_tick(app, planned):
    with open("ticks", "a") as file:
        file.write(f"{app} {planned} {time.monotonic()}\n")


def read_ticks(folder):
    return [Tick(app, float(planned), float(at)) for app, planned, at in _lines(folder / "ticks")]


def _lines(path):
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


@contextmanager
def noting_stalls():
    """A call to the store that takes half a lease is a fault too, although the machine caused it and not we."""
    began = time.monotonic()
    try:
        yield began
    finally:
        if (ended := time.monotonic()) - began > LEASE_S / 2:
            with open("stalls", "a") as file:
                file.write(f"{began} {ended} {os.getpid()}\n")


def read_stalls(folder):
    return [(float(began), float(ended), int(pid)) for began, ended, pid in _lines(folder / "stalls")]


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("ledger-*"))


def read_runs(folder):
    runs = []
    for path in folder.glob("ledger-*"):
        pid, data = int(path.name.partition("-")[2]), path.read_bytes()
        asked, latest = {}, {}
        for event, serial, token, detail, at in _ENTRY.iter_unpack(
            data[: len(data) - len(data) % _ENTRY.size]
        ):
            if event == ASKED:
                asked[serial, token] = at
            elif event == START:
                runs.append(run := Run(serial, pid, asked[serial, token], at))
                latest[serial, token] = run
            elif (run := latest.get((serial, token))) and event == END:
                run.end, run.returned = at, bool(detail)
            elif run and not run.answer:
                run.answer = OUTCOMES[detail]
    return runs
