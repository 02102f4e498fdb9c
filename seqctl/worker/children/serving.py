"""Inside a child: running one attempt at a time, on the same executors as in a worker.

One thread takes attempts from the worker, and calls plain handlers itself. The main thread listens to the control
channel, so that it can tell a running handler to stop.

What a handler asks of the store for its own attempt is passed to the worker.
"""

import inspect
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import cache
from typing import Any, NamedTuple, NoReturn

from seqctl.policy.outcomes import COMPLETED
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler
from seqctl.work.judging import after_error, after_result, proves_done
from seqctl.worker.children import wire
from seqctl.worker.children.channel import Channel
from seqctl.worker.children.family import kill_family
from seqctl.worker.children.origin import Host, load_origin
from seqctl.worker.children.remote import Link, remote_attempt
from seqctl.worker.children.stacks import report_stacks
from seqctl.worker.executors.coroutine import CoroutineExecutor
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.executors.thread import ThreadExecutor
from seqctl.worker.exhausted import call_hook
from seqctl.worker.handlers import Handlers
from seqctl.worker.log import Log
from seqctl.worker.options import WorkerOptions
from seqctl.worker.process import ForkGuard, after_fork, ignoring_stop_signals, own_loop
from seqctl.worker.resources import Resources
from seqctl.worker.state import WorkerState

_LISTENERS_WAIT_S = 0.4  # at the exit, for async listeners of "started"


class Loaded(NamedTuple):
    app: Host
    handlers: dict[tuple[str, str], Handler]  # by kind and name
    state: WorkerState


def load(pickled_origin: bytes) -> Loaded:
    """Import the app, and select the same handlers as the worker did."""
    app, origin = load_origin(pickled_origin)
    state, options = WorkerState(0), WorkerOptions(**origin.options, log=Log())
    selected = Handlers(app.client, options, state, Resources()).select()
    handlers = (*selected.jobs, *selected.consumers, *selected.schedules)
    return Loaded(app, {(handler.kind.name, handler.name): handler for handler in handlers}, state)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # a handler may have replaced it with anything
            stream.flush()


class Server:
    def __init__(self, channel: Channel, control: Channel, stacks: int, loaded: Loaded) -> None:
        self._channel = channel
        self._control = control
        self._stacks = stacks
        self._loaded = loaded
        self._events = loaded.app.client.stores.events
        self._link = Link(channel)
        self._loop = HandlerLoop()
        self._fork_guard = ForkGuard()
        self._threads = ThreadExecutor(self._on_end, self._loop)
        self._coroutines = CoroutineExecutor(self._on_end, self._loop)

    def run(self) -> NoReturn:
        """Until the worker closes the control channel."""
        link, loaded = self._link, self._loaded
        report_stacks(self._stacks, lambda: getattr(link.attempt, "task", None))
        with (
            own_loop() as loop,
            ignoring_stop_signals(),
            self._events.on_loop(loop),
            self._fork_guard.watching(),
            after_fork(self._channel.close),
            after_fork(self._control.close),
            loaded.app.client.registry.in_use(),
        ):
            self._loop.attach(loop)
            actions: dict[str, Callable[..., None]] = {
                wire.ANSWER: link.answered,
                wire.ABORT: self._abort,
                wire.STOPPING: loaded.state.stop,
            }
            with suppress(EOFError, OSError):
                threading.Thread(target=self._take_attempts, name="seqctl-handler", daemon=True).start()
                while True:
                    name, *arguments = self._control.receive()
                    actions[name](*arguments)
            self._exit()

    def _take_attempts(self) -> None:
        try:
            self._channel.send(wire.READY, None, set(self._loaded.handlers))
            while True:
                Context().run(self._start, *self._channel.receive())
        except (EOFError, OSError):
            pass  # the worker has gone, which the main thread sees too
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _exit(self) -> NoReturn:
        if self._link.attempt:  # the worker has died
            kill_family(os.getpid())
        give_up_at = time.monotonic() + _LISTENERS_WAIT_S
        while self._events.busy and time.monotonic() < give_up_at:
            time.sleep(0.01)
        flush_output()
        os._exit(0)

    def _start(
        self,
        kind: type[Attempt],
        key: tuple[str, str],
        fields: dict[str, Any],
        exhausted_by: wire.PackedError | None,
    ) -> None:
        handler = self._loaded.handlers[key]
        attempt = remote_attempt(kind, self._link, self._events, handler=handler, **fields)
        if exhausted_by:
            self._run_hook(attempt, exhausted_by.unpack())
        elif _is_async(handler):
            self._coroutines.submit([attempt])
        else:
            self._threads.run_here(attempt)

    def _run_hook(self, attempt: Attempt, cause: BaseException) -> None:
        try:
            call_hook(attempt, cause, self._loop, lambda: not attempt.aborted)
        except BaseException as error:
            self._on_end(attempt, None, error)
        else:
            self._on_end(attempt, None, None)

    def _abort(self, will_be_killed: bool) -> None:
        """Tell the handler to stop. If it cannot notice, there is no reason to wait for the kill."""
        if not (attempt := self._link.attempt):
            return
        attempt.aborted = True
        if will_be_killed and attempt.signal_event is None and attempt.task is None:
            flush_output()
            kill_family(os.getpid())
        attempt.signal.set()
        self._coroutines.cancel(attempt)

    def _on_end(self, attempt: Attempt, result: Any, error: BaseException | None) -> None:
        if self._fork_guard.in_child:
            self._fork_guard.exit_child(error)
        # Judged here, where the error still has its traceback.
        outcome = after_result(attempt, result) if error is None else after_error(attempt, error)
        options, is_heard = attempt.handler.options, bool(self._events.listeners)
        flush_output()
        self._link.end(
            wire.Ending(
                outcome and wire.pack_outcome(outcome),
                wire.pack_value(result) if not outcome and is_heard else None,
                wire.pack_value(attempt.payload) if is_heard else None,
                wire.own_fields(attempt)
                | {"may_give_up": not proves_done(attempt, COMPLETED), "kept_result": attempt.kept_result},
                _memory_mb() if "max_memory_mb" in options else 0,
            )
        )


@cache
def _is_async(handler: Handler) -> bool:
    return inspect.iscoroutinefunction(handler.function)


def _memory_mb() -> float:
    """Resident memory: now on Linux, and elsewhere its peak."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * resource.getpagesize() / 2**20
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )
