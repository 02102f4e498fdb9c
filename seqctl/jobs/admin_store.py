"""Stored jobs, for people and programs that look at them or step in."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, starmap
from typing import Any, NamedTuple, cast

from seqctl import imports
from seqctl.db.batches import in_batches, in_pages
from seqctl.db.parameters import to_json
from seqctl.db.queries import Statement
from seqctl.errors import InvalidInputError, LockedError
from seqctl.jobs.claims import heads_statement
from seqctl.jobs.history import Failure, write_history
from seqctl.jobs.partitions import Head
from seqctl.jobs.record import STATES, JobRecord
from seqctl.jobs.row import ACTIVE, ANY_STATE, PENDING
from seqctl.jobs.store import REMOVED, JobStore, OrderKey, order_keys_of
from seqctl.policy import options
from seqctl.policy.backoff import MAX_DELAY_MS
from seqctl.policy.ids import row_id
from seqctl.policy.text import MAX_TRACEBACK_CHARS, storable
from seqctl.policy.units import parse_time
from seqctl.records import Scope, common_fields, count_field

_STORED_STATES = {
    None: ANY_STATE,
    "pending": PENDING,
    "active": ACTIVE,
    "detached": ["detached"],
    "failed": ["failed"],
}
_LOCKED_TRIES = 10


def _stored_states(scope: Scope) -> Sequence[str]:
    if scope.state not in _STORED_STATES:
        raise InvalidInputError(f"A job's state is one of {', '.join(STATES)}, not {scope.state!r}.")
    return _STORED_STATES[scope.state]


class JobCounts(NamedTuple):
    queue: str
    type: str
    stage: str
    total: int
    due: int
    oldest_us: int
    lost: int  # active, with a lease that has run out
    lost_for_us: int | None


class JobAdminStore:
    """A `AdminStore`."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._db = store.db
        self._queries = store.queries

    def now(self) -> int:
        return self._db.now()

    def _scoped(self, name: str, scope: Scope, **params: Any) -> Statement:
        if name == "page" and scope.state in ("failed", "detached"):
            name = "failed_or_detached_page"
        states = _stored_states(scope)
        return self._queries(
            name, queue=scope.queue, type=scope.type, state=scope.state, states=states, **params
        )

    def scan(self, scope: Scope) -> Iterator[Sequence[JobRecord]]:
        def fetch(name: str, **params: Any) -> list[JobRecord]:
            return list(starmap(JobRecord, self._db.rows(self._scoped(name, scope, **params))))

        if scope.numbers is not None:
            return in_batches(scope.numbers, lambda ids: fetch("by_id", ids=ids))
        return in_pages(lambda after, limit: fetch("page", after=after, limit=limit), lambda job: job.number)

    def get(self, id: object) -> JobRecord | None:
        number = row_id(id)
        return None if number is None else next(chain.from_iterable(self.scan(Scope([number]))), None)

    def counts(self) -> list[JobCounts]:
        return list(starmap(JobCounts, self._db.rows(self._queries("counts"))))

    def count_active(self, type: str) -> int:
        """Those that hold a slot, which detached jobs do not."""
        return sum(count for _, count in self._db.rows(self._queries("count_active", types=[type])))

    def first_of_key(self, queue: str, order_key: str) -> int | None:
        """The job that holds an order key, or else the one that will next."""
        ((first,),) = self._db.rows(self._queries("first_of_key", keys=[OrderKey(queue, order_key)]))
        return cast(int | None, first)

    def count_ahead(self, job: JobRecord, types: Sequence[str], most: int) -> int:
        """The due jobs of these types that start before this one, up to `most`."""
        count, not_due = 0, (self._db.now() + 1, 0)
        for head in starmap(
            Head, self._db.rows(heads_statement(self._queries, dict.fromkeys(types, job.queue)))
        ):
            if head.priority >= job.priority and count < most:
                run_at, id = (
                    min((job.run_at, job.number), not_due) if head.priority == job.priority else not_due
                )
                before = head._asdict() | {"run_at": run_at, "id": id}
                count += self._db.rows(self._queries("count_ahead", **before, most=most - count))[0][0]
        return count

    def retry(self, scope: Scope, *, step_ms: float = 0) -> Iterator[int]:
        done = 0

        def retry(ids: list[int]) -> int:
            rows = self._store.rows(ids, ["failed"], for_event="removed")
            keys, first = order_keys_of(rows), {(r.queue, r.type, r.dedupe_key): r for r in reversed(rows)}
            batch = {
                row.id: (
                    int(min(place * step_ms, MAX_DELAY_MS) * 1000),
                    int(first[row.queue, row.type, row.dedupe_key] is row),
                )
                for place, row in enumerate(rows, done)
            }
            changes = [
                *[self._queries("short_lock_timeout")] * bool(keys),
                self._queries("retry", ids=list(batch), batch=batch),
            ]
            for _ in range(_LOCKED_TRIES if keys else 0):  # wait without the key locks, which workers need
                with suppress(LockedError):
                    return len(self._store.change(keys, *changes)[-1])
                time.sleep(0.6)
            return len(self._store.change(keys, *changes)[-1])

        for count in in_batches(scope.numbers or (), retry):
            done += count
            yield count

    def remove(self, scope: Scope) -> Iterator[int]:
        """A running job's worker finds out within a second, and sets `job.signal`."""
        states = _stored_states(scope)

        def remove(ids: list[int]) -> int:
            return self._store.delete(ids, states, REMOVED, self._queries("forget_imports", ids=ids))

        return in_batches(scope.numbers or (), remove)

    def promote(self, id: object, priority: int | None = None) -> bool:
        """Make a pending job due now, with another priority if one is given. It keeps its turn in its key."""
        priority = None if priority is None else options.check("priority", priority)
        return bool(self._store.change((), self._queries("promote", id=row_id(id), priority=priority))[0])

    def edit(self, payloads: Mapping[int, bytes]) -> int:
        def edit(numbers: list[int]) -> int:
            texts = {number: payloads[number].decode() for number in numbers}
            return len(self._db.rows(self._queries("edit", ids=numbers, payloads=texts)))

        return sum(in_batches(list(payloads), edit))

    def parse(self, document: dict[str, Any]) -> JobRecord:
        common = common_fields(document, "last_error", "failed_at", allow_nul=True)
        if "type" not in document:
            raise InvalidInputError("The key 'type' is missing. For dead letters, use: seqctl dead import")
        names = ("type", "priority", "requires_network", "order_key", "dedupe_key", "external_id")
        given = options.check_all({name: document.get(name) for name in names}, names)
        if (state := str(document.get("state")).lower()) not in STATES:
            raise InvalidInputError(f"state must be one of {', '.join(STATES)}.")
        if state == "failed":
            stage = "failed"
        elif state != "pending" and "external_id" in given:
            stage = "detached"
        else:
            stage = "new" if "order_key" in given else "ready"
        run_at = parse_time(str(document.get("run_at") or document["created_at"]))
        try:
            overrides = options.check_all(document.get("overrides") or {}, options.OVERRIDES)
            history = write_history([_failure(entry) for entry in document.get("history") or ()])
        except (AttributeError, KeyError, TypeError):
            raise InvalidInputError(
                "overrides or history is not as export writes it. Leave it out."
            ) from None
        return JobRecord(
            *common[:-1],
            (common[-1] or run_at) if stage == "failed" else None,
            options.check("type", document["type"]),
            stage,
            count_field(document, "attempts"),
            run_at,
            given.get("priority", 0),
            int(given.get("requires_network", True)),
            given.get("order_key"),
            given.get("dedupe_key"),
            given["external_id"] if stage == "detached" else None,
            parse_time(str(document["expires_at"])) if document.get("expires_at") else None,
            None,
            to_json(overrides).decode() if overrides else None,
            history,
            parse_time(str(document["imported_at"])) if document.get("imported_at") else None,
        )

    def restore(self, records: Sequence[JobRecord], *, once: bool) -> int:
        def store(jobs: Sequence[JobRecord]) -> list[Statement]:
            _drop_repeated_dedupe_keys(jobs)
            self._refuse_second_holders(jobs)
            rows = [
                (j.queue, j.raw.decode(), j.error, j.created_at, j.gave_up_at, j.type, j.stage, j.attempts,
                 j.run_at, j.priority, j.requires_network, j.order_key, j.dedupe_key, j.external_id,
                 j.expires_at, j.overrides, j.history)
                for j in jobs
            ]  # fmt: skip
            return [self._queries("wake_workers"), self._queries("restore", jobs=rows)]

        return imports.store_once(self._db, "job", records, store, once=once)

    def _refuse_second_holders(self, jobs: Sequence[JobRecord]) -> None:
        """A detached job cannot wait for its order key, and as a pending one it would run again."""
        for job in jobs:
            if job.stage == "detached" and job.order_key and self.first_of_key(job.queue, job.order_key):
                raise InvalidInputError(
                    f"Job {job.id} is detached, and jobs here have its order key. Import it when they are done."
                )

    def remember(self, records: Sequence[JobRecord]) -> None:
        imports.remember(self._db, "job", records)


def _drop_repeated_dedupe_keys(jobs: Sequence[JobRecord]) -> None:
    holders: dict[tuple[str, ...], JobRecord] = {}
    for job in jobs:
        if (
            job.dedupe_key
            and job.stage != "failed"
            and holders.setdefault((job.queue, job.type, job.dedupe_key), job) is not job
        ):
            job.dedupe_key = None


def _failure(entry: Mapping[str, Any]) -> Failure:
    error, trace = (
        entry.get(key) and storable(str(entry[key]), MAX_TRACEBACK_CHARS) for key in Failure._fields[2:]
    )
    return Failure(parse_time(str(entry["at"])), count_field(entry, "attempt"), error, trace)
