"""The workers that are up, as each reports itself."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from seqctl.db.database import Database
from seqctl.db.declarations import LOST_AFTER_MS
from seqctl.db.parameters import to_json
from seqctl.policy.units import format_time
from seqctl.settings import UNNAMED
from seqctl.worker.history.counts import encode

HEARTBEAT_S = 1
MAX_RUNNING = 1000
DURATION_BUCKETS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600)
_FORGET_AFTER_US = 3_600_000_000
_STACK_REQUEST_US = 30_000_000
_BURSTS_APART_US = 20_000_000


class Tally(msgspec.Struct):
    """What one handler has done since its worker started."""

    kind: str
    name: str
    queue: str
    outcomes: dict[str, int] = {}
    durations: list[int] = msgspec.field(default_factory=lambda: [0] * (len(DURATION_BUCKETS_S) + 1))
    total_s: float = 0.0


class Slots(msgspec.Struct):
    kind: str
    queue: str
    size: int
    busy: int


class Running(msgspec.Struct):
    kind: str
    name: str
    id: str
    age_ms: int
    queue: str = ""
    timeout_ms: float | None = None
    attempt: int = 1
    abandoned: bool = False  # it timed out or was told to stop, and its code is still running
    holds_retry: bool = False  # abandoned, and the work cannot start again until this code ends
    hung: bool = False  # abandoned for so long that it is not expected to end

    @property
    def key(self) -> tuple[str, str, int]:
        return self.kind, self.id, self.attempt


class Stack(msgspec.Struct):
    work: Running
    text: str


def is_same_id(stored: str, typed: str) -> bool:
    """The log shows an id from Redis without its leading zeros."""
    return stored.lstrip("0") == typed.strip().lstrip("0")


class BlockedLoop(msgspec.Struct):
    """The last time that code held up the event loop."""

    name: str | None  # of the handler, where that is known
    place: str  # the line of code
    blocked_ms: int
    ended_ms_ago: int


class Report(msgspec.Struct):
    host: str = ""
    pid: int = 0
    version: str = ""
    app: str = UNNAMED
    release: str | None = None
    online: bool = True
    last_error: str | None = msgspec.field(default=None, name="trouble")  # why it cannot work just now
    maintenance_errors: list[str] = []
    slots: list[Slots] = []
    running: list[Running] = []  # longest first, up to MAX_RUNNING
    running_left_out: int = 0
    blocked_loop: BlockedLoop | None = None
    no_child: str | None = None  # why it hands back its isolated jobs
    tallies: list[Tally] = []


class WorkerRecord(NamedTuple):
    id: str
    started_at: int
    heartbeat_age_ms: int
    draining: bool
    report: Report

    @property
    def lost(self) -> bool:
        return self.heartbeat_age_ms > LOST_AFTER_MS

    @property
    def state(self) -> str:
        if self.lost or self.draining or self.report.last_error:
            return "lost" if self.lost else "stopping" if self.draining else "failing"
        return "busy" if any(slots.busy for slots in self.report.slots) else "idle"

    @property
    def working(self) -> bool:
        """Whether it takes new work."""
        return self.state in ("busy", "idle")

    def handles(self, kind: str, queue: str, name: str | None = None) -> bool:
        return any(
            t.kind == kind and t.queue == queue and name in (None, t.name) for t in self.report.tallies
        )

    def as_json(self) -> dict[str, Any]:
        report = msgspec.to_builtins(self.report)
        handlers = [
            {key: tally[key] for key in ("kind", "name", "queue", "outcomes")}
            for tally in report.pop("tallies")
        ]
        own = {"id": self.id, "state": self.state, "started_at": format_time(self.started_at)}
        return {**own, "heartbeat_age_ms": self.heartbeat_age_ms, **report, "handlers": handlers}


class Bursts(NamedTuple):
    """How workers that end by themselves have been coming to one queue."""

    last_at: int
    every: int  # microseconds


class WorkerRegistry:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._queries = db.queries("worker")

    def heartbeat(self, id: str, report: Report, *, draining: bool) -> dict[str, str | None]:
        """Returns the requests for stacks that wait for this worker, each with the id that it asks about, if any."""
        _, requests = self._db.run(
            self._queries("heartbeat", id=id, draining=draining, report=to_json(report).decode()),
            self._queries("stack_requests", worker=id, age=_STACK_REQUEST_US),
        )
        return dict(requests)

    def ask_for_stacks(self, request: str, workers: Iterable[str], item: str | None) -> None:
        self._db.run(*(self._queries("ask_for_stacks", worker=id, id=request, item=item) for id in workers))

    def answer_stacks(self, request: str, worker: str, stacks: Iterable[Stack]) -> None:
        self._db.run(self._queries("answer_stacks", worker=worker, id=request, answer=encode(stacks)))

    def stack_answers(self, request: str) -> dict[str, Sequence[Stack]]:
        """By worker."""
        rows = self._db.rows(self._queries("stack_answers", id=request))
        return {worker: msgspec.json.decode(answer, type=list[Stack]) for worker, answer in rows}

    def withdraw_stack_request(self, request: str) -> None:
        self._db.run(self._queries("drop_stack_requests", id=request, age=_STACK_REQUEST_US))

    def forget_lost(self) -> None:
        declarations = self._db.queries("db")("forget_declarations", after=_FORGET_AFTER_US)
        self._db.run(self._queries("forget_lost", after=_FORGET_AFTER_US), declarations)

    def leave(self, id: str) -> None:
        self._db.run(self._queries("leave", id=id), self._db.queries("db")("withdraw", worker=id))

    def note_burst(self, queues: Iterable[tuple[str, str]]) -> None:
        """Call as a worker that ends by itself leaves these queues, each a name and a kind."""
        note = partial(self._queries, "note_burst", apart=_BURSTS_APART_US)
        self._db.run(*(note(queue=queue, kind=kind) for queue, kind in sorted(queues)))

    def bursts(self) -> dict[tuple[str, str], Bursts]:
        """By the name and kind of each queue that has had three."""
        rows = self._db.rows(self._queries("bursts"))
        return {(queue, kind): Bursts(last_at, every) for kind, queue, last_at, every in rows}

    def remember_queues(self, names: Iterable[str]) -> None:
        self._db.run(*(self._queries("remember_queue", queue=name) for name in sorted(names)))

    def queues(self) -> list[str]:
        """The message queues that any worker has ever consumed."""
        return sorted(queue for (queue,) in self._db.rows(self._queries("queues")))

    def all(self) -> list[WorkerRecord]:
        """Oldest first, with those lost in the last hour."""
        rows = self._db.rows(self._queries("workers"))
        workers = [
            WorkerRecord(
                id, started_at, max(0, age // 1000), bool(draining), msgspec.json.decode(report, type=Report)
            )
            for id, started_at, age, draining, report in rows
            if age < _FORGET_AFTER_US
        ]
        return sorted(workers, key=lambda worker: (worker.started_at, worker.id))
