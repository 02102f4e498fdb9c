"""The app that these tests' workers run. A payload says what to do, and a ledger records what was done.

The job types and the message queues are both called `plain` (def) and `awaited` (async def).
"""

import asyncio
import ctypes
import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from pkgutil import resolve_name

from seqctl import App, NonRetryableError, RetryAfterError

for target, value in json.loads(os.environ.get("PATCHES", "{}")).items():
    module, _, constant = target.rpartition(".")
    getattr(resolve_name(module), constant)
    setattr(resolve_name(module), constant, value)

if shift_s := int(os.environ.get("CLOCK_SHIFT_S", 0)):
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + shift_s * 10**9
    time.time = lambda: time.time_ns() / 1e9

app = App()
ledger = os.open("ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def number_of(work):
    return work.attempt if hasattr(work, "attempt") else work.read_count


def record(event, work, **more):
    entry = {"event": event, "name": work.payload["name"], "attempt": number_of(work), "pid": os.getpid()}
    os.write(ledger, json.dumps(entry | {"at": time.monotonic()} | more).encode() + b"\n")


def is_open(work):
    gate = work.payload.get("gate", "gate")
    return Path(gate).exists() or Path(f"{gate}-{os.getpid()}").exists()


def first_time(work):
    marker = Path(f"{work.payload['name']}.ran")
    return not marker.exists() and not marker.touch()


class Unspeakable(Exception):
    def __str__(self):
        raise SystemExit(0)


class Speechless(Exception):
    def __str__(self):
        threading.Event().wait()


class Evasive(RetryAfterError):
    delay_ms = property(lambda self: 1 / 0, lambda self, value: None)


class Shapeless:
    __class__ = property(lambda self: 1 / 0)


ERRORS = {
    "value": lambda work: ValueError(work.payload.get("text", "no")),
    "final": lambda work: NonRetryableError("no"),
    "cancelled": lambda work: asyncio.CancelledError(),
    "interrupt": lambda work: KeyboardInterrupt(),
    "exit": lambda work: SystemExit(0),
    "generator_exit": lambda work: GeneratorExit(),
    "stop_iteration": lambda work: StopIteration(),
    "group": lambda work: BaseExceptionGroup("several", [SystemExit(), ValueError()]),
    "unspeakable": lambda work: Unspeakable(),
    "speechless": lambda work: Speechless(),
    "evasive": lambda work: Evasive(1),
    "huge": lambda work: ValueError("x" * 8_000_000),
    "escaped": lambda work: ValueError(json.loads(work.payload["text"])),
    "settings": lambda work: ValueError(f"cannot use {app.settings.db_dsn} or {app.settings.redis_dsn}"),
}


class Plain:
    def nothing(work):
        pass

    def fail(work):
        raise ERRORS[work.payload.get("error", "value")](work)

    def fail_once(work):
        if number_of(work) == 1:
            raise ValueError("once")

    def fail_holding_memory(work):
        ballast = b"x" * 10_000_000
        raise ValueError(len(ballast))

    def recurse(work):
        Plain.recurse(work)

    def sleep(work):
        time.sleep(work.payload["s"])

    def spin(work):
        until = time.monotonic() + work.payload["s"]
        while time.monotonic() < until:
            pass

    def hold_the_gil(work):
        ctypes.PyDLL(None).sleep(work.payload["s"])
        time.sleep(0.3)

    def wait(work):
        """For the gate, or else for its signal."""
        while not is_open(work):
            if work.signal.wait(0.01):
                record("signalled", work)
                return

    def wait_deafly(work):
        while not is_open(work):
            time.sleep(0.01)

    def wait_deafly_then_fail(work):
        Plain.wait_deafly(work)
        raise NonRetryableError("late")

    def hang(work):
        threading.Event().wait()

    def kill(work):
        os.kill(os.getpid(), signal.SIGKILL)

    def vanish(work):
        os._exit(0)

    def start_a_child_and_die(work):
        record("child", work, child=subprocess.Popen(["sleep", "600"]).pid)
        Plain.kill(work)

    def close_output(work):
        sys.stdout.close()
        sys.stderr.close()

    def fork(work):
        if (pid := os.fork()) == 0:
            if work.payload["child"] != "returns":
                raise SystemExit(7) if work.payload["child"] == "exits" else ValueError()
            return
        record("child", work, code=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    def use_multiprocessing(work):
        logging.getLogger("tasks").warning("so that threading learns of this thread")
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        quick = context.Process(target=int)
        slow = context.Process(target=lambda: (ready.set(), time.sleep(600)))
        quick.start()
        slow.start()
        ready.wait()
        slow.terminate()
        quick.join()
        slow.join()
        record("child", work, code=[quick.exitcode, slow.exitcode])


async def exit_in_a_task():
    sys.exit(0)


class Awaited:
    async def wait(work):
        while not is_open(work):
            await asyncio.sleep(0.01)

    async def hang(work):
        await asyncio.Event().wait()

    async def hang_on_a_thread(work):
        await asyncio.to_thread(threading.Event().wait)

    async def swallow_cancellation(work):
        while True:
            try:
                await asyncio.sleep(600)
            except asyncio.CancelledError:
                continue

    async def stop_the_loop(work):
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0.01)

    async def exit_in_a_task(work):
        await asyncio.create_task(exit_in_a_task())

    async def cancel_itself(work):
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    async def cancel_the_others(work):
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()


RESULTS = {
    "generator": lambda: (n for n in [1]),
    "coroutine": lambda: exit_in_a_task(),
    "shapeless": Shapeless,
    "false": lambda: False,
    "exception": ValueError,
}


def action_of(work):
    record("start", work)
    return (
        "nothing" if work.payload.get("once") and not first_time(work) else work.payload.get("do", "nothing")
    )


def plain(work):
    getattr(Plain, action_of(work))(work)
    record("end", work)
    return RESULTS[work.payload["result"]]() if "result" in work.payload else None


async def awaited(work):
    if hasattr(Awaited, action := action_of(work)):
        await getattr(Awaited, action)(work)
    else:
        getattr(Plain, action)(work)
    record("end", work)


def exhausted(message, error):
    if isinstance(message.payload, dict) and (action := message.payload.get("hook")):
        record("hook", message)
        getattr(Plain, action)(message)


for handler in (plain, awaited):
    app.job(handler.__name__)(handler)
    app.consumer(handler.__name__, on_exhausted=exhausted)(handler)

app.job("quiet")(lambda job: None)
app.consumer("quiet")(lambda message: None)

if os.environ.get("HANGING_LISTENER"):
    app.on("completed")(lambda event: (record("listener", event.job), threading.Event().wait()))
