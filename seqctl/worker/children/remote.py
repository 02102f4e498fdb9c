"""Inside a child: a copy of the worker's attempt, which passes on to the original whatever reaches the store."""

import threading
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from time import monotonic
from typing import Any

from seqctl.jobs.events import Events
from seqctl.work.attempt import Attempt
from seqctl.worker.children import wire
from seqctl.worker.children.channel import Channel

_PROGRESS_EVERY_S = 0.1  # a handler may report it in a tight loop


class Link:
    """The channel to the worker, for any thread. It ignores a thread that goes on after its attempt has ended."""

    def __init__(self, channel: Channel) -> None:
        self.attempt: Attempt | None = None
        self._channel = channel
        self._lock = threading.RLock()  # held for a whole call, so answers cannot be mixed up
        self._answers: SimpleQueue[tuple[Any, wire.PackedError | None]] = SimpleQueue()
        self._progress: tuple[Any, ...] | None = None  # the latest, while it waits to be sent
        self._progress_at = 0.0

    def call(self, attempt: Attempt, path: str, *arguments: Any, **named: Any) -> Any:
        """Call a method of the worker's attempt, by its dotted path."""
        with self._lock:
            if attempt is not self.attempt:
                return None
            self._channel.send(wire.CALL, path, arguments, named)
            result, error = self._answers.get()
        if error:
            raise error.unpack()
        return result

    def answered(self, result: Any, error: wire.PackedError | None) -> None:
        self._answers.put((result, error))

    def save_progress(self, attempt: Attempt, arguments: tuple[Any, ...]) -> None:
        with self._lock:
            if attempt is not self.attempt:
                return
            is_planned, self._progress = self._progress is not None, arguments
            if is_planned:
                return
            # At once if possible, since the handler's next call may hold the GIL for a long time.
            if (wait_s := self._progress_at + _PROGRESS_EVERY_S - monotonic()) <= 0:
                self._send_progress()
            else:
                threading.Timer(wait_s, self._send_progress).start()

    def _send_progress(self) -> None:
        with self._lock:
            arguments, self._progress = self._progress, None
            if arguments is not None:
                self._progress_at = monotonic()
                self._channel.send(wire.NOTE, "save_progress", arguments, {})

    def end(self, ending: wire.Ending) -> None:
        with self._lock, suppress(OSError):  # the worker has gone, which the main thread sees too
            self.attempt, self._progress, self._progress_at = None, None, 0.0
            self._channel.send(wire.ENDED, *ending)


class _Services:
    """Listeners run here, beside the handler. Every other service is the worker's."""

    def __init__(self, link: Link, events: Events) -> None:
        self.link = link
        self.events = events
        self.attempt: Any = None

    def __getattr__(self, name: str) -> Any:
        return partial(self.link.call, self.attempt, f"{wire.SERVICES}.{name}")


@cache
def _remote_class(kind: Any) -> Any:
    class Remote(kind):  # type: ignore[misc]
        def save_progress(self, *arguments: Any) -> None:
            super().save_progress(*arguments)
            self.services.link.save_progress(self, arguments)

        def detach(self, external_id: str) -> None:
            self.services.link.call(self, "detach", external_id)

    return Remote


def remote_attempt(kind: type[Attempt], link: Link, events: Events, **fields: Any) -> Attempt:
    """Make the copy, as the attempt that `link` now serves."""
    attempt: Attempt
    if wire.SERVICES in kind.__struct_fields__:
        services = _Services(link, events)
        attempt = services.attempt = _remote_class(kind)(**fields, services=services)
    else:
        attempt = kind(**fields)
    link.attempt = attempt
    return attempt
