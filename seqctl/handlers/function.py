"""A user's function: whether it can be a handler, and the type of its payload."""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from seqctl.errors import InvalidInputError
from seqctl.job import Job
from seqctl.message import Message
from seqctl.policy import lossless, models, payloads, rebuilt
from seqctl.policy.options import Options
from seqctl.work.context import Work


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
        self._kind: Any = Any
        self._decode: Callable[[bytes], Any] | None = None

    @property
    def decode(self) -> Callable[[bytes], Any]:
        """Checks payloads against the T of a `Job[T]` or `Message[T]` annotation, resolved on first use."""
        if self._decode is None:
            kind = self._kind = self._payload_type()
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

    def check(self, raws: Sequence[bytes], name: str, values: Sequence[Any] = ()) -> None:
        """Refuse payloads that would not reach this handler as they are. `values` are what `raws` encode."""
        decode, kinds = self._decode or self.decode, set(map(type, values))
        if decode is payloads.decode:
            # `encode` lets a class with a `bytes` field through, but this handler will not rebuild the class.
            if kinds != {dict}:
                lossless.check(values, typed=False)
            return
        if kinds == {self._kind} and models.is_model(self._kind):
            return  # `encode` has rebuilt and compared each one
        for number, raw in enumerate(raws, 1):
            try:
                problem = rebuilt.difference(raw, decode(raw))
            except msgspec.ValidationError as error:
                problem = str(error)
            if problem:
                which = f"Payload {number}" if len(raws) > 1 else "The payload"
                raise InvalidInputError(
                    f"{which} does not fit {name}: {problem}{'' if problem[-1] == '?' else '.'}"
                )
