"""What an app declares: job types, consumers and schedules."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import update_wrapper
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, get_args, get_origin, get_type_hints

import msgspec

from seqctl.errors import InvalidInputError, SeqctlError, suggestion
from seqctl.fleet.timing import Timing
from seqctl.jobs.job import Job, Payload
from seqctl.messages.message import Message
from seqctl.messages.rows import Row
from seqctl.messages.sweeps import Sweep
from seqctl.policy import options, payloads
from seqctl.policy.options import Options
from seqctl.policy.outcomes import describe
from seqctl.work import Work

if TYPE_CHECKING:
    from seqctl.app import App


class Function:
    """A handler as the user wrote it."""

    def __init__(self, call: Callable[..., Any], given: Options, *, arguments: int = 1) -> None:
        name = getattr(call, "__name__", type(call).__name__)
        if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise InvalidInputError(
                f"{name} is a generator, so calling it would run nothing. Remove its yield."
            )
        try:
            inspect.signature(call, follow_wrapped=False).bind(*[None] * arguments)
        except TypeError:
            wanted = (
                "no argument",
                "one argument, the job, message or event",
                "two arguments, the message and the error",
            )
            raise InvalidInputError(f"{name} must be a function that takes {wanted[arguments]}.") from None
        except ValueError:
            pass  # a built-in without a signature
        self.call = call
        self.options = given
        self.is_async = inspect.iscoroutinefunction(call)
        self._decode: Callable[[bytes], Any] | None = None

    @property
    def decode(self) -> Callable[[bytes], Any]:
        """Checks payloads against the T of a `Job[T]` or `Message[T]` annotation, resolved on first use."""
        if self._decode is None:
            kind = self._payload_type()
            try:
                self._decode = payloads.decoder(kind)
            except (TypeError, NameError) as error:
                raise InvalidInputError(f"{kind!r} cannot describe a payload: {error}.") from None
        return self._decode

    def _payload_type(self) -> Any:
        try:
            hint = next(iter(inspect.signature(self.call).parameters.values())).annotation
        except (ValueError, StopIteration):
            return Any
        # A module may import Job and Message only for its type checker.
        names = {"Job": Job, "Message": Message, **getattr(inspect.unwrap(self.call), "__globals__", {})}
        try:
            hint = get_type_hints(SimpleNamespace(__annotations__={"work": hint}), names)["work"]
        except NameError as error:
            if "[" in str(hint):
                raise InvalidInputError(
                    f"Cannot check payloads against {hint}: {error}. Define it at the top level of the module."
                ) from None
        origin = get_origin(hint)
        return get_args(hint)[0] if isinstance(origin, type) and issubclass(origin, Work) else Any

    def check(self, raws: Iterable[bytes], name: str) -> None:
        if (decode := self.decode) is not payloads.decode:
            try:
                for raw in raws:
                    decode(raw)
            except msgspec.ValidationError as error:
                raise InvalidInputError(f"The payload does not fit {name}: {error}.") from None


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
class Declared:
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


def split_spec(spec: str) -> tuple[str, str]:
    """The two names in `module:attribute`. The module may be written as its file."""
    module_name, _, attribute = spec.partition(":")
    module_name = module_name.removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in (*module_name.split("."), attribute)):
        raise InvalidInputError(f"{spec!r} is not module:attribute. Write it like tasks:app.")
    return module_name, attribute


def load_attribute(spec: str, folder: Path | None = None) -> Any:
    """`module:attribute`, imported from the working directory or else from `folder`."""
    module_name, attribute = split_spec(spec)
    sys.path[:0] = [str(path) for path in (Path.cwd(), folder) if path and str(path) not in sys.path]
    try:
        module = import_module(module_name)
    except SeqctlError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            nearby = suggestion(module_name, (path.stem for path in Path.cwd().glob("*.py")))
            raise InvalidInputError(f"There is no module {module_name!r} in {Path.cwd()}.{nearby}") from None
        raise InvalidInputError(
            f"Importing {module_name} raised {describe(error)}. --debug shows where."
        ) from error
    if not hasattr(module, attribute):
        raise InvalidInputError(f"{module_name} has no {attribute!r}.{suggestion(attribute, dir(module))}")
    return getattr(module, attribute)
