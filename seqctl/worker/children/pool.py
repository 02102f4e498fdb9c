"""Children that take tasks from one queue. Each child has a thread in the worker, which is called its lane."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from seqctl.worker.children.child import EXIT_WITHIN_S, SLOW_AFTER_S, Child
from seqctl.worker.children.origin import NoChildError

_CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_IDLE_S = 60  # a child that has had nothing to do for this long is ended


class Task(Protocol):
    def run(self, child: Child, on_slow: Callable[[], None]) -> bool:
        """Returns whether the child can be used again. If not, it has been closed."""

    def refuse(self, error: NoChildError) -> None:
        """No child could be made for it."""


@dataclass
class _Lane:
    child: Child | None
    slow: bool = False  # its present or its last task took a while


class Pool:
    """Grows to one child for each CPU, and beyond that only while its children are kept by slow tasks.

    So slow tasks all run at once, while a high concurrency of quick ones does not make hundreds of processes.
    """

    def __init__(self, new_child: Callable[[], Child], most: int) -> None:
        self._new_child = new_child
        self._most = most
        self._changed = threading.Condition(threading.Lock())
        self._waiting: OrderedDict[Task, None] = OrderedDict()
        self._lanes = self._quick = self._free = 0  # the free ones are idle or starting
        self._closed = False

    def submit(self, tasks: Iterable[Task], *, first: bool = False) -> None:
        with self._changed:
            for task in tasks:
                self._waiting[task] = None
                if first:
                    self._waiting.move_to_end(task, last=False)
            self._changed.notify(len(self._waiting))
            self._grow()

    def withdraw(self, task: Task) -> bool:
        """Returns whether it was still waiting."""
        with self._changed:
            return self._waiting.pop(task, True) is None

    def add(self, child: Child) -> None:
        with self._changed:
            self._start_lane(child)

    def close(self) -> None:
        """Give the idle children a moment to exit by themselves."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._free, EXIT_WITHIN_S)

    def _grow(self) -> None:
        with suppress(RuntimeError):  # out of threads: the lanes that there are will get to the tasks
            while len(self._waiting) > self._free and self._quick < _CPUS and self._lanes < self._most:
                self._start_lane(None)

    def _start_lane(self, child: Child | None) -> None:
        threading.Thread(target=self._serve, args=(_Lane(child),), name="seqctl-child", daemon=True).start()
        self._lanes += 1
        self._quick += 1
        self._free += 1

    def _serve(self, lane: _Lane) -> None:
        try:
            child = lane.child = lane.child or self._new_child()
        except NoChildError as error:
            self._give_up(lane, error)
            return

        def on_slow() -> None:
            self._set_slow(lane, True)

        while task := self._take():
            began = monotonic()
            if not task.run(child, on_slow):
                self._leave(lane, was_free=False)
                return
            self._set_slow(lane, monotonic() - began >= SLOW_AFTER_S)
            with self._changed:
                self._free += 1
        child.close()
        self._leave(lane, was_free=True)

    def _take(self) -> Task | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._waiting or self._closed, _IDLE_S) and not self._closed:
                self._free -= 1
                return self._waiting.popitem(last=False)[0]
            return None

    def _set_slow(self, lane: _Lane, slow: bool) -> None:
        if lane.slow != slow:
            with self._changed:
                lane.slow = slow
                self._quick += -1 if slow else 1
                self._grow()

    def _give_up(self, lane: _Lane, error: NoChildError) -> None:
        """The waiting tasks are refused, so that the next lane does not fail in the same way at once."""
        with self._changed:
            refused = list(self._waiting)
            self._waiting.clear()
        self._leave(lane, was_free=True)
        for task in refused:
            task.refuse(error)

    def _leave(self, lane: _Lane, *, was_free: bool) -> None:
        with self._changed:
            self._lanes -= 1
            self._quick -= not lane.slow
            self._free -= was_free
            if self._closed:
                self._changed.notify_all()
            else:
                self._grow()
