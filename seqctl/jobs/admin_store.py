"""Stored jobs, for people and programs that look at them or step in."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, product, starmap
from typing import Any, NamedTuple, cast

from seqctl.db.batches import by_weight, in_batches, in_pages, split_by_size
from seqctl.db.file_loads import Batches, FileLoad, SqlLoad, Storing
from seqctl.db.queries import Rows, Statement
from seqctl.errors import InvalidInputError
from seqctl.imports import SqlLedger
from seqctl.jobs.parsing import parse_job
from seqctl.jobs.receipts import Receipt, Receipts, first_of_each, in_pages_back
from seqctl.jobs.record import FINISHED, STATES, JobRecord
from seqctl.jobs.row import ACTIVE, ANY_STATE, PENDING, JobRow
from seqctl.jobs.store import REMOVED, JobStore, OrderKey, order_keys_of
from seqctl.policy import options
from seqctl.policy.backoff import MAX_DELAY_MS
from seqctl.policy.ids import NumberSet, row_id
from seqctl.policy.outcomes import has_finished_late
from seqctl.records import Origin, Scope, sql_id_advice
from seqctl.work.row import Settlement

_STORED_STATES = {
    None: ANY_STATE,
    "pending": PENDING,
    "retrying": PENDING,
    "active": ACTIVE,
    "detached": ["detached"],
    "failed": ["failed"],
}


def _stored_states(scope: Scope) -> Sequence[str]:
    if scope.state not in _STORED_STATES:
        raise InvalidInputError(f"A job's state is one of {', '.join(STATES)}, not {scope.state!r}.")
    return _STORED_STATES[scope.state]


class JobCounts(NamedTuple):
    queue: str
    type: str
    stored_state: str
    total: int
    due: int
    oldest_us: int
    lost: int  # active, with a lease that has run out
    lost_for_us: int | None
    retrying: int = 0  # pending, after a failure


class _DedupeKeys:
    """Finds jobs that share a dedupe key within one bulk change, whose statement cannot see its own rows."""

    def __init__(self) -> None:
        self._seen = NumberSet()

    def is_first(self, job: JobRow | JobRecord) -> bool:
        if job.dedupe_key is None:
            return True
        key = hash((job.queue, job.type, job.dedupe_key))
        if is_first := key not in self._seen:
            self._seen.add(key)
        return is_first


def _restored(job: JobRecord, *, keeps_key: bool) -> dict[str, Any]:
    """One job's columns for the statement `restore`."""
    return {
        "queue": job.queue,
        "payload": job.raw.decode(),
        "last_error": job.error,
        "created_at": job.created_at,
        "failed_at": job.last_event_at,
        "type": job.type,
        "state": job.stored_state,
        "attempts": job.attempts,
        "run_at": job.run_at,
        "priority": job.priority,
        "requires_network": job.requires_network,
        "order_key": job.order_key,
        "dedupe_key": job.dedupe_key if keeps_key else None,
        "external_id": job.external_id,
        "expires_at": job.expires_at,
        "overrides": job.overrides,
        "history": job.history,
        "started_at": job.started_at,
        "worker_id": job.worker,
    }


class JobAdminStore:
    """The `AdminStore` of jobs."""

    def __init__(self, store: JobStore) -> None:
        self.ledger = SqlLedger(store.db, "job")
        self.store = store
        self._db = store.db
        self._queries = store.queries

    def now(self) -> int:
        return self._db.now()

    def id_advice(self, id: str) -> str:
        if isinstance(job := self.get(id, finished=True), Receipt):
            return f"\nJob {job.id} has a receipt that says {job.state}. See: seqctl jobs show {job.id}"
        return sql_id_advice(id)

    def _scoped(self, name: str, scope: Scope, **params: Any) -> Statement:
        if name == "page" and scope.state in ("failed", "detached"):
            name = "failed_or_detached_page"
        params |= {"states": _stored_states(scope), "least_attempts": int(scope.state == "retrying")}
        return self._queries(name, queue=scope.queue, type=scope.type, state=scope.state, **params)

    def _load(self, scope: Scope, ids: list[int]) -> list[JobRecord]:
        return list(starmap(JobRecord, self._db.rows(self._scoped("by_id", scope, ids=ids))))

    def scan(self, scope: Scope) -> Iterator[Sequence[JobRecord]]:
        """Finished jobs come from their receipts, and only if the state is a finished one or `any`.

        Those states list the newest first, unless ids are given, since the oldest of a day's jobs are seldom wanted.
        """
        if scope.state not in (*FINISHED, "any"):
            return self._scan_stored(scope)
        newest_first = scope.numbers is None
        scan_stored = self._scan_newest_stored if newest_first else self._scan_stored
        stored = scan_stored(scope._replace(state=None)) if scope.state == "any" else ()
        # Stored jobs are read first, so that one that finishes between the two reads is found by the second.
        jobs = first_of_each(
            chain.from_iterable(stored), Receipts(self._db).scan(scope), reverse=newest_first
        )
        return by_weight(jobs, lambda job: len(job.raw), 256)

    def _scan_stored(self, scope: Scope) -> Iterator[Sequence[JobRecord]]:
        def rows(name: str, **params: Any) -> Rows:
            return self._db.rows(self._scoped(name, scope, **params))

        if scope.numbers is None:
            sizes = in_pages(lambda after, limit: rows("page", after=after, limit=limit))
        elif len(scope.numbers) == 1:
            return iter([self._load(scope, list(scope.numbers))])
        else:
            sizes = in_batches(scope.numbers, lambda ids: rows("sizes_by_id", ids=ids))
        return (self._load(scope, ids) for page in sizes for ids in split_by_size(page))

    def _scan_newest_stored(self, scope: Scope) -> Iterator[Sequence[JobRecord]]:
        sizes = in_pages_back(
            lambda before, limit: self._db.rows(
                self._scoped("newest_page", scope, before=before, limit=limit)
            )
        )
        return (self._load(scope, ids)[::-1] for page in sizes for ids in split_by_size(page))

    def newest_failures(self, scope: Scope, limit: int) -> Iterator[JobRecord]:
        """The jobs that failed last, without payloads. The scope's state is `failed` or `retrying`."""
        newest = self._scoped("newest_failures", scope, gave_up=int(scope.state == "failed"), limit=limit)
        return starmap(JobRecord, self._db.rows(newest))

    def get(self, id: object, *, finished: bool = False) -> JobRecord | None:
        """With `finished`, a job that has left the store is looked for among the receipts."""
        if (number := row_id(id)) is None:
            return None
        job = next(iter(self._load(Scope(), [number])), None)
        return job or (next(Receipts(self._db).scan(Scope([number])), None) if finished else None)

    def counts(self) -> list[JobCounts]:
        return list(starmap(JobCounts, self._db.rows(self._queries("counts"))))

    def first_of_key(self, queue: str, order_key: str) -> int | None:
        """The job that holds an order key, or else the one that will next."""
        ((first,),) = self._db.rows(self._queries("first_of_key", keys=[OrderKey(queue, order_key)]))
        return cast(int | None, first)

    def count_ahead(self, job: JobRecord, types: Sequence[str], most: int) -> int:
        """The due jobs of these types that start before this one, up to `most`."""
        run_at, id = min((job.run_at, job.number), (self._db.now() + 1, 0))
        place, count = {"queue": job.queue, "priority": job.priority, "run_at": run_at, "id": id}, 0
        for type, network in product(types, (0, 1)):
            ahead = self._queries(
                "count_ahead", **place, type=type, network=network, most=max(0, most - count)
            )
            count += self._db.rows(ahead)[0][0]
        return min(count, most)

    def retry(self, scope: Scope, *, step_ms: float = 0) -> Iterator[int]:
        """Make failed jobs pending, each due `step_ms` after the one before. A taken dedupe key is dropped."""
        return (retried for retried, _ in self._retry(scope, step_ms, unless_key_taken=False))

    def retry_unless_key_taken(self, scope: Scope, *, step_ms: float = 0) -> Iterator[tuple[int, int]]:
        """Like `retry`, but at most one job of a dedupe key runs. Yields (retried, left failed) for each batch."""
        return self._retry(scope, step_ms, unless_key_taken=True)

    def _retry(self, scope: Scope, step_ms: float, *, unless_key_taken: bool) -> Iterator[tuple[int, int]]:
        done = 0
        dedupe_keys = _DedupeKeys()  # across batches, as a job of an earlier one may have finished already

        def retry(ids: list[int]) -> tuple[int, int]:
            nonlocal done
            rows = self.store.rows(ids, ["failed"], payload=False, history=False)
            batch: dict[str, dict[str, int]] = {}
            for row in rows:
                if (is_first := dedupe_keys.is_first(row)) or not unless_key_taken:
                    delay_ms = min((done + len(batch)) * step_ms, MAX_DELAY_MS)
                    batch[row.id] = {"delay": int(delay_ms * 1000), "keeps_key": int(is_first)}
            statement = self._queries(
                "retry", ids=list(batch), batch=batch, queue=None, unless_key_taken=unless_key_taken
            )
            retried = {str(id) for (id,) in self.store.change(order_keys_of(rows), statement)}
            done += len(retried)
            return len(retried), sum(row.dedupe_key is not None and row.id not in retried for row in rows)

        def retry_in_parts(ids: list[int]) -> tuple[int, int]:
            counts = [retry(part) for part in self._split_by_size(ids)]
            return sum(retried for retried, _ in counts), sum(left for _, left in counts)

        return in_batches(scope.numbers or (), retry_in_parts)

    def finished_late(self, scope: Scope) -> set[int]:
        """Of these failed jobs, those whose last attempt did its work after its timeout."""

        def find(ids: list[int]) -> list[int]:
            errors = self._db.rows(self._queries("last_errors", ids=ids))
            return [id for id, error in errors if has_finished_late(error)]

        return set(chain.from_iterable(in_batches(scope.numbers or (), find)))

    def _split_by_size(self, ids: list[int]) -> Iterator[list[int]]:
        """For updates: SQLite keeps a copy of the rows that a statement changes in this process's memory."""
        return split_by_size(self._db.rows(self._queries("sizes_by_id", ids=ids)))

    def remove(self, scope: Scope) -> Iterator[int]:
        """A running job's worker finds out within a second, and sets `job.signal`."""
        states = _stored_states(scope)
        return in_batches(scope.numbers or (), lambda ids: self.store.remove(ids, states))

    def remove_exported(self, scope: Scope) -> Iterator[Sequence[int]]:
        states, store_id = _stored_states(scope), self.ledger.store_id()

        def remove(rows: Sequence[JobRow]) -> list[int]:
            tokens = {row.id: row.token for row in rows}
            mark = self._queries("mark_removed", ids=tokens.keys(), tokens=tokens, store=store_id)
            removed = self.store.settle_and_wake([Settlement(row, REMOVED) for row in rows], mark)
            return [int(settlement.row.id) for settlement in removed]

        return in_batches(
            scope.numbers or (),
            lambda ids: list(chain(*map(remove, self.store.rows_to_end(ids, states, REMOVED.kind)))),
        )

    def promote(self, id: object, priority: int | None = None) -> bool:
        """Make a pending job due now, with another priority if one is given. It keeps its turn in its key."""
        priority = None if priority is None else options.check("priority", priority)
        return bool(self.store.change((), self._queries("promote", id=row_id(id), priority=priority)))

    def edit(self, payloads: Mapping[int, bytes], *, as_of: JobRecord | None = None) -> int:
        """A job that is running or detached is left as it is."""

        def edit(numbers: list[int]) -> int:
            texts = {number: payloads[number].decode() for number in numbers}
            claims = as_of.claims if as_of else None
            return len(self._db.rows(self._queries("edit", ids=numbers, payloads=texts, claims=claims)))

        batches = by_weight(payloads, lambda number: len(payloads[number]), 1000)
        return sum(edit(part) for numbers in batches for part in self._split_by_size(numbers))

    def add_file(self, batches: Batches, destination: object, enqueueing: Storing) -> FileLoad:
        """Prepare to enqueue encoded payloads so that, if this is interrupted, a second run doubles none."""
        return SqlLoad(self._db, batches, destination, enqueueing)

    def parse(self, document: dict[str, Any]) -> JobRecord:
        return parse_job(document)

    def taken_keys(self, keys: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        asked = self._queries("taken_order_keys", keys=list(starmap(OrderKey, keys)))
        return {(queue, key) for queue, key in self._db.rows(asked)} if keys else set()

    def restore(self, records: Mapping[Origin, JobRecord], *, again: bool = False) -> int:
        def storing(new: list[Origin]) -> list[Statement]:
            dedupe_keys = _DedupeKeys()
            jobs = map(records.__getitem__, new)
            rows = [
                _restored(j, keeps_key=j.stored_state == "failed" or dedupe_keys.is_first(j)) for j in jobs
            ]
            return [self._queries("restore", jobs=rows, queue=None), self._queries("wake_workers")]

        return self.ledger.import_once(dict.fromkeys(records), storing, again=again)
