"""Sweeps: a query finds the rows that need work, and each one without a message gets one."""

from collections.abc import Container, Iterator
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from uuid import UUID

from seqctl.db.batches import MAX_BYTES, by_weight
from seqctl.db.database import Database
from seqctl.errors import InvalidInputError
from seqctl.messages.driver import Driver
from seqctl.messages.rows import row_key
from seqctl.policy import options, payloads
from seqctl.policy.outcomes import PlainError
from seqctl.policy.text import plural
from seqctl.records import Scope

ROWS_PER_PASS = 50_000


class BadRowsError(PlainError):
    """The pass sent all but some bad rows. The next pass must still start from `position`."""

    def __init__(self, message: str, position: Any) -> None:
        super().__init__(message)
        self.position = position


@dataclass(frozen=True)
class Sweep:
    sql: str  # each row becomes a payload, by column name
    queue: str | None  # None: each row names its queue in a column "queue"
    key: str | None = None  # the column that tells rows apart; by default the first that is not "v"
    limit: int = 1000  # messages sent in one pass


def _sequence(sql: str, queue: str | None, every_ms: int) -> tuple[Sweep, int]:
    return Sweep(" ".join(sql.split()), queue), every_ms


# For open-sequence's own tables. Its reaper trusts enqueued_at, and so never sees a message that was lost.
SEQUENCE_SWEEPS = {
    "reap": _sequence(
        """select 1 as v, id as run_id, 'seq_' || channel as queue from seq.runs
           where status = 'running' and channel is not null and created_at <= now() - interval '2 minutes'""",
        None,
        60_000,
    ),
    "webhooks": _sequence(
        """select 1 as v, id as delivery_id from seq.webhook_deliveries
           where status = 'pending' and next_attempt_at <= now()""",
        "seq_webhooks",
        30_000,
    ),
    "signals": _sequence(
        "select 1 as v, id as signal_id from seq.signals where processed_at is null", "seq_signals", 30_000
    ),
}


class _Rows:
    """The rows of one pass. Their payloads wait in a temporary file, because 50,000 of them may not fit in memory."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.count = 0
        self.key = ""  # the name of the column
        self.last_key: Any = None
        self.faults: list[str] = []
        # By queue and key: the row's index, and its payload's hash.
        self.unqueued: dict[str, dict[str, tuple[int, int]]] = {}
        self._keys_and_queues: list[tuple[Any, str]] = []
        self._spool = spool

    def add(self, sweep: Sweep, row: dict[str, Any]) -> None:
        self.count += 1
        self.last_key = key = row[self.key]
        try:
            queue, raw = _message_for(sweep, row, self.key)
            mine = (len(self._keys_and_queues), hash(raw))
            first = self.unqueued.setdefault(queue, {}).setdefault(str(key), mine)
            if first[1] != mine[1]:
                raise InvalidInputError(
                    "Different rows have this key. Set key to a column that tells them apart."
                )
        except InvalidInputError as error:  # one bad row must not keep the others waiting
            self.faults.append(f"{self.key} {str(key)[:80]}: {error}")
        else:
            if first is mine:
                self._keys_and_queues.append((key, queue))
                self._spool.write(raw + b"\n")

    def read(self, indexes: Container[int]) -> Iterator[tuple[Any, str, bytes]]:
        """The key, queue and payload of these rows, in order."""
        self._spool.seek(0)
        for index, ((key, queue), line) in enumerate(zip(self._keys_and_queues, self._spool, strict=False)):
            if index in indexes:
                yield key, queue, line[:-1]


def _query(sweep: Sweep, db: Database, after: Any, spool: IO[bytes]) -> _Rows:
    source = f"select * from (\n{sweep.sql.strip().removesuffix(';')}\n) as swept"
    spool.seek(0)
    rows = _Rows(spool)
    with db.read_only() as conn:
        names = [column[0] for column in conn.execute(f"{source} limit 0").description]
        key = rows.key = sweep.key or next((name for name in names if name not in ("v", "queue")), "")
        if key not in names or (sweep.queue is None and "queue" not in names):
            raise PlainError(f"The sweep's query has no column {key if key not in names else 'queue'!r}.")
        column = '"' + key.replace('"', '""') + '"'
        condition = "is not null" if after is None else "> $1"
        page = f"{source} where {column} {condition} order by {column} limit {ROWS_PER_PASS}"
        with closing(db.stream(conn, page, [] if after is None else [after])) as found:
            for row in found:
                rows.add(sweep, dict(zip(names, row, strict=True)))
    return rows


def _next_rows(sweep: Sweep, db: Database, after: Any, spool: IO[bytes]) -> _Rows:
    """The rows whose keys follow `after`, or if there are none, those from the start."""
    if after is not None:
        try:
            if (rows := _query(sweep, db, after, spool)).count:
                return rows
        except Exception as error:  # the query may have changed, so that its key no longer fits `after`
            if db.translate_error(error) is None:
                raise
    return _query(sweep, db, None, spool)


def _message_for(sweep: Sweep, row: dict[str, Any], key: str) -> tuple[str, bytes]:
    """A row's queue and payload. The column "queue" is not part of the payload."""
    if type(row[key]) not in (str, int, UUID, Decimal):  # other types are spelt differently in a payload
        raise InvalidInputError("A sweep's key must be text, a UUID or a whole number.")
    queue: str = sweep.queue or options.check("queue", row.pop("queue"))
    return queue, payloads.encode(row, allow_nul=False)


def _forget_queued(rows: _Rows, driver: Driver) -> None:
    for queue, unqueued in rows.unqueued.items():
        # Live before dead: a message that dies meanwhile is then seen in one place or the other.
        pages: Any = chain(driver.scan(queue), driver.dead.scan(Scope(queue=queue)))
        for message in chain.from_iterable(pages):
            unqueued.pop(row_key(message.raw, rows.key) or "", None)
            if not unqueued:
                break


def run_sweep(sweep: Sweep, db: Database, driver: Driver, after: Any) -> tuple[int, int, Any]:
    """One pass, from the key that follows `after`. Returns (sent, skipped, where the next pass starts)."""
    with SpooledTemporaryFile(8 * MAX_BYTES) as spool:
        rows = _next_rows(sweep, db, after, spool)
        _forget_queued(rows, driver)
        wanted = sorted(index for unqueued in rows.unqueued.values() for index, _ in unqueued.values())
        sending = set(wanted[: sweep.limit])
        last = rows.last_key if rows.count == ROWS_PER_PASS else None
        for batch in by_weight(rows.read(sending), lambda row: len(row[2]), ROWS_PER_PASS):
            for queue in rows.unqueued:
                if raws := [raw for _, its_queue, raw in batch if its_queue == queue]:
                    driver.insert(queue, raws, 0)
            if len(wanted) > sweep.limit:
                last = batch[-1][0]
    position = last if last is None or isinstance(last, int) else str(last)
    if rows.faults:
        left_out = plural(len(rows.faults), "row")
        raise BadRowsError(f"Sent {len(sending):,}, but left out {left_out}. {rows.faults[0]}", position)
    return len(sending), rows.count - len(wanted), position
