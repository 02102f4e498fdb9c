"""What runs now, from the workers' heartbeats, and where it is, from the workers themselves."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from seqctl.db.database import Database
from seqctl.errors import StoreError
from seqctl.policy.units import format_time
from seqctl.worker.registry import Running, Stack, WorkerRecord, WorkerRegistry, is_same_id

ANSWER_WITHIN_S = 5
_POLL_S = 0.05


@dataclass
class Item:
    """One attempt on one worker."""

    work: Running
    worker: WorkerRecord
    started_at: int
    stack: str | None = None

    @property
    def age_ms(self) -> int:
        return self.work.age_ms + self.worker.heartbeat_age_ms

    @property
    def past_timeout(self) -> bool:
        return self.work.timeout_ms is not None and self.work.age_ms >= self.work.timeout_ms

    def as_json(self) -> dict[str, Any]:
        work, report = self.work, self.worker.report
        return {
            "id": work.id,
            "kind": work.kind,
            "queue": work.queue,
            "type": work.name,
            "attempt": work.attempt,
            "worker": self.worker.id,
            "host": report.host,
            "pid": report.pid,
            "started_at": format_time(self.started_at),
            "age_ms": self.age_ms,
            "timeout_ms": work.timeout_ms,
            "past_timeout": self.past_timeout,
            "hung": work.hung,
            "holds_retry": work.holds_retry,
            "stack": self.stack,
        }


class RunningWork:
    """One look at the workers. With an id, it holds only the work that has that id."""

    def __init__(self, db: Database, id: str | None = None) -> None:
        self._registry = WorkerRegistry(db)
        self._id = id
        workers = self._registry.all()
        self._now = db.now()
        items = [self._item(work, worker) for worker in workers for work in worker.report.running]
        items = [item for item in items if id is None or is_same_id(item.work.id, id)]
        items.sort(key=lambda item: item.started_at)
        self.items = [item for item in items if not item.worker.lost]  # longest first
        self.last_seen = [item for item in items if item.worker.lost]  # on workers that have gone silent
        self.cut = [worker for worker in workers if worker.report.running_left_out and not worker.lost]

    def _item(self, work: Running, worker: WorkerRecord) -> Item:
        return Item(work, worker, self._now - (work.age_ms + worker.heartbeat_age_ms) * 1000)

    def add_stacks(self) -> list[WorkerRecord]:
        """Ask the workers, which takes a write. Returns those that did not answer."""
        asked = {item.worker.id: item.worker for item in self.items}
        if self._id and not self.items:  # it may be among those that a heartbeat had no room for
            asked = {worker.id: worker for worker in self.cut}
        known = {(item.worker.id, item.work.key): item for item in self.items}
        answers = self._ask(asked) if asked else {}
        for worker, stacks in answers.items():
            for stack in stacks:
                if item := known.get((worker, stack.work.key)):
                    item.stack = stack.text
                elif self._id:
                    self.items.append(self._item(stack.work, asked[worker]))
                    self.items[-1].stack = stack.text
        return [worker for id, worker in asked.items() if id not in answers]

    def _ask(self, workers: Collection[str]) -> dict[str, Sequence[Stack]]:
        request = uuid4().hex
        self._registry.ask_for_stacks(request, workers, self._id)
        give_up_at = time.monotonic() + ANSWER_WITHIN_S
        try:
            while len(answers := self._registry.stack_answers(request)) < len(workers):
                if time.monotonic() > give_up_at:
                    break
                time.sleep(_POLL_S)
            return answers
        finally:
            with suppress(StoreError):  # the next request clears it
                self._registry.withdraw_stack_request(request)
