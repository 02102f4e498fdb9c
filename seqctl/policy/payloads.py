"""Payloads to JSON and back, within the limits that every store can hold."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from seqctl.errors import InvalidInputError
from seqctl.policy import models

MAX_BYTES = 1 << 20
MAX_DEPTH = 64

_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")
_TOO_DEEP = f"The payload is nested past the limit of {MAX_DEPTH} levels. Flatten it."
_encode = msgspec.json.Encoder(enc_hook=models.dump).encode
decode: Callable[[bytes | str], Any] = msgspec.json.Decoder().decode


def _number(text: str) -> float | msgspec.Raw:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is out of range")
    return number if len(text) < 16 or repr(number) == text else msgspec.Raw(text)


# For payloads on their way into or out of a store: a number with more digits than a float stays as written.
decode_exactly: Callable[[bytes | str], Any] = msgspec.json.Decoder(float_hook=_number).decode


def decoder(kind: Any) -> Callable[[bytes], Any]:
    """Decodes payloads as this type, or raises `msgspec.ValidationError`."""
    return decode if kind is Any else msgspec.json.Decoder(kind, dec_hook=models.load).decode


def encode(payload: Any, *, allow_nul: bool = True) -> bytes:
    """Compact JSON on one line. Postgres cannot hold NUL in a message, so no backend accepts it there."""
    try:
        raw = _encode(payload)
    except RecursionError:
        raise InvalidInputError(_TOO_DEEP) from None
    except UnicodeEncodeError:
        raise InvalidInputError("The payload holds a lone surrogate, which is not valid text.") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise InvalidInputError(f"The payload is not JSON: {error}.") from None
    if len(raw) > MAX_BYTES:
        raise InvalidInputError(
            f"The payload is {len(raw):,} bytes, over the limit of 1 MiB. Store it elsewhere and pass its id."
        )
    # The encoder writes NaN as null, and deep nesting takes many brackets: most payloads need no walk.
    if b"null" in raw or (len(raw) > 2 * MAX_DEPTH and raw.count(b"[") + raw.count(b"{") > MAX_DEPTH):
        _check_values(msgspec.to_builtins(payload, str_keys=True, enc_hook=_plain))
    if not allow_nul and b"\\u0000" in raw and _NUL.search(raw):
        raise InvalidInputError("A message cannot hold a NUL character. Remove it, or encode it as base64.")
    return raw


def encode_all(payloads: Iterable[Any], *, allow_nul: bool = True) -> list[bytes]:
    if isinstance(payloads, str | bytes | dict):
        raise InvalidInputError(f"Expected a list of payloads, not one {type(payloads).__name__}.")
    raws: list[bytes] = []
    for payload in payloads:
        try:
            raws.append(encode(payload, allow_nul=allow_nul))
        except InvalidInputError as error:
            raise InvalidInputError(f"Payload {len(raws) + 1}: {error}") from None
    return raws


def _plain(value: Any) -> Any:
    return "" if isinstance(value, msgspec.Raw) else models.dump(value)


def _check_values(value: Any) -> None:
    level = [value]
    for depth in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, dict | list | tuple):
                if depth == MAX_DEPTH:
                    raise InvalidInputError(_TOO_DEEP)
                inner += item.values() if isinstance(item, dict) else item
            elif isinstance(item, float) and not math.isfinite(item):
                raise InvalidInputError(f"The payload holds {item}, and JSON has no NaN or Infinity.")
        if not (level := inner):
            return


def parse(text: bytes | str) -> Any:
    """The value of JSON that a person typed or saved."""
    try:
        return decode_exactly(text)
    except RecursionError:
        raise InvalidInputError(_TOO_DEEP) from None
    except ValueError as error:
        start = text[:200] if isinstance(text, str) else text[:200].decode(errors="replace")
        note = " JSON has no NaN or Infinity." if re.search("NaN|Infinity", start) else ""
        cause = str(error).removeprefix("JSON is malformed: ")
        raise InvalidInputError(f"Not valid JSON: {cause}.{note}") from None


def readable(raw: bytes, decode: Callable[[bytes], Any] = decode) -> Any:
    """The value of a stored payload; a corrupt one comes back as its text, so listings still work."""
    try:
        return decode(raw)
    except (ValueError, RecursionError):
        return raw.decode(errors="backslashreplace")
