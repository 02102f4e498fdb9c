"""Storing new jobs, as a plan that runs on our connection or on the caller's."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from seqctl.db.batches import by_weight
from seqctl.db.database import Plan
from seqctl.db.parameters import Payloads, to_json
from seqctl.db.queries import Queries, Statement
from seqctl.errors import InvalidInputError
from seqctl.jobs.attempt import JobAttempt, running_with_dedupe_key
from seqctl.jobs.partitions import partition_hint
from seqctl.policy import options
from seqctl.policy.options import OVERRIDES
from seqctl.policy.units import format_duration

_ROWS_PER_STATEMENT = 10_000


class NewJobs(NamedTuple):
    """Jobs of one type, with checked options that they all share."""

    type: str
    raws: Sequence[bytes]
    order_keys: Sequence[str] | None  # one for each payload
    options: Mapping[str, Any]
    values: Sequence[Any] = ()  # the payloads before they were encoded, where they are known


class Enqueued(NamedTuple):
    ids: list[str]
    queue: str | None  # None if nothing was added, because a job has the dedupe key: `ids` is then that job's


def order_keys(order_key: object, values: Sequence[Any]) -> list[str] | None:
    """One key for each payload. `order_key` is a key, or a function of the payload."""
    if callable(order_key):
        function: Callable[[Any], object] = order_key
        return [options.check("order_key", function(value)) for value in values]
    return None if order_key is None else [options.check("order_key", order_key)] * len(values)


def check_together(given: Mapping[str, Any], count: int) -> None:
    """Refuse options that are each valid, but together would lose work."""
    if count > 1 and "dedupe_key" in given:
        raise InvalidInputError(
            "One dedupe_key for many payloads would keep only the first. Enqueue them singly."
        )
    if "ttl_ms" in given and given["ttl_ms"] <= given.get("delay_ms", 0):
        raise InvalidInputError(
            f"The ttl ({format_duration(given['ttl_ms'])}) counts from now and ends before the delay "
            f"({format_duration(given['delay_ms'])}), so the job could never run. Make the ttl longer than the delay."
        )


def plan_enqueue(queries: Queries, jobs: NewJobs, notify_lock: int | None) -> Plan[Enqueued]:
    given = jobs.options
    overrides = {name: given[name] for name in given if name in OVERRIDES}
    priority, network = given.get("priority", 0), given.get("requires_network", True)
    params = {
        "type": jobs.type,
        "queue": given.get("queue"),
        "priority": priority,
        "requires_network": network,
        "delay": int(given.get("delay_ms", 0) * 1000),
        "ttl": int(given["ttl_ms"] * 1000) if "ttl_ms" in given else None,
        "dedupe_key": given.get("dedupe_key"),
        "overrides": to_json(overrides).decode() if overrides else None,
        # A keyed job is not ready until a worker has elected it, so its notification names only the queue.
        "hint": "" if jobs.order_keys else partition_hint(jobs.type, network, priority),
        "notify_lock": notify_lock,
    }
    if len(jobs.raws) == 1:
        return (yield from _plan_one(queries, jobs, params))
    results = yield _batches(queries, jobs, params)
    queue = next((queue for rows in results for _, queue, _ in rows), None)
    return Enqueued([id for rows in results for id, _, _ in rows], queue)


def _plan_one(queries: Queries, jobs: NewJobs, params: dict[str, Any]) -> Plan[Enqueued]:
    key = jobs.order_keys[0] if jobs.order_keys else None
    params |= {"payload": jobs.raws[0].decode(), "order_key": key, "state": "ready" if key is None else "new"}
    insert = [(queries.variant("enqueue_one", optional=params["dedupe_key"] is not None), params)]
    before: list[Statement] = []
    while True:
        for id, queue, _ in (yield before + insert)[-1]:
            return Enqueued([id], queue)
        # A job has the dedupe key. If it has finished by now, nothing is found here and we insert again.
        (holders,) = yield [queries("find_duplicate", **params, running_id=_id_of_command(jobs.type))]
        for id, token, gives_way in holders:
            # A job's own handler may enqueue its successor under the same key.
            own = _running_here(id, token, params["dedupe_key"])
            if not (gives_way or own):
                return Enqueued([id], None)
            is_free = own and own.services.give_up_dedupe_key(own.row)
            before = [] if is_free else [queries("free_dedupe_key", id=int(id), token=token)]


def _id_of_command(type: str) -> str | None:
    """The id of the job of this type whose --exec command this process is, or was started by."""
    return os.environ.get("SEQCTL_ID") if os.environ.get("SEQCTL_NAME") == type else None


def _running_here(id: str, token: int, dedupe_key: str) -> JobAttempt | None:
    """The attempt at this job, if the caller is its handler."""
    if attempt := running_with_dedupe_key.get():
        row = attempt.row
        if (row.id, row.token, row.dedupe_key) == (id, token, dedupe_key):
            return attempt
    return None


def _batches(queries: Queries, jobs: NewJobs, params: dict[str, Any]) -> list[Statement]:
    statements, done = [], 0
    for raws in by_weight(jobs.raws, len, _ROWS_PER_STATEMENT):
        keys = _states_of(jobs.order_keys[done : done + len(raws)]) if jobs.order_keys else None
        statements.append(queries("enqueue_many", **params, payloads=Payloads(raws), keys=keys))
        done += len(raws)
    return statements


def _states_of(keys: Sequence[str]) -> list[dict[str, str]]:
    """Only a key's first job in a statement needs a worker's attention: the rest commit with it, behind it."""
    first = {key: index for index, key in reversed(list(enumerate(keys)))}
    return [{"state": "new" if first[key] == i else "parked", "order_key": key} for i, key in enumerate(keys)]
