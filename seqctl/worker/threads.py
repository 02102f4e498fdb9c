"""Threads for plain functions.

`ThreadPoolExecutor` would lose a slot to each function that never returns, and wait for it at exit. Here a
thread is added whenever work waits and none is free. Only one thread is woken at a time, and it wakes the
next, so a batch of quick functions runs on one thread instead of costing a switch for each.
"""

import threading
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Threads(Generic[T]):
    def __init__(self, run: Callable[[T], None]) -> None:
        self._run = run
        self._items: deque[T] = deque()
        self._parked: list[threading.Lock] = []
        self._on_its_way = threading.Lock()  # held from calling a thread until it looks at the items
        self._closed = False

    def submit(self, items: Iterable[T]) -> None:
        self._items.extend(items)
        self._call_one()

    def _call_one(self) -> None:
        if not self._on_its_way.acquire(blocking=False):
            return
        try:
            self._parked.pop().release()
        except IndexError:
            # Thread.start() waits for the new thread, which would let that one call another, and so on.
            self._try_starting(lambda: start_new_thread(self._launch, ()))

    def _launch(self) -> None:
        """A real Thread: multiprocessing fails in a child that was forked from a bare one."""
        self._try_starting(threading.Thread(target=self._serve, name="seqctl-handler", daemon=True).start)

    def _try_starting(self, start: Callable[[], object]) -> None:
        try:
            start()
        except RuntimeError:  # out of threads: those that are busy will get to the items
            self._on_its_way.release()

    def _serve(self) -> None:
        items, run, called = self._items, self._run, self._on_its_way.locked
        parked = threading.Lock()
        parked.acquire()
        while True:
            self._on_its_way.release()
            while items:
                try:
                    item = items.popleft()
                except IndexError:
                    break
                if items and not called():
                    self._call_one()
                run(item)
                del item
            self._parked.append(parked)
            if not self._closed:
                parked.acquire()
            if self._closed:
                return

    def close(self) -> None:
        self._closed = True
        while self._parked:
            self._parked.pop().release()
