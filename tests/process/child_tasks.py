"""More handlers for the app of `tasks.py`, to see from inside a child what a handler can do there."""

import ctypes
import os
import subprocess
import threading
import time
from dataclasses import dataclass

from seqctl import Job, RetryAfterError
from tests.process.tasks import Plain, app, record

hoard = []


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined")
        self.code = code


def action(function):
    setattr(Plain, function.__name__, function)


@action
def segfault(work):
    ctypes.string_at(0)


@action
def spawn_and_hold_the_gil(work):
    spawned = [
        subprocess.Popen(["sleep", "600"], start_new_session=own).pid for own in work.payload["sessions"]
    ]
    work.progress(0.25)
    record("holding", work, spawned=spawned)
    ctypes.PyDLL(None).sleep(600)


@action
def grow(work):
    hoard.append(b"x" * (work.payload["mb"] << 20))


@action
def wait_for_stopping(work):
    while not work.stopping:
        time.sleep(0.01)


@action
def detach_without_return(work):
    work.detach("ticket-7")


@action
def chain(work):
    if number := work.payload["left"]:
        app.enqueue("plain", work.payload | {"left": number - 1}, dedupe_key="chain")


@action
def decline(work):
    raise Declined("visa", code=51)


@action
def come_back_later(work):
    raise RetryAfterError(3_600_000, "busy")


@dataclass
class Order:
    name: str
    result: str


@app.job("typed", isolate=True)
def typed(job: Job[Order]):
    return {"order": job.payload, "lock": threading.Lock()}[job.payload.result]


def note_event(event):
    with open("events", "a") as file:
        error = event.error and (type(event.error).__name__, vars(event.error))
        print(event.name, os.getpid(), event.job.payload, event.result, error, sep="|", file=file)


if os.environ.get("LISTEN"):
    for name in ("started", "completed", "failed"):
        app.on(name)(note_event)
