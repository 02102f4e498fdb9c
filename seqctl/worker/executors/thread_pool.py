"""A pool of threads that grows as needed, and runs each item in an empty `contextvars` context.

`ThreadPoolExecutor` would lose a slot to each function that never returns, and wait for it at exit. Here a
thread is added whenever work waits and none is free. Only one thread is woken at a time, and it wakes the
next, so a batch of quick functions runs on one thread instead of costing a switch for each. At high concurrency
that nearly doubles the drain: see "The hand-made parts" in docs/performance.md.
"""

import threading
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Generic, TypeVar

T = TypeVar("T")


class ThreadPool(Generic[T]):
    def __init__(self, run: Callable[[T], None]) -> None:
        self._run = run
        self._items: deque[T] = deque()
        self._idle: list[threading.Lock] = []
        # Held from waking or starting a thread until that thread looks at the items.
        self._waking = threading.Lock()
        self._closed = False

    def submit(self, items: Iterable[T]) -> None:
        self._items.extend(items)
        self._wake_one()

    def _wake_one(self) -> None:
        if not self._waking.acquire(blocking=False):
            return
        try:
            self._idle.pop().release()
        except IndexError:
            # Start it from a bare thread. Thread.start() would block us until the new thread runs, and by then
            # that one would have started the next, and so on for every item.
            self._try_starting(lambda: start_new_thread(self._launch, ()))

    def _launch(self) -> None:
        """Handlers get a real Thread, because multiprocessing fails in a child that was forked from a bare one."""
        self._try_starting(threading.Thread(target=self._serve, name="seqctl-handler", daemon=True).start)

    def _try_starting(self, start: Callable[[], object]) -> None:
        try:
            start()
        except RuntimeError:  # out of threads: those that are busy will get to the items
            self._waking.release()

    def _serve(self) -> None:
        items, run, is_waking = self._items, self._run, self._waking.locked
        sleep = threading.Lock()  # an idle thread waits on this, and is woken by its release
        sleep.acquire()
        while True:
            self._waking.release()
            while items:
                try:
                    item = items.popleft()
                except IndexError:
                    break
                if items and not is_waking():
                    self._wake_one()
                Context().run(run, item)
                del item
            self._idle.append(sleep)
            if not self._closed:
                sleep.acquire()
            if self._closed:
                return

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().release()
