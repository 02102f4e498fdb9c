"""Retrying, requeueing and removing what a selection matched. Each works in batches, and yields after each one."""

from collections.abc import Generator, Iterator
from itertools import chain, starmap
from pathlib import Path
from typing import NamedTuple

from seqctl.admin import export
from seqctl.jobs.admin_store import JobAdminStore
from seqctl.jobs.moving import move_jobs
from seqctl.jobs.store import JobStore
from seqctl.messages.dead import DeadLetters
from seqctl.records import AdminStore, Scope


class Step(NamedTuple):
    changed: int
    key_taken: int = 0  # jobs left failed, because another job has their dedupe key
    finished_late: int = 0  # jobs left failed, because their last attempt did its work after its timeout
    left_with_key: int = 0  # jobs not moved, because the rest of their order key could not go with them


def _steps(counts: Iterator[int]) -> Iterator[Step]:
    try:
        yield from map(Step, counts)
    finally:
        if isinstance(counts, Generator):  # a store that is stopped early frees its locks at once
            counts.close()


def requeue(dead: DeadLetters, scope: Scope, *, step_ms: float = 0, to: str | None = None) -> Iterator[Step]:
    return _steps(dead.retry(scope, step_ms=step_ms, to=to))


def retry(jobs: JobAdminStore, scope: Scope, *, step_ms: float = 0, named: bool = False) -> Iterator[Step]:
    """A job that finished late, or whose dedupe key is taken, stays failed unless the user `named` it alone."""
    if named:
        return _steps(jobs.retry(scope))
    late = jobs.finished_late(scope)
    rest = scope._replace(numbers=[n for n in scope.numbers or () if n not in late]) if late else scope
    steps = starmap(Step, jobs.retry_unless_key_taken(rest, step_ms=step_ms))
    return chain([Step(0, finished_late=len(late))] if late else [], steps)


def move(store: JobStore, scope: Scope, queue: str) -> Iterator[Step]:
    return (Step(moved, left_with_key=left) for moved, left in move_jobs(store, scope.numbers or (), queue))


def remove(store: AdminStore, scope: Scope, *, save_to: Path | None = None) -> Iterator[Step]:
    """With `save_to`, that file is whole on disk when this returns, and nothing has been removed yet."""
    return _steps(export.save_and_remove(store, scope, save_to) if save_to else store.remove(scope))
