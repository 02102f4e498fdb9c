"""What workers write down as they go: one append-only file each, which survives SIGKILL."""

import math
import os
import struct
import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests.chaos.shape import LEASE_S

START, END, ANSWER = range(3)
OUTCOMES = ("refused", "completed", "retry", "failed", "detached", "released")

_ENTRY = struct.Struct("<BIqBdd")  # event, serial, token, detail, time, when the claim was sent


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


class Writer:
    def __init__(self):
        self._file = os.open(f"ledger-{os.getpid()}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write(self, event, works_and_details, asked=0.0):
        now = time.monotonic()
        entries = (
            _ENTRY.pack(event, w.payload["n"], w.row.token, d, now, asked) for w, d in works_and_details
        )
        os.write(self._file, b"".join(entries))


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
    lines = (folder / "stalls").read_text().splitlines() if (folder / "stalls").exists() else []
    return [(float(began), float(ended), int(pid)) for began, ended, pid in map(str.split, lines)]


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("ledger-*"))


def read_runs(folder):
    runs = []
    for path in folder.glob("ledger-*"):
        pid, data = int(path.name.partition("-")[2]), path.read_bytes()
        latest = {}
        for event, serial, token, detail, at, asked in _ENTRY.iter_unpack(
            data[: len(data) - len(data) % _ENTRY.size]
        ):
            if event == START:
                runs.append(run := Run(serial, pid, asked, at))
                latest[serial, token] = run
            elif (run := latest.get((serial, token))) and event == END:
                run.end, run.returned = at, bool(detail)
            elif run and not run.answer:
                run.answer = OUTCOMES[detail]
    return runs
