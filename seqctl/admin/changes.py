"""Retrying, requeueing and removing what a selection matched. Each works in batches, and yields after each one."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from seqctl.admin import export
from seqctl.jobs.admin_store import JobAdminStore
from seqctl.messages.dead import DeadLetters
from seqctl.records import AdminStore, Scope


class Step(NamedTuple):
    changed: int
    key_taken: int = 0  # jobs left failed, because another job has their dedupe key


def _steps(counts: Iterator[int]) -> Iterator[Step]:
    try:
        yield from map(Step, counts)
    finally:
        if isinstance(counts, Generator):  # a store that is stopped early frees its locks at once
            counts.close()


def requeue(dead: DeadLetters, scope: Scope, *, step_ms: float = 0, to: str | None = None) -> Iterator[Step]:
    return _steps(dead.retry(scope, step_ms=step_ms, to=to))


def retry(jobs: JobAdminStore, scope: Scope, *, step_ms: float = 0, named: bool = False) -> Iterator[Step]:
    """A job whose dedupe key is taken stays failed, unless it is `named`: the one job that the user asked for."""
    if named:
        return _steps(jobs.retry(scope))
    return map(Step._make, jobs.retry_unless_key_taken(scope, step_ms=step_ms))


def remove(store: AdminStore, scope: Scope, *, save_to: Path | None = None) -> Iterator[Step]:
    """With `save_to`, that file is whole on disk when this returns, and nothing has been removed yet."""
    return _steps(export.save_and_remove(store, scope, save_to) if save_to else store.remove(scope))
