"""Payloads to JSON and back, within the limits that every store can hold."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

import msgspec

from seqctl.errors import InvalidInputError
from seqctl.policy import lossless, models

MAX_BYTES = 1 << 20
MAX_DEPTH = 64

_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")
_TOO_DEEP = f"The payload is nested past the limit of {MAX_DEPTH} levels. Flatten it."
_BATCH = 500  # few enough to stay in the processor's cache between the passes over them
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
    raw = _to_json(payload)
    if len(raw) > 2 * MAX_DEPTH or b"\\u0000" in raw:
        _check_limits([raw], allow_nul)
    if not _comes_back_equal(payload, raw):
        lossless.check([payload])
    return raw


def encode_all(payloads: Iterable[Any], *, allow_nul: bool = True) -> list[bytes]:
    """Like `encode` for each, but checked in batches, which is several times faster."""
    if isinstance(payloads, str | bytes | dict):
        raise InvalidInputError(f"Expected a list of payloads, not one {type(payloads).__name__}.")
    raws: list[bytes] = []
    remaining = iter(payloads)
    while True:
        start, batch = len(raws), []
        try:
            for payload in islice(remaining, _BATCH):
                batch.append(payload)
                raws.append(_to_json(payload))  # at once: a generator may change this object for the next one
            if not batch:
                return raws
            _check_limits(raws[start:], allow_nul)
            lossless.check(batch)
        except InvalidInputError:
            for number, payload in enumerate(batch, start + 1):  # again, singly, to say which one it was
                try:
                    encode(payload, allow_nul=allow_nul)
                except InvalidInputError as error:
                    raise InvalidInputError(f"Payload {number}: {error}") from None
            raise


def _to_json(payload: Any) -> bytes:
    try:
        return models.to_json(payload)
    except RecursionError:
        raise InvalidInputError(_TOO_DEEP) from None
    except UnicodeEncodeError:
        raise InvalidInputError("The payload holds a lone surrogate, which is not valid text.") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise InvalidInputError(f"The payload is not JSON: {error}.") from None


def _comes_back_equal(payload: Any, raw: bytes) -> bool:
    """The quickest proof that a single payload of JSON's own types has lost nothing."""
    try:
        return type(payload) is dict and bool(decode(raw) == payload)
    except ValueError:  # a number that only `decode_exactly` can hold
        return False


def _check_limits(raws: list[bytes], allow_nul: bool) -> None:
    if (size := max(map(len, raws))) > MAX_BYTES:
        raise InvalidInputError(
            f"The payload is {size:,} bytes, over the limit of 1 MiB. Store it elsewhere and pass its id."
        )
    if size > 2 * MAX_DEPTH:  # each level takes two brackets
        for raw in raws:
            if len(raw) > 2 * MAX_DEPTH and raw.count(b"[") + raw.count(b"{") > MAX_DEPTH:
                _check_depth(raw)
    if not allow_nul and b"\\u0000" in b"".join(raws) and any(map(_NUL.search, raws)):
        raise InvalidInputError("A message cannot hold a NUL character. Remove it, or encode it as base64.")


def _check_depth(raw: bytes) -> None:
    level = [parse(raw)]
    for _ in range(MAX_DEPTH + 1):
        containers = [
            item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)
        ]
        if not containers:
            return
        level = list(chain.from_iterable(containers))
    raise InvalidInputError(_TOO_DEEP)


def parse(text: bytes | str) -> Any:
    """The value of JSON text, or an error that a person can act on."""
    try:
        return decode_exactly(text)
    except RecursionError:
        raise InvalidInputError(_TOO_DEEP) from None
    except ValueError as error:
        start = text[:200] if isinstance(text, str) else text[:200].decode(errors="replace")
        note = " JSON has no NaN or Infinity." if re.search("NaN|Infinity", start) else ""
        cause = str(error).removeprefix("JSON is malformed: ")
        raise InvalidInputError(f"Not valid JSON: {cause}.{note}") from None


def parse_typed(text: bytes | str) -> Any:
    """The same for JSON that a person typed or saved, where a repeated key would lose a value."""
    value = parse(text)
    raw = text.encode() if isinstance(text, str) else text
    # The full check is slow. A lost key takes its quotes with it, unless escaped quotes make up the number.
    if (quotes := raw.count(b'"')) > 2 and (quotes > _to_json(value).count(b'"') or b"\\u0022" in raw):
        json.loads(raw, object_pairs_hook=_refuse_repeated_key, parse_int=str)
    return value


def _refuse_repeated_key(pairs: list[tuple[str, Any]]) -> None:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InvalidInputError(
                f"The key {key[:40]!r} is repeated, so a value would be lost. Keep one of them."
            )


def readable(raw: bytes, decode: Callable[[bytes], Any] = decode) -> Any:
    """The value of a stored payload; a corrupt one comes back as its text, so listings still work."""
    try:
        return decode(raw)
    except (ValueError, RecursionError):
        return raw.decode(errors="backslashreplace")
