"""Refusing values that JSON would lose or change. docs/payloads.md lists the conversions that are allowed."""

import math
from collections.abc import Collection
from enum import Enum
from itertools import chain
from typing import Any

import msgspec

from seqctl.errors import InvalidInputError
from seqctl.policy import models, rebuilt

_SAFE = frozenset((str, int, bool, type(None)))


class _NeedsTypeError(InvalidInputError):
    """A value that only a declared type can turn back into what it was."""


def check(values: Collection[Any], typed: bool = True) -> None:
    """Raise unless these payloads, which the encoder has accepted, survive as JSON.

    `typed=False` says that the handler gets plain JSON, so no class will rebuild bytes or keys.
    """
    # A whole batch is checked one level and one type at a time, so that the loops run in C.
    kinds = set(map(type, values))
    for kind in kinds - _SAFE:
        same = values if len(kinds) == 1 else [value for value in values if type(value) is kind]
        _check_kind(kind, same, typed)


def _check_kind(kind: type, values: Collection[Any], typed: bool) -> None:
    if issubclass(kind, dict):
        _check_keys(values)
        check(list(chain.from_iterable(map(dict.values, values))), typed)
    elif issubclass(kind, list | tuple | set | frozenset):
        check(list(chain.from_iterable(values)), typed)
    elif issubclass(kind, float):
        if not all(map(math.isfinite, values)):
            odd = next(value for value in values if not math.isfinite(value))
            raise InvalidInputError(f"The payload holds {odd}, and JSON has no NaN or Infinity.")
    elif issubclass(kind, Enum):
        check([member.value for member in values], typed)
    elif issubclass(kind, bytes | bytearray | memoryview):
        raise _NeedsTypeError(
            f"The payload holds {kind.__name__}, which would arrive as base64 text. Decode or encode it as text first."
        )
    else:
        _check_objects(kind, values, typed)


def _check_keys(mappings: Collection[dict[Any, Any]]) -> None:
    if set(map(type, set().union(*mappings))) <= {str}:
        return
    for mapping in mappings:
        if len(msgspec.json.decode(models.to_json(dict.fromkeys(mapping)))) < len(mapping):
            raise InvalidInputError(
                "Two keys in the payload are the same as text, so one value would be lost. Rename one."
            )
        for key in mapping:
            if not isinstance(key, str):
                raise _NeedsTypeError(
                    f"The payload has a key of type {type(key).__name__}, which would arrive as text. "
                    "Convert it with str() first."
                )


def _check_objects(kind: Any, values: Collection[Any], typed: bool) -> None:
    """Dataclasses, Structs and attrs classes, which the handler gets by calling the class again."""
    if not (names := rebuilt.fields_of(kind).values()):
        return  # a plain conversion, or a Pydantic model, which is checked when it is encoded
    for field in getattr(kind, "__attrs_attrs__", ()):
        if field.init and field.name.startswith("_"):  # msgspec leaves these out
            raise InvalidInputError(
                f"{kind.__name__}.{field.name} would be lost, as it is private. Rename it."
            )
    try:
        for name in names:
            check([getattr(value, name, None) for value in values], typed)
    except _NeedsTypeError:
        if not typed or not rebuilt.check_own_type(kind, values, exactly=True):
            raise
    if typed and rebuilt.runs_code(kind):
        rebuilt.check_own_type(kind, values)
