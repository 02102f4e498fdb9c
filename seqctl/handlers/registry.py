"""What an app declares: job types, consumers and schedules."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Generic

from seqctl.errors import InvalidInputError
from seqctl.handlers.function import Function
from seqctl.handlers.loading import load_attribute
from seqctl.job import Job, Payload
from seqctl.messages.rows import Row
from seqctl.messages.sweeps import Sweep
from seqctl.policy import options, payloads
from seqctl.policy.options import Options
from seqctl.schedules.timing import Timing

if TYPE_CHECKING:
    from seqctl.app import App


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


def make_schedule(name: str, given: Options, call: Callable[[], Any] | None = None) -> Schedule:
    """From the options of a `[schedules.NAME]` table, which are also those of the Python calls."""
    given = options.check_all(given, options.SCHEDULE_TABLE, f" of schedule {name!r}")
    if sum(key in given for key in ("call", "job", "sql")) + (call is not None) != 1:
        raise InvalidInputError(f"Schedule {name!r} needs one thing to do: call, job or sql.")
    action: Function | Enqueue | Sweep
    if "job" in given:
        payloads.encode(given.get("payload"))
        action = Enqueue(given["job"], given.get("payload"), given.get("queue"))
    elif "sql" in given:
        action = Sweep(given["sql"], given.get("queue"), given.get("key"), given.get("limit", Sweep.limit))
    else:
        action = Function(call or load_attribute(given["call"]), {}, arguments=0)
    try:
        timing = Timing(**{key: given[key] for key in ("every_ms", "cron", "tz") if key in given})
    except InvalidInputError as error:
        raise InvalidInputError(f"Schedule {name!r}: {error}") from None
    return Schedule(timing, action, given.get("timeout_ms", Schedule.timeout_ms))


@dataclass
class HandlerRegistry:
    jobs: dict[str, Function] = field(default_factory=dict)
    consumers: dict[str, Consumer] = field(default_factory=dict)
    schedules: dict[str, Schedule] = field(default_factory=dict)


class JobType(Generic[Payload]):
    """What `@app.job` returns: the handler, and a typed way to enqueue for it."""

    def __init__(self, app: "App", type: str, function: Callable[[Job[Payload]], Any]) -> None:
        update_wrapper(self, function)
        self._app = app
        self._function = function
        self.type = type

    def __call__(self, job: Job[Payload]) -> Any:
        return self._function(job)

    def enqueue(self, payload: Payload, **options: Any) -> str:
        return self._app.enqueue(self.type, payload, **options)

    def enqueue_many(self, payloads: Iterable[Payload], **options: Any) -> list[str]:
        return self._app.enqueue_many(self.type, payloads, **options)

    async def aenqueue(self, payload: Payload, **options: Any) -> str:
        return await self._app.aenqueue(self.type, payload, **options)

    async def aenqueue_many(self, payloads: Iterable[Payload], **options: Any) -> list[str]:
        return await self._app.aenqueue_many(self.type, payloads, **options)
