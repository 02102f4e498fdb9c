"""Comparing a payload's JSON with the object that a handler's type rebuilds from it.

Messages name the place of a difference and never a value, because they reach logs.
"""

import dataclasses
from collections.abc import Callable, Iterable
from enum import Enum
from functools import lru_cache
from typing import Any

import msgspec

from seqctl.errors import InvalidInputError, suggestion
from seqctl.policy import models

_CHANGED = (
    "`{}` would reach the handler changed. Pass the final value, or move the conversion out of the type"
)
_without_models = msgspec.json.Encoder().encode


@lru_cache(maxsize=256)
def fields_of(kind: Any) -> dict[str, str]:
    """Attribute names by JSON key, for a dataclass, a Struct or an attrs class. Empty for any other type."""
    if issubclass(kind, msgspec.Struct):
        return dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))
    fields = (
        dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else getattr(kind, "__attrs_attrs__", ())
    )
    return {field.name: field.name for field in fields}


def runs_code(kind: type) -> bool:
    """Whether building one can alter its fields. An attrs class may have converters."""
    return hasattr(kind, "__post_init__") or hasattr(kind, "__attrs_attrs__")


def check_own_type(kind: type, values: Iterable[Any], *, exactly: bool = False) -> bool:
    """Raise if rebuilding these objects changes them; return False if their class cannot rebuild them at all.

    With `exactly`, every field must also come back equal, so bytes that come back as text do not count.
    """
    try:
        decode = _decoder(kind)
        pairs = [(value, raw := models.to_json(value), decode(raw)) for value in values]
    except Exception:  # the class is the user's code, and a handler that takes plain JSON never calls it
        return False
    for value, raw, again in pairs:
        if problem := difference(raw, again):
            raise InvalidInputError(f"Rebuilding this {kind.__name__} alters it: {problem}.")
        if exactly and any(getattr(value, name) != getattr(again, name) for name in fields_of(kind).values()):
            return False
    return True


@lru_cache(maxsize=256)
def _decoder(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(kind, dec_hook=models.load).decode


def difference(raw: bytes, value: Any) -> str | None:
    """What `value` has lost or changed of the JSON that it was built from. Defaults that it gained do not count."""
    try:
        again = _without_models(value)
    except (TypeError, ValueError, msgspec.EncodeError):
        again = b"null"
    else:
        if again == raw:
            return None
    sent, got = msgspec.json.decode(raw), msgspec.json.decode(again)
    if type(sent) is type(got) is dict and sent.items() <= got.items():  # only order and defaults differ
        return None
    return _compare(sent, value, "$")


def _compare(sent: Any, value: Any, path: str) -> str | None:
    if getattr(value, "__pydantic_root_model__", False):
        return _compare(sent, value.root, path)
    if isinstance(value, msgspec.Raw):
        return None
    if isinstance(sent, dict):
        return _compare_object(sent, value, path)
    if isinstance(sent, list):
        return _compare_array(sent, value, path)
    return None if _same_scalar(sent, value) else _CHANGED.format(path)


def _compare_object(sent: dict[str, Any], value: Any, path: str) -> str | None:
    kind: Any = type(value)
    if isinstance(value, dict):
        # The type may have turned the keys into numbers or dates, which keeps their order.
        converted = len(value) == len(sent) and not all(type(key) is str for key in value)
        got = dict(zip(sent, value.values(), strict=True)) if converted else value
    elif models.is_model(kind):
        got = models.values_by_key(value, sent)
    else:
        got = {key: getattr(value, name, None) for key, name in fields_of(kind).items()}
        if isinstance(value, msgspec.Struct) and (config := value.__struct_config__).tag_field:
            got[config.tag_field] = config.tag
    for key, inner in sent.items():
        if key not in got:
            hint = suggestion(key, map(str, got)) or " Remove it, or add it to the type"
            return f"`{path}` has no field {key[:60]!r}, so its value would be lost.{hint}"
        if problem := _compare(inner, got[key], f"{path}.{key[:60]}"):
            return problem
    return None


def _compare_array(sent: list[Any], value: Any, path: str) -> str | None:
    if isinstance(value, msgspec.Struct):  # array_like=True
        tag = value.__struct_config__.tag
        value = (*([] if tag is None else [tag]), *msgspec.structs.astuple(value))
    if not hasattr(value, "__len__"):
        return _CHANGED.format(path)
    # A tuple may have gained defaults at its end. A set has no order to compare by.
    if len(value) < len(sent) or (len(value) > len(sent) and not isinstance(value, tuple)):
        return _CHANGED.format(path)
    if isinstance(value, set | frozenset):
        return None
    problems = (
        _compare(*pair, f"{path}[{index}]") for index, pair in enumerate(zip(sent, value, strict=False))
    )
    return next(filter(None, problems), None)


def _same_scalar(sent: Any, value: Any) -> bool:
    """Whether `value` is `sent`, or is what that text or number stands for, such as a date."""
    if isinstance(value, Enum):
        value = value.value
    if sent == value:
        return True
    if sent is None or value is None or (isinstance(sent, int | float) and isinstance(value, int | float)):
        return False
    if isinstance(sent, str) and isinstance(value, str):
        return False
    try:
        return bool(msgspec.convert(sent, type(value), strict=False) == value)
    except (TypeError, ValueError, msgspec.ValidationError):
        # The type parses it in a way of its own, as a URL type does.
        return True
