"""Knowing whether the network is there."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from seqctl.errors import InvalidInputError
from seqctl.policy.outcomes import describe

_TIMEOUT_S = 3
FRESH_S = 0.25


class NetworkMonitor(Protocol):
    """Pass one as `App(network=...)`. Without one, a worker is always online."""

    def is_online(self) -> bool:
        """Called before each claim and after each failure, so it should answer from memory."""

    def subscribe(self, listener: Callable[[], None]) -> Callable[[], None] | None:
        """Call `listener` whenever the answer changes. May return a function that unsubscribes."""


class Network:
    """A worker's view of the network. A monitor that raises must neither stop all work nor flood the log."""

    def __init__(self, monitor: NetworkMonitor | None, warn: Callable[[str, str], None]) -> None:
        self.can_recheck = isinstance(monitor, Probe)
        self._monitor = monitor
        self._warn = warn
        self._warned = False

    def is_online(self) -> bool:
        try:
            online, self._warned = self._monitor is None or bool(self._monitor.is_online()), False
        except Exception as error:
            if not self._warned:
                self._warn("warning", f"The network monitor raised {describe(error)}")
            online = self._warned = True
        return online

    def is_online_now(self) -> bool:
        """Like `is_online`, but the built-in probe is asked afresh, which may block."""
        if isinstance(self._monitor, Probe):
            self._monitor.recheck()
        return self.is_online()

    def subscribe(self, listener: Callable[[], None]) -> Callable[[], None] | None:
        return self._monitor.subscribe(lambda *_: listener()) if self._monitor else None


class Probe:
    """Online while a HEAD request gets a 2xx, or a tcp://host:port accepts."""

    def __init__(self, probe: str | None = None, every_ms: float = 15_000) -> None:
        from urllib.parse import urlsplit

        try:
            url = self._url = urlsplit(probe or "")
            valid = url.port != 0 and url.hostname and (url.scheme in ("http", "https") or url.port)
        except ValueError:
            valid = False
        if not valid or url.scheme not in ("http", "https", "tcp"):
            raise InvalidInputError('Set probe in [network] to "https://host/path" or "tcp://host:port".')
        if "@" in url.netloc or " " in url.geturl() or not url.geturl().isascii():  # no request could succeed
            raise InvalidInputError(
                "Give probe in [network] a URL with no user or password, and percent-encode spaces and accents."
            )
        self._looked_at = -FRESH_S
        self._every_s = every_ms / 1000
        self._online = True
        self._listeners: list[Callable[[], None]] = []

    def is_online(self) -> bool:
        return self._online

    def _reachable(self) -> bool:
        import socket
        from urllib.request import Request, urlopen

        try:
            if self._url.scheme == "tcp":
                socket.create_connection((self._url.hostname, self._url.port or 0), _TIMEOUT_S).close()
            else:
                urlopen(Request(self._url.geturl(), method="HEAD"), timeout=_TIMEOUT_S).close()
        except Exception:  # http.client raises more than OSError
            return False
        return True

    def recheck(self) -> None:
        """Probe now, after a failure: a job could use all its attempts between two regular probes."""
        if self._online and time.monotonic() - self._looked_at > FRESH_S:
            self._look()

    def _look(self) -> None:
        online = self._reachable()
        self._looked_at = time.monotonic()
        if online != self._online:
            self._online = online
            for listener in self._listeners[:]:
                listener()

    def subscribe(self, listener: Callable[[], None]) -> Callable[[], None]:
        stopped = threading.Event()

        def watch() -> None:
            while not stopped.wait(self._every_s):
                self._look()

        def unsubscribe() -> None:
            stopped.set()
            self._listeners.remove(listener)

        self._listeners.append(listener)
        self._look()  # before the first claim, so that a worker started offline burns no attempt
        threading.Thread(target=watch, name="seqctl-probe", daemon=True).start()
        return unsubscribe
