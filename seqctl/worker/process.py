"""What a worker needs from its process, in a form that no handler can break: signals, a loop, open files."""

import asyncio
import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

_in_forked_child: list[Callable[[], None]] = []


def _after_fork() -> None:
    while _in_forked_child:
        _in_forked_child.pop()()


os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def after_fork(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` in any child that is forked meanwhile."""
    _in_forked_child.append(action)
    try:
        yield
    finally:
        with suppress(ValueError):
            _in_forked_child.remove(action)


def end_forked_child(error: BaseException | None) -> NoReturn:
    """A handler's child has left the handler. It ends as a script would, instead of becoming a second worker."""
    code = 1
    try:
        if error is None or (isinstance(error, SystemExit) and isinstance(error.code, int | None)):
            code = getattr(error, "code", None) or 0
        else:
            traceback.print_exception(error)
        sys.stdout.flush()
    finally:
        os._exit(code & 255)


@contextmanager
def taking_signals(on_signal: Callable[[], None]) -> Iterator[None]:
    """SIGTERM and SIGINT. A handler's children get the old behaviour back, so that they can be terminated."""
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: on_signal()) for number in numbers}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    try:
        with after_fork(restore):
            yield
    finally:
        restore()


@contextmanager
def own_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """An event loop on a thread. It goes on if a handler stops it, or calls sys.exit() in a task of its own."""
    import uvloop

    loop, ended = uvloop.new_event_loop(), threading.Event()

    def serve() -> None:
        while not ended.is_set():
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        loop.close()

    def end() -> None:
        ended.set()
        loop.stop()

    thread = threading.Thread(target=serve, name="seqctl-loop", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(end)
        thread.join(0.2)


def allow_open_files(count: int) -> None:
    """The usual soft limit of 1,024 is too low for many commands or requests at once."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
