"""Checking new jobs, and storing them by a plan that runs on our connection or on the caller's."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from seqctl.db.batches import by_weight
from seqctl.db.database import Plan
from seqctl.db.parameters import Payloads, to_json
from seqctl.db.queries import Queries, Rows, Statement
from seqctl.errors import InvalidInputError
from seqctl.jobs.attempt import JobAttempt, running_with_dedupe_key
from seqctl.jobs.partitions import partition_hint
from seqctl.policy import options
from seqctl.policy.units import format_duration
from seqctl.settings import UNNAMED

# The options that differ from call to call, and so are never cached.
KEYS = frozenset(("order_key", "dedupe_key"))
_ROWS_PER_STATEMENT = 10_000


class NewJobs(msgspec.Struct, gc=False):
    """Jobs of one type, checked and ready to store."""

    shared: Mapping[str, Any]  # see `shared_params`
    raws: Sequence[bytes]
    values: Sequence[Any]  # the payloads before they were encoded, or empty if they are not known
    order_keys: Sequence[str] | None = None  # one for each payload
    dedupe_key: str | None = None


class Enqueued(msgspec.Struct, gc=False):
    ids: list[str]
    queue: str | None  # None if nothing was added, because a job has the dedupe key: `ids` is then that job's


def new_jobs(
    type: str,
    route: str | None,
    raws: Sequence[bytes],
    values: Sequence[Any],
    given: Mapping[str, Any],
    app: str = UNNAMED,
) -> NewJobs:
    """`route` is the type's queue, if the producer's own handlers or settings name one. `app` is the producer's."""
    if KEYS.isdisjoint(given):
        return NewJobs(shared_params(type, route, app, given), raws, values)
    rest = dict(given)
    order_key, dedupe_key = rest.pop("order_key", None), rest.pop("dedupe_key", None)
    if dedupe_key is not None:
        dedupe_key = options.check("dedupe_key", dedupe_key)
        if len(raws) > 1:
            raise InvalidInputError(
                "One dedupe_key for many payloads would keep only the first. Enqueue them singly."
            )
    return NewJobs(
        shared_params(type, route, app, rest),
        raws,
        values,
        _order_keys(order_key, values or raws),
        dedupe_key,
    )


def _order_keys(order_key: object, values: Sequence[Any]) -> list[str] | None:
    """One key for each payload. `order_key` is a key, or a function of the payload."""
    if callable(order_key):
        function: Callable[[Any], object] = order_key
        return [options.check("order_key", function(value)) for value in values]
    return None if order_key is None else [options.check("order_key", order_key)] * len(values)


def shared_params(type: str, route: str | None, app: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The checked options, but for the keys, as parameters of the statements in enqueue.sql.

    Programs repeat the same few, and checking them anew would be much of an enqueue's time, so they are cached.
    """
    try:
        return _shared_params(type, route, app, **given)
    except TypeError:  # a value that cannot be hashed, such as a list of delays
        return _shared_params.__wrapped__(type, route, app, **given)


@lru_cache(maxsize=512, typed=True)
def _shared_params(type: str, route: str | None, app: str, /, **unchecked: Any) -> Mapping[str, Any]:
    given = options.check_all(unchecked, options.ENQUEUE)
    if "ttl_ms" in given and given["ttl_ms"] <= given.get("delay_ms", 0):
        raise InvalidInputError(
            f"The ttl ({format_duration(given['ttl_ms'])}) counts from now and ends before the delay "
            f"({format_duration(given['delay_ms'])}), so the job could never run. Make the ttl longer than the delay."
        )
    overrides = {name: given[name] for name in given if name in options.OVERRIDES}
    priority, network = given.get("priority", 0), int(given.get("requires_network", True))
    # While versions of a named app differ on a type's queue, the store says which to use. An unnamed app keeps to its
    # own, because the other may belong to another app.
    is_final = "queue" in given or (route is not None and app == UNNAMED)
    return {
        "type": (type := options.check("type", type)),
        "queue": given.get("queue", route),
        "app": None if is_final else app,
        "priority": priority,
        "requires_network": network,
        "delay": int(given.get("delay_ms", 0) * 1000),
        "ttl": int(given["ttl_ms"] * 1000) if "ttl_ms" in given else None,
        "overrides": to_json(overrides).decode() if overrides else None,
        "hint": partition_hint(type, network, priority),
        "state": "ready",
        "order_key": None,
        "dedupe_key": None,
    }


def plan_enqueue(queries: Queries, jobs: NewJobs, notify_lock: int | None) -> Plan[Enqueued]:
    params = {**jobs.shared, "notify_lock": notify_lock}
    # A keyed job is not ready until a worker has elected it, so it is in no partition yet.
    if jobs.order_keys:
        params |= {"hint": "", "state": "new", "order_key": jobs.order_keys[0]}
    if len(jobs.raws) != 1:
        results = yield _batches(queries, jobs, params)
        if not all(results):
            (apps,) = yield [queries("apps_in_doubt", **params)]
            raise _in_doubt(params["type"], apps)
        queue = next((queue for rows in results for _, queue, _ in rows), None)
        return Enqueued([id for rows in results for id, _, _ in rows], queue)
    params["payload"], params["dedupe_key"] = jobs.raws[0].decode(), jobs.dedupe_key
    if params["queue"] and not (jobs.order_keys or jobs.dedupe_key or params["ttl"] or params["overrides"]):
        (((id, queue, _),),) = yield [
            (queries.variant("enqueue_plain", optional=bool(params["app"])), params)
        ]
        return Enqueued([id], queue)
    insert = queries.variant("enqueue_one", optional=jobs.dedupe_key is not None), params
    statements: list[Statement] = [insert]
    while True:
        for id, queue, _ in (yield statements)[-1]:
            return Enqueued([id], queue)
        if params["queue"] is None and (apps := (yield [queries("apps_in_doubt", **params)])[0]):
            raise _in_doubt(params["type"], apps)
        # A job has the dedupe key. If it has finished by now, nothing is found here and we insert again.
        (holders,) = yield [queries("find_duplicate", **params, running_id=_id_of_command(params["type"]))]
        for id, token, gives_way in holders:
            # A job's own handler may enqueue its successor under the same key.
            own = _running_here(id, token, params["dedupe_key"])
            if not (gives_way or own):
                return Enqueued([id], None)
            is_free = own and own.services.give_up_dedupe_key(own.row)
            statements = (
                [insert] if is_free else [queries("free_dedupe_key", id=int(id), token=token), insert]
            )


def _in_doubt(type: str, apps: Rows) -> InvalidInputError:
    choices = ", ".join(f"{app} in {queue!r}" for app, queue in apps)
    return InvalidInputError(
        f"Several apps have the type {type!r}: {choices}. "
        "Name the queue with queue= or -q, or set name in seqctl.toml to one of those apps."
    )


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
