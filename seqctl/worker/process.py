"""What a worker needs from its process, in a form that no handler can break: signals, a loop, open files."""

import asyncio
import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NoReturn

from seqctl.errors import InvalidInputError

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


class ForkGuard:
    """Ends a process that a handler forked and that returned from it, which would go on as a second worker."""

    def __init__(self) -> None:
        self.in_child = False

    def watching(self) -> AbstractContextManager[None]:
        return after_fork(lambda: setattr(self, "in_child", True))

    def exit_child(self, error: BaseException | None) -> NoReturn:
        """Exit as a script that ended this way would."""
        code = 1
        try:
            if error is None or (isinstance(error, SystemExit) and isinstance(error.code, int | None)):
                code = getattr(error, "code", None) or 0
            else:
                traceback.print_exception(error)
            sys.stdout.flush()
        finally:
            os._exit(code & 255)


class _StopRequests:
    """A signal handler that reports the first stop signal, and each SIGTERM or SIGINT after the first of those.

    SIGHUP never counts as a repeat: a closing terminal sends it twice, and systemd may send it with SIGTERM.
    """

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report
        self._seen: list[int] = []

    def __call__(self, number: int, frame: object) -> None:
        is_repeat = number != signal.SIGHUP and any(seen != signal.SIGHUP for seen in self._seen)
        self._seen.append(number)
        if is_repeat or len(self._seen) == 1:
            self._report()


@contextmanager
def taking_signals(on_signal: Callable[[], None]) -> Iterator[None]:
    """Call `on_signal` for SIGTERM, SIGINT and SIGHUP. Does nothing outside the main thread.

    SIGHUP is left alone if it is ignored, as under nohup, or if the program has its own handler for it. A forked
    child gets the previous handlers back, so that it can be terminated.
    """
    numbers = [signal.SIGTERM, signal.SIGINT]
    if (hangup := signal.getsignal(signal.SIGHUP)) == signal.SIG_DFL or isinstance(hangup, _StopRequests):
        numbers.append(signal.SIGHUP)
    requests, is_main = _StopRequests(on_signal), threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, requests) for number in numbers if is_main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    try:
        with after_fork(restore):
            yield
    finally:
        restore()


def ignoring_stop_signals() -> AbstractContextManager[None]:
    """They are caught, since a program that is started meanwhile would inherit SIG_IGN and could not be stopped."""
    return taking_signals(lambda: None)


def green_threads_error() -> InvalidInputError | None:
    """A worker needs real threads. With gevent's or eventlet's in their place, it would hang at its start."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_module_patched("threading"):
        call = "gevent's patch_all()"
    elif eventlet and any(map(eventlet.is_monkey_patched, ("thread", "select"))):
        call = "eventlet's monkey_patch()"
    else:
        return None
    return InvalidInputError(
        f"A worker needs real threads, and {call} has replaced them.\n"
        "Move that call to a module that only the web server imports, such as wsgi.py.\n"
        "Enqueueing from a patched process works."
    )


def refuse_green_threads() -> None:
    if error := green_threads_error():
        raise error


@contextmanager
def own_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """An event loop on a thread. It goes on if a handler stops it, or calls sys.exit() in a task of its own."""
    import uvloop

    refuse_green_threads()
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
