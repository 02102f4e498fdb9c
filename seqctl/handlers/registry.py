"""The handler registry: an app's job types, consumers and schedules."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from seqctl.errors import InvalidInputError
from seqctl.handlers.function import Function
from seqctl.handlers.loading import load_attribute
from seqctl.messages.rows import Row
from seqctl.messages.sweeps import Sweep
from seqctl.policy import options, payloads
from seqctl.policy.options import Options
from seqctl.schedules.timing import Timing

T = TypeVar("T")

# The options of a schedule that mean something only beside one of these others.
_NEEDS = {"tz": ("cron",), "payload": ("job",), "queue": ("job", "sql"), "key": ("sql",), "limit": ("sql",)}


@dataclass(frozen=True)
class Consumer:
    function: Function
    row: Row | None = None
    on_exhausted: Function | None = None


@dataclass(frozen=True)
class Enqueue:
    type: str
    payload: Any
    queue: str | None


@dataclass(frozen=True)
class Schedule:
    timing: Timing
    action: Function | Enqueue | Sweep
    timeout_ms: float = 900_000


def make_consumer(
    call: Callable[..., Any], given: Options, row: Row | None, on_exhausted: Callable[..., Any] | None
) -> Consumer:
    function, hook = Function(call, given), Function(on_exhausted, {}, arguments=2) if on_exhausted else None
    if row and (function.is_async or (hook and hook.is_async)):
        raise InvalidInputError("A row check hands over a blocking connection, so use def, not async def.")
    return Consumer(function, row, hook)


def make_schedule(name: str, table: Mapping[str, Any], call: Callable[[], Any] | None = None) -> Schedule:
    """From the options of a `[schedules.NAME]` table, which are also those of the Python calls."""
    given = options.check_all(table, options.SCHEDULE_TABLE, f" of schedule {name!r}")
    if sum(key in given for key in ("call", "job", "sql")) + (call is not None) != 1:
        raise InvalidInputError(f"Schedule {name!r} needs one thing to do: call, job or sql.")
    try:
        timing = Timing(**{key: given[key] for key in ("every_ms", "cron", "tz") if key in given})
    except InvalidInputError as error:
        raise InvalidInputError(f"Schedule {name!r}: {error}") from None
    for key, others in _NEEDS.items():
        if key in given and not given.keys() & others:
            raise InvalidInputError(
                f"Schedule {name!r}: {key} does nothing without {' or '.join(others)}. Remove it."
            )
    action: Function | Enqueue | Sweep
    if "job" in given:
        payloads.encode(given.get("payload"))
        action = Enqueue(given["job"], given.get("payload"), given.get("queue"))
    elif "sql" in given:
        action = Sweep(given["sql"], given.get("queue"), given.get("key"), given.get("limit", Sweep.limit))
    else:
        action = Function(call or load_attribute(given["call"]), {}, arguments=0)
    return Schedule(timing, action, given.get("timeout_ms", Schedule.timeout_ms))


class HandlerRegistry:
    """A worker reads it once, as it starts."""

    def __init__(self) -> None:
        self.jobs: dict[str, Function] = {}
        self.consumers: dict[str, Consumer] = {}
        self.schedules: dict[str, Schedule] = {}
        self._workers = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """While a worker runs, and so would not see an addition."""
        self._workers += 1
        try:
            yield
        finally:
            self._workers -= 1

    def add_job(self, type: str, function: Function) -> None:
        self._add(self.jobs, "Job type", type, function)

    def add_consumer(self, queue: str, consumer: Consumer) -> None:
        self._add(self.consumers, "Queue", queue, consumer)

    def add_schedule(self, name: str, schedule: Schedule) -> None:
        if self._workers:
            raise InvalidInputError(
                f"Schedule {name!r} would never run: a worker reads schedules once, when it has imported the app. "
                "Declare it in code that runs on import, or in seqctl.toml."
            )
        self._add(self.schedules, "Schedule", name, schedule)

    def _add(self, registered: dict[str, T], what: str, name: str, value: T) -> None:
        if name in registered:
            raise InvalidInputError(f"{what} {name!r} is declared twice. Rename one of them.")
        if self._workers:  # not an error: a handler may import such a module only to enqueue
            logging.getLogger("seqctl").warning(
                "%s %r was declared after the worker started, so this worker does not handle it. "
                "Import its module from the app's.",
                what,
                name,
            )
        registered[name] = value
