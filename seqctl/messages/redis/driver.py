"""Messages in Redis, under open-sequence's keys."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from secrets import token_hex
from typing import Any, Self

from seqctl.db.batches import BatchSize, by_weight
from seqctl.db.database import Clock, Wakeups, to_json
from seqctl.db.identity import StoreIdentity
from seqctl.db.pauses import Pause
from seqctl.errors import InvalidInputError, StoreError, UnreachableError
from seqctl.messages.attempt import MessageRow
from seqctl.messages.dead import DeadLetters
from seqctl.messages.driver import ANY_TOKEN, Changes, Counts, Driver, Read, Stored
from seqctl.messages.redis.client import RedisClient, RedisWakeups
from seqctl.messages.redis.dead import RedisDeadLetters
from seqctl.records import Scope

_BATCH = 1000  # Lua's unpack takes fewer than 8,000 values, and Redis serves nobody else meanwhile


def _take(changes: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    return dict(islice(changes, _BATCH))


def _whole(field: bytes | None) -> int:
    return int(field) if field and field.isdigit() else 0


class RedisDriver(Driver):
    def __init__(self, dsn: str, clock: Clock | None = None) -> None:
        self._dsn = dsn
        self._client = RedisClient(dsn, clock)
        self._wakeups: RedisWakeups | None = None
        self.label = self._client.label
        self.dead = RedisDeadLetters(self._client)

    def identity(self) -> StoreIdentity:
        id, last_v1_message_id = self._client.script("identity", token_hex(8))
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

    def settle_and_read(
        self, changes: Changes, reads: Sequence[Read], *, heed_pauses: bool = True
    ) -> tuple[list[str], list[MessageRow]]:
        releases = (
            (id, (r.token, r.delay_us // 1000, r.give_back, r.was_lost)) for id, r in changes.release.items()
        )
        pending = (iter(changes.delete.items()), releases, iter(changes.archive.items()))
        left = max(map(len, changes))
        changed: list[str] = []
        messages: list[MessageRow] = []
        while left > 0 or reads:
            left -= _BATCH
            reading = [] if left > 0 else reads
            wanted = [(read.queue, min(read.count, _BATCH), read.visibility_us // 1000) for read in reading]
            ids, rows = self._client.script(
                "settle_and_read", to_json([*map(_take, pending), wanted, heed_pauses])
            )
            changed += ids.decode().split("\x1e") if ids else ()
            messages += [MessageRow(row[0].decode(), row[1].decode(), *row[2:]) for row in rows]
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
        # Older versions of open-sequence did not pad their ids, and people leave the zeros out.
        return [form for id in ids if id.isprintable() for form in {id, id.zfill(16)}]

    def discard(self, ids: Sequence[str]) -> int:
        deleted = self.settle_and_read(Changes(delete=dict.fromkeys(ids, ANY_TOKEN)), [])[0]
        rest = by_weight(set(ids).difference(deleted), len, _BATCH)
        return len(deleted) + sum(int(self._client.script("drop_bodiless", *batch)) for batch in rest)

    def counts(self) -> dict[str, Counts]:
        names, now = self._client.queue_names(), self._client.now() // 1000
        with self._client.errors():
            pipeline = self._client.redis.pipeline(transaction=False)
            for name in names:
                key = f"oseq:q:{name}"
                pipeline.zcount(key, f"({now}", "+inf").zcount(key, "-inf", now).zrange(
                    key, 0, 0, withscores=True
                )
                pipeline.llen(f"oseq:dead:{name}").llen(f"seqctl:kept:{name}")
            replies = iter(pipeline.execute())
        counts = {}
        for name in names:
            hidden, ready, head, dead, kept = islice(replies, 5)
            if hidden or ready or dead or kept:
                oldest_ms = max(0, int(now - max(0, head[0][1]))) if ready and head else None
                counts[name] = Counts(hidden + ready, ready, oldest_ms, dead + kept)
        return counts

    def queues(self) -> list[str]:
        return self._client.queue_names()

    def _load(self, queue: str, members: list[tuple[bytes, float]]) -> list[Stored]:
        now = self._client.now()
        with self._client.errors():
            pipeline = self._client.redis.pipeline(transaction=False)
            for id, _ in members:
                pipeline.hmget(b"oseq:m:" + id, "payload", "read_ct", "created_at")
            bodies = pipeline.execute(raise_on_error=False)
        return [
            Stored(
                id.decode(errors="replace"),
                queue,
                (body[0] or b"null") if any(body) else b"",  # it has just been settled, or was evicted
                _whole(body[1]),
                int(max(0, min(score, 2**43)) * 1000) - now,
                _whole(body[2]) * 1000,
            )
            for (id, score), body in zip(members, bodies, strict=True)
            if isinstance(body, list)
        ]

    def peek(self, queue: str, limit: int) -> list[Stored]:
        found: dict[str, Stored] = {}
        start = 0
        while len(found) < limit:
            end = start + min(_BATCH, max(limit - len(found), start))
            with self._client.errors():
                members = self._client.redis.zrange(f"oseq:q:{queue}", start, end - 1, withscores=True)
            if not members:
                break
            found |= {message.id: message for message in self._load(queue, members) if message.raw}
            start = end
        return list(found.values())[:limit]

    def scan(self, queue: str) -> Iterator[list[Stored]]:
        cursor, batch = 0, BatchSize(_BATCH)
        while True:
            with self._client.errors():
                cursor, members = self._client.redis.zscan(f"oseq:q:{queue}", cursor, count=batch.size)
            yield batch.timed(lambda found: self._load(queue, found), members)
            if not cursor:
                return

    def restore(self, messages: Sequence[Stored]) -> None:
        for queue, group in groupby(messages, lambda message: message.queue):
            values = ((m.raw, m.due_in_us // 1000, m.read_count, m.created_at // 1000) for m in group)
            self._client.script("restore", queue, *(value for four in values for value in four))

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

    def warnings(self) -> list[tuple[str, str]]:
        # From INFO, because hosted Redis often denies CONFIG.
        info: dict[str, Any] = {}
        try:
            with self._client.errors():
                info = self._client.redis.info()
        except UnreachableError:
            raise
        except StoreError:
            return []
        found = []
        if not info.get("aof_enabled", True):
            risk = "Redis has no append-only file, so a crash loses every message since its last snapshot."
            found.append((risk, f"{self._client.cli} config set appendonly yes"))
        if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
            risk = f"Redis silently evicts messages when it is full (maxmemory-policy {policy})."
            found.append((risk, f"{self._client.cli} config set maxmemory-policy noeviction"))
        return found

    def note_rows(self, queue: str, *, fails_rows: bool) -> None:
        self._client.script("note_rows", queue, int(fails_rows))

    def refuse_without_rows(self, dead: DeadLetters, scope: Scope) -> None:
        with self._client.errors():
            queues = sorted(name.decode() for name in self._client.redis.smembers("seqctl:fails_rows"))
        for queue in queues:
            if scope.queue in (None, queue) and any(dead.scan(scope._replace(queue=queue))):
                raise InvalidInputError(
                    f"The consumer of {queue} marks rows as failed, and would drop these as stale. "
                    "Set SEQ_DB_DSN too, so that the rows are reopened. Nothing changed."
                )

    def listen(self, queues: Collection[str]) -> tuple[Self, Wakeups]:
        other = type(self)(self._dsn, self._client.clock)
        other._wakeups = RedisWakeups(other._client)
        return other, other._wakeups

    def close(self) -> None:
        if self._wakeups:
            self._wakeups.close()
        with suppress(OSError):
            self._client.close()
