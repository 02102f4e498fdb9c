"""A TCP proxy on loopback that stands in for a slow or broken network."""

import queue
import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from tests.support.servers.base import HOST

CHUNK = 1 << 18
REPLY_ENDS_AFTER = 0.1  # seconds of quiet


@dataclass
class Trap:
    matching: bytes
    reaches_server: bool
    cut: bool
    sprung: threading.Event = field(default_factory=threading.Event)


@dataclass
class Hold:
    matching: bytes
    sprung: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)


class Proxy:
    """Forwards to a port on loopback. `delay_ms`, added to each round trip, may be changed at any time.

    `round_trips` counts the times that a server spoke after its client had, over all connections.
    """

    def __init__(self, target_port, *, delay_ms=0):
        self.target_port, self.delay_ms, self.round_trips = target_port, delay_ms, 0
        self.refused, self._refusing = 0, False
        self._links, self._traps, self._holds, self._watches = set(), [], [], []
        self._lock, self._flowing = threading.Lock(), threading.Event()
        self._flowing.set()
        self._listener = _Listener((HOST, 0), lambda client, *_: self._serve(client))
        self.port = self._listener.server_address[1]
        threading.Thread(target=self._listener.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def route(self, dsn):
        """The DSN that reaches the same server through this proxy."""
        if (address := f"{HOST}:{self.target_port}") not in dsn:
            raise ValueError(f"the DSN does not point at {address}")
        return dsn.replace(address, f"{HOST}:{self.port}")

    def cut(self):
        """Close every open connection. New ones work."""
        for link in list(self._links):
            link.cut()

    def silence(self):
        """Hold all traffic, on new connections too, until `resume()`."""
        self._flowing.clear()

    def refuse(self):
        """Close every connection, new ones too, until `resume()`. `refused` counts the new ones."""
        self._refusing = True
        self.cut()

    def half_open(self):
        """Every open connection loses all traffic for good, and stays open. New ones work."""
        for link in list(self._links):
            link.mute = True

    def watch_for(self, matching):
        """Returns an Event that is set when a request holds these bytes."""
        self._watches.append((matching, seen := threading.Event()))
        return seen

    def hold_reply(self, matching):
        """Keep back the next reply that holds these bytes, until the returned Hold is `released`."""
        self._holds.append(hold := Hold(matching))
        return hold

    def resume(self):
        self._refusing = False
        self._flowing.set()

    def drop_request(self, matching=b"", *, cut=True):
        """Lose the next request that holds these bytes, before the server sees it.

        Its connection is then closed, or with `cut=False` left open and silent for good.
        Returns an Event that is set once this has happened.
        """
        return self._set_trap(Trap(matching, reaches_server=False, cut=cut))

    def drop_reply(self, matching=b"", *, cut=True):
        """As `drop_request`, but the server gets the request, and its reply is lost."""
        return self._set_trap(Trap(matching, reaches_server=True, cut=cut))

    def close(self):
        self._listener.shutdown()
        self._listener.server_close()
        self.cut()
        self.resume()
        for hold in self._holds:
            hold.released.set()

    def _set_trap(self, trap):
        with self._lock:
            self._traps.append(trap)
        return trap.sprung

    def _take_trap(self, previous, data):
        """The first trap that `data` springs. A match may begin in the chunk before it."""
        with self._lock:
            for trap in self._traps:
                overlap = previous[max(0, len(previous) - len(trap.matching) + 1) :]
                if trap.matching in overlap + data:
                    self._traps.remove(trap)
                    return trap
        return None

    def _serve(self, client):
        if self._refusing:
            self.refused += 1
            return
        with suppress(OSError), socket.create_connection((HOST, self.target_port)) as server:
            link = _Link(self, client, server)
            self._links.add(link)
            try:
                link.run()
            finally:
                self._links.discard(link)


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256


class _Link:
    """One connection. Requests wait in a queue, so that delay does not also limit bandwidth."""

    def __init__(self, proxy, client, server):
        self.proxy, self.client, self.server = proxy, client, server
        self.requests = queue.SimpleQueue()
        self.trap = None
        self.mute = False
        self.awaiting_reply = False
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self):
        pollers = self._send_requests, self._relay_replies
        threads = [
            threading.Thread(target=self._until_closed, args=[poller], daemon=True) for poller in pollers
        ]
        for thread in threads:
            thread.start()
        with suppress(OSError):
            while data := self.client.recv(CHUNK):
                self.requests.put((time.monotonic() + self.proxy.delay_ms / 1000, data))
        self.requests.put(None)
        for thread in threads:
            thread.join()

    def cut(self):
        for end in self.client, self.server:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _until_closed(self, poller):
        with suppress(OSError):
            poller()
        self.proxy._flowing.wait()
        if self.trap:  # the client gave up before the reply came, which loses it too
            self.trap.sprung.set()
        self.cut()

    def _send_requests(self):
        previous = b""
        for due, data in iter(self.requests.get, None):
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            self.proxy._flowing.wait()
            if self.mute:
                continue
            for matching, seen in self.proxy._watches:
                if matching in data:
                    seen.set()
            self.trap = self.trap or self.proxy._take_trap(previous, data)
            if self.trap and (self.trap.sprung.is_set() or not self.trap.reaches_server):
                self._spring()
            else:
                self.awaiting_reply, previous = True, data
                self.server.sendall(data)

    def _relay_replies(self):
        while data := self.server.recv(CHUNK):
            self.proxy._flowing.wait()
            if self.mute:
                continue
            for hold in self.proxy._holds:
                if hold.matching in data and not hold.sprung.is_set():
                    hold.sprung.set()
                    hold.released.wait()
            if self.awaiting_reply:
                self.awaiting_reply = False
                with self.proxy._lock:
                    self.proxy.round_trips += 1
            if not self.trap:
                self.client.sendall(data)
            elif not self._more_is_coming():  # a cut in mid-reply could roll the request back
                self._spring()

    def _more_is_coming(self):
        poll = select.poll()
        poll.register(self.server, select.POLLIN)
        return bool(poll.poll(REPLY_ENDS_AFTER * 1000))

    def _spring(self):
        self.trap.sprung.set()
        if self.trap.cut:
            self.cut()
