"""Messages in Redis, under open-sequence's keys."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from secrets import token_hex
from typing import Any, Self

from seqctl.db.batches import MAX_BYTES, BatchSize, by_weight
from seqctl.db.database import Clock, Database, Wakeups, to_json
from seqctl.db.file_loads import Batches, FileLoad
from seqctl.db.identity import StoreIdentity
from seqctl.db.pauses import Pause
from seqctl.errors import StoreError, UnreachableError
from seqctl.messages.attempt import MessageRow
from seqctl.messages.driver import ANY_TOKEN, MOST_HIDDEN, Changes, Counts, Driver, Read, Stored, StoreWarning
from seqctl.messages.redis.client import IS_CLUSTER, RedisClient, RedisWakeups
from seqctl.messages.redis.dead import RedisDeadLetters
from seqctl.messages.redis.file_load import RedisLoad
from seqctl.messages.redis.ledger import RedisLedger
from seqctl.messages.redis.moves import RedisMoves, parse_message
from seqctl.messages.redis.notes import RedisNotes

_BATCH = 1000  # Lua's unpack takes fewer than 8,000 values, and Redis serves nobody else meanwhile


def _take(changes: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    return dict(islice(changes, _BATCH))


def _decode(lost_reads: int, interruptions: int, error: bytes | None) -> tuple[int, int, str | None]:
    return lost_reads, interruptions, error.decode() if error else None


class RedisDriver(Driver):
    """`rows_db` is the database with the rows that consumers check, if one is set."""

    def __init__(self, dsn: str, clock: Clock | None = None, rows_db: Database | None = None) -> None:
        self._dsn = dsn
        self._client = RedisClient(dsn, clock)
        self._wakeups: RedisWakeups | None = None
        self.label = self._client.label
        self.dead = dead = RedisDeadLetters(self._client, RedisLedger(self._client, self.identity), rows_db)
        self.moves = RedisMoves(self._client, dead)
        self.notes = RedisNotes(self._client)

    def identity(self) -> StoreIdentity:
        with self._client.errors():  # reading first serves a user who may not write
            fields = self._client.redis.hmget("seqctl:store", "id", "last_v1_message_id")
        id, last_v1_message_id = fields if all(fields) else self._client.script("identity", token_hex(8))
        return StoreIdentity(id.decode(), 0, int(last_v1_message_id))

    def insert(self, queue: str, raws: Sequence[bytes], delay_us: int, conn: Any = None) -> list[str]:
        ids: list[str] = []
        for batch in by_weight(raws, len, 5 * _BATCH):
            try:
                first = self._client.script("send", queue, delay_us // 1000, *batch)
            except StoreError as error:
                raise type(error)(f"{error} The first {len(ids):,} were sent.") if ids else error from None
            ids += [f"{id:016d}" for id in range(first, first + len(batch))]
        return ids

    def send_file(self, queue: str, batches: Batches, delay_us: int) -> FileLoad:
        return RedisLoad(self._client, batches, queue, delay_us)

    def settle_and_read(
        self, changes: Changes, reads: Sequence[Read], *, heed_pauses: bool = True
    ) -> tuple[list[str], list[MessageRow]]:
        releases = (
            (id, (r.token, r.delay_us // 1000, r.give_back, r.error, r.survived))
            for id, r in changes.release.items()
        )
        pending = (iter(changes.delete.items()), releases, iter(changes.archive.items()))
        left = max(map(len, changes))
        changed: list[str] = []
        messages: list[MessageRow] = []
        while left > 0 or reads:
            left -= _BATCH
            reading = [] if left > 0 else reads
            wanted = [(r.queue, min(r.count, _BATCH), r.visibility_us // 1000, r.unnoted) for r in reading]
            ids, rows = self._client.script(
                "settle_and_read", to_json([*map(_take, pending), wanted, heed_pauses])
            )
            changed += ids.decode().split("\x1e") if ids else ()
            messages += [
                MessageRow(id.decode(), queue.decode(), token, raw, count, 1, created_at, 0, *_decode(*note))
                if note
                else MessageRow(id.decode(), queue.decode(), token, raw, count, 0, created_at)
                for id, queue, token, raw, count, note, created_at in rows
            ]
            if reading:
                # With no visibility timeout, another round would read the same messages again.
                full = [r for r in reads if len(rows) >= _BATCH and r.count > _BATCH and r.visibility_us]
                reads = [read._replace(count=read.count - _BATCH) for read in full]
        return changed, messages

    def renew(self, held: Mapping[str, int], visibility_us: int) -> set[str]:
        return {id.decode() for id in self._client.script("renew", visibility_us // 1000, to_json(held))}

    def heads(self, queues: Sequence[str]) -> tuple[int, dict[str, int]]:
        now, *heads = self._client.script("heads", *queues)
        times = {
            queue: max(0, min(float(head), 2**53)) for queue, head in zip(queues, heads, strict=True) if head
        }
        return now * 1000, {queue: int(at * 1000) for queue, at in times.items()}

    def normalize_ids(self, ids: Iterable[str]) -> list[str]:
        # Ids are not padded here, because older versions of open-sequence stored them unpadded.
        return [id for id in ids if id.isprintable()]

    def discard(self, ids: Sequence[str]) -> int:
        deleted = self.settle_and_read(Changes(delete=dict.fromkeys(ids, ANY_TOKEN)), [])[0]
        rest = by_weight(set(ids).difference(deleted), len, _BATCH)
        return len(deleted) + sum(int(self._client.script("drop_bodiless", *batch)) for batch in rest)

    def counts(self) -> dict[str, Counts]:
        names = self._client.queue_names()
        rows: list[list[int]] = []
        while len(rows) < len(names):
            rows += self._client.script("counts", MOST_HIDDEN, *names[len(rows) : len(rows) + _BATCH])
        return {
            name: Counts(hidden + ready, ready, age_ms if ready else None, dead, retrying, held)
            for name, (hidden, ready, dead, retrying, held, age_ms) in zip(names, rows, strict=True)
            if hidden or ready or dead
        }

    def queues(self) -> list[str]:
        return self._client.queue_names()

    def _load(self, ids: Sequence[str | bytes]) -> Iterator[list[Stored]]:
        """In pages of a few MiB, without those that have gone."""
        while ids:
            now_ms, looked, rows = self._client.script("load", MAX_BYTES, *ids[:_BATCH])
            ids = ids[looked:]
            found = (
                parse_message(id, queue.decode(errors="replace"), *fields) for id, queue, *fields in rows
            )
            yield [
                Stored(m.id, m.queue, m.raw, m.read_count, m.visible_at, m.created_at, now_ms * 1000)
                for m in found
            ]

    def find_pages(self, ids: Sequence[str]) -> Iterator[list[Stored]]:
        return self._load(self.normalize_ids(ids))

    def count_ahead(self, message: Stored, most: int) -> int:
        with self._client.errors():
            return min(most, int(self._client.redis.zrank(f"oseq:q:{message.queue}", message.id) or 0))

    def peek_pages(self, queue: str, limit: int) -> Iterator[list[Stored]]:
        seen: set[str] = set()  # workers move messages back, so that one may be met twice
        start = 0
        while len(seen) < limit:
            end = start + min(_BATCH, max(limit - len(seen), start))
            with self._client.errors():
                ids = self._client.redis.zrange(f"oseq:q:{queue}", start, end - 1)
            if not ids:
                return
            for page in self._load(ids):
                page = [m for m in page if m.queue == queue and m.id not in seen][: limit - len(seen)]
                seen.update(message.id for message in page)
                yield page
                if len(seen) == limit:
                    return
            start = end

    def scan_ids(self, queue: str) -> Iterator[list[str]]:
        cursor, batch = 0, BatchSize(_BATCH)
        while True:
            with self._client.errors():
                cursor, members = batch.timed(
                    lambda at: self._client.redis.zscan(f"oseq:q:{queue}", at, count=batch.size), cursor
                )
            yield [id.decode(errors="replace") for id, _ in members]
            if not cursor:
                return

    def scan(self, queue: str) -> Iterator[list[Stored]]:
        return (page for ids in self.scan_ids(queue) for page in self._load(ids))

    def pause(self, queue: str, for_ms: float | None, reason: str | None) -> None:
        self._client.script("pause", queue, 0 if for_ms is None else max(1, int(for_ms)), reason or "")

    def resume(self, queue: str) -> bool:
        return bool(self._client.script("resume", queue))

    def pauses(self) -> dict[str, Pause]:
        now = self._client.now()
        with self._client.errors():
            stored = self._client.redis.hgetall("seqctl:pauses")
        pauses = {}
        for queue, value in stored.items():
            until, _, reason = value.decode().partition(" ")
            if not int(until) or int(until) * 1000 > now:
                pauses[queue.decode()] = Pause(reason or None, int(until) * 1000 or None)
        return pauses

    def warnings(self) -> list[StoreWarning]:
        # From INFO, because hosted Redis often denies CONFIG.
        info = self._unless_denied(self._client.redis.info) or {}
        if info.get("cluster_enabled"):
            return [StoreWarning(f"{self.label} {IS_CLUSTER}", None, critical=True)]
        found = []
        if not info.get("aof_enabled", True):
            risk = "Redis has no append-only file, so a crash loses every message since its last snapshot."
            found.append(self._to_set(risk, "appendonly", "yes"))
        if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
            risk = f"Redis silently evicts messages when it is full (maxmemory-policy {policy})."
            found.append(self._to_set(risk, "maxmemory-policy", "noeviction"))
        return found

    def _to_set(self, risk: str, setting: str, value: str) -> StoreWarning:
        if self._unless_denied(lambda: self._client.redis.config_get(setting)):
            return StoreWarning(risk, f"{self._client.cli} config set {setting} {value}")
        advice = (
            f"CONFIG is denied here, so set {setting} to {value} in redis.conf or your provider's console."
        )
        return StoreWarning(f"{risk} {advice}", None)

    def _unless_denied(self, command: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
        try:
            with self._client.errors():
                return command()
        except UnreachableError:
            raise
        except StoreError:
            return None

    def note_row_failures(self, fails_rows: Mapping[str, bool]) -> None:
        pairs = ((queue, int(fails)) for queue, fails in fails_rows.items())
        self._client.script("note_row_failures", *(value for pair in pairs for value in pair))

    def listen(self, queues: Collection[str]) -> tuple[Self, Wakeups]:
        other = type(self)(self._dsn, self._client.clock)
        other._wakeups = RedisWakeups(other._client)
        return other, other._wakeups

    def close(self) -> None:
        if self._wakeups:
            self._wakeups.close()
        with suppress(OSError):
            self._client.close()
