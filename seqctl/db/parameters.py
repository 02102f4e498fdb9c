"""Statement parameters as text, whole numbers and None, which every client library accepts."""

from collections.abc import Collection, KeysView, Mapping
from typing import Any

import msgspec

from seqctl.db.queries import Dialect, Query

to_json = msgspec.json.Encoder().encode

_PLAIN = frozenset((str, int, type(None)))
_CONTAINERS = (dict, list, tuple)


class Payloads(list[bytes]):
    """Many JSON texts as one parameter.

    Postgres gets them joined by the byte 0x1E, which JSON cannot hold, since it splits that much faster than it
    parses an array. SQLite gets a JSON array of strings.
    """


def _array(items: Collection[str | int]) -> str:
    """A Postgres array literal."""
    text = to_json(list(items)).decode()[1:-1]
    if "\\" in text:  # JSON has escapes, such as \n, that Postgres would read as letters
        text = ",".join('"' + str(item).replace("\\", "\\\\").replace('"', '\\"') + '"' for item in items)
    return f"{{{text}}}"


def bind(query: Query, params: Mapping[str, Any], dialect: Dialect, now: int | None) -> list[Any]:
    """The values of a statement's parameters, in the order of `query.names`. Containers become JSON."""
    values = []
    for name in query.names:
        value: Any = now if name == "now" else params[name]
        if type(value) not in _PLAIN:
            value = _array(value) if name in query.arrays else _plain(value, dialect)
        values.append(value)
    return values


def _plain(value: Any, dialect: Dialect) -> Any:
    if isinstance(value, Payloads):
        joined = b"\x1e".join(value).decode()
        return joined if dialect == "postgres" else to_json(joined.split("\x1e")).decode()
    if isinstance(value, _CONTAINERS):
        return to_json(value).decode()
    if isinstance(value, KeysView):
        return to_json(list(value)).decode()
    if isinstance(value, str):
        return str.__str__(value)  # the value of an Enum's member, and not its name
    return int(value) if isinstance(value, int) else value


def named(query: Query, values: list[Any]) -> dict[str, Any]:
    """What `bind` returned, for a library that takes parameters by name."""
    return dict(zip(query.names, values, strict=True))
