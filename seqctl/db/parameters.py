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


def bind(query: Query, params: Mapping[str, Any], dialect: Dialect, now: int | None) -> dict[str, Any]:
    """The values of a statement's parameters, in the order of their numbers. Containers become JSON."""
    bound = {}
    for name in query.names:
        value: Any = now if name == "now" else params[name]
        if type(value) in _PLAIN:
            pass
        elif name in query.arrays:
            value = _array(value)
        elif isinstance(value, Payloads):
            joined = b"\x1e".join(value).decode()
            value = joined if dialect == "postgres" else to_json(joined.split("\x1e")).decode()
        elif isinstance(value, _CONTAINERS):
            value = to_json(value).decode()
        elif isinstance(value, KeysView):
            value = to_json(list(value)).decode()
        elif isinstance(value, bool):
            value = int(value)
        bound[name] = value
    return bound
