"""Moving pending and failed jobs to another queue, so that those of one order key still run one at a time, in order."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from seqctl.db.batches import in_batches, split_by_size
from seqctl.errors import LockedError
from seqctl.jobs.row import PENDING, JobRow
from seqctl.jobs.store import JobStore, OrderKey
from seqctl.policy.ids import NumberSet


class Moved(NamedTuple):
    moved: int
    left_with_key: int  # they stay, because a job of their order key is running or was not chosen


def move_jobs(store: JobStore, ids: Sequence[int], queue: str) -> Iterator[Moved]:
    """Move exactly these jobs. Yields after each batch."""
    chosen = NumberSet(ids)
    return in_batches(ids, Move(store, queue, lambda type, id: id in chosen).batch)


def join_their_keys(store: JobStore, new: Sequence[int], types: Sequence[str], queue: str) -> None:
    """Move those of these new jobs that must wait for a job of their order key in `queue`.

    When a type changes its queue, a producer's open transaction can still put a job in the former one.
    """
    if rows := store.db.rows(store.queries("behind_in_other_queue", ids=new, types=types, queue=queue)):
        with suppress(LockedError):
            Move.of_types(store, queue, types).batch([id for (id,) in rows])


class Move:
    """The pending jobs of one type and order key move in one transaction, and only if all of them are chosen.

    Otherwise a worker could start one in each queue. `is_chosen` takes a job's type and id. Without `wait`, a row
    that a caller's open transaction has locked raises `LockedError` at once.
    """

    def __init__(
        self, store: JobStore, queue: str, is_chosen: Callable[[str, int], bool], *, wait: bool = True
    ) -> None:
        self._store = store
        self._queue = queue
        self._is_chosen = is_chosen
        self._wait = wait
        self._staying = NumberSet()  # hashes of the order keys that were found not to be able to move

    @classmethod
    def of_types(cls, store: JobStore, queue: str, types: Sequence[str]) -> "Move":
        """For a worker: a job takes with it the others of its key that have one of these types, and nothing waits."""
        return cls(store, queue, lambda type, id: type in types, wait=False)

    def batch(self, ids: list[int]) -> Moved:
        """Move these, and with them the later jobs of their keys."""
        store, moved, left = self._store, 0, 0
        for part in split_by_size(store.db.rows(store.queries("sizes_by_id", ids=ids))):
            by_source: defaultdict[tuple[str, bool], list[JobRow]] = defaultdict(list)
            for states in (PENDING, ["failed"]):
                for row in store.rows(part, states, payload=False, history=False):
                    if row.queue != self._queue:
                        by_source[row.queue, states is PENDING and row.order_key is not None].append(row)
            for (source, has_keys), rows in by_source.items():
                written = self._keyed(source, rows) if has_keys else self._write(source, _ids(rows), set())
                moved += len(written)
                left += has_keys * len(set(_ids(rows)) - written)
        return Moved(moved, left)

    def _keyed(self, source: str, rows: Sequence[JobRow]) -> set[int]:
        keys = {OrderKey(source, str(row.order_key)) for row in rows}
        keys = {key for key in keys if hash(key) not in self._staying}
        pending: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for key, type, id in self._store.db.rows(self._store.queries("pending_of_keys", keys=sorted(keys))):
            pending[key, type].append(id)
        # Every type of a key that has a chosen job moves now, so that the order among those types holds too.
        chosen = {
            (k, type): sum(self._is_chosen(type, id) for id in ids) for (k, type), ids in pending.items()
        }
        split = {group[0] for group, ids in pending.items() if 0 < chosen[group] < len(ids)}
        whole = {group: ids for group, ids in pending.items() if chosen[group] and group[0] not in split}
        written = self._write(source, [id for ids in whole.values() for id in ids], {key for key, _ in whole})
        for key in split | {key for (key, _), ids in whole.items() if written.isdisjoint(ids)}:
            self._staying.add(hash(OrderKey(source, key)))
        return written

    def _write(self, source: str, ids: list[int], keys: set[str]) -> set[int]:
        if not ids:
            return set()
        queries, leaving = self._store.queries, [OrderKey(source, key) for key in sorted(keys)]
        lock = [queries("lock_holders", keys=leaving)] if keys else []
        move = queries("move", ids=ids, source=source, queue=self._queue)
        both = [*leaving, *(OrderKey(self._queue, key) for key in keys)]
        return {id for (id,) in self._store.change(both, move, before=lock, wait=self._wait)}


def _ids(rows: Sequence[JobRow]) -> list[int]:
    return [int(row.id) for row in rows]
