"""Enqueueing, as a plan that runs on our connection or on the caller's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seqctl.db.batches import by_weight
from seqctl.db.database import Plan, to_json
from seqctl.db.queries import Queries, Query
from seqctl.errors import InvalidInputError
from seqctl.policy import options
from seqctl.policy.options import OVERRIDES

Enqueued = list[tuple[str, str | None]]  # (id, queue); the queue is None for a job that was already there

_KEYED = {"state": "l.state", "order_key": "l.order_key", "hint": "''"}


def _query(queries: Queries, keyed: bool, deduplicated: bool) -> Query:
    def slots() -> dict[str, object]:
        chosen: dict[str, object] = {**_KEYED, "input": queries.text("keyed_input")} if keyed else {}
        return chosen | ({"on_conflict": queries.text("skip_duplicate")} if deduplicated else {})

    return queries.compose(("enqueue", keyed, deduplicated), "enqueue", slots)


def line_hint(type: str, network: int, priority: int) -> str:
    """The start of a wake-up that names a line. The store appends the queue."""
    return f"{priority}\t{network:d}\t{type}\t"


def order_keys(order_key: object, many: Sequence[Any]) -> list[str] | None:
    """One key for each payload. `order_key` is a key, or a function of the payload."""
    if callable(order_key):
        function: Callable[[Any], object] = order_key
        return [options.check("order_key", function(payload)) for payload in many]
    return None if order_key is None else [options.check("order_key", order_key)] * len(many)


def _keyed_rows(batch: list[tuple[str, bytes]]) -> list[tuple[str, str, str]]:
    """Only a key's first job in a statement needs a worker's attention: the rest commit with it, behind it."""
    first = {key: index for index, (key, _) in reversed(list(enumerate(batch)))}
    return [("new" if first[key] == i else "parked", key, raw.decode()) for i, (key, raw) in enumerate(batch)]


def enqueueing(
    queries: Queries, type: str, raws: Sequence[bytes], keys: Sequence[str] | None, given: Mapping[str, Any]
) -> Plan[Enqueued]:
    """`given` holds checked options."""
    overrides = {name: given[name] for name in given if name in OVERRIDES}
    priority, network = given.get("priority", 0), given.get("requires_network", True)
    params = {
        "type": type,
        "queue": given.get("queue"),
        "priority": priority,
        "requires_network": network,
        "delay": int(given.get("delay_ms", 0) * 1000),
        "ttl": int(given["ttl_ms"] * 1000) if "ttl_ms" in given else None,
        "dedupe_key": given.get("dedupe_key"),
        "overrides": to_json(overrides).decode() if overrides else None,
        "hint": line_hint(type, network, priority),
    }
    deduplicated = params["dedupe_key"] is not None
    if deduplicated and len(raws) > 1:
        raise InvalidInputError(
            "One dedupe_key for many payloads would keep only the first. Enqueue them singly."
        )
    query = _query(queries, keys is not None, deduplicated)
    if keys is None:
        inserts = query.with_payloads(raws, params)
    else:
        pairs = by_weight(zip(keys, raws, strict=True), lambda pair: len(pair[1]), 10_000)
        inserts = [(query, params | {"payloads": _keyed_rows(batch)}) for batch in pairs]
    while True:
        results = yield inserts
        if not deduplicated or not raws or results[0]:
            return [row[:2] for rows in results for row in rows]
        (existing,) = yield [queries("find_duplicate", **params)]
        for id, expired in existing:  # none if the job that had the key has just finished: try again
            if not expired:
                return [(id, None)]
            yield [queries("free_dedupe_key", id=int(id))]
