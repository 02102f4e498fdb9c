"""The ledger of dead letters in Redis. scripts.lua lists the keys."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from seqctl.db.identity import StoreIdentity
from seqctl.errors import StoreError, UnreachableError
from seqctl.messages.redis.client import RedisClient
from seqctl.policy import payloads
from seqctl.records import LedgerEntry, Origin


def field_of(origin: Origin) -> str:
    return f"{origin.stored_at_ms} {origin.number}"


def _origin(store: str, field: str) -> Origin:
    at_ms, number = field.split()
    return Origin(store, int(number), int(at_ms))


class RedisLedger:
    def __init__(self, client: RedisClient, identity: Callable[[], StoreIdentity]) -> None:
        self._client = client
        self._identity = identity

    def require(self, purpose: str) -> None:
        self._identity()

    def store_id(self) -> str:
        try:
            return self._identity().id
        except UnreachableError:
            raise
        except StoreError:  # it has none yet, and this user may not write one
            return ""

    def highest_id(self) -> int | None:
        with self._client.errors(), suppress(ValueError):
            return int(self._client.redis.get("oseq:next_id") or 0)
        return None

    def entries(self, origins: Sequence[Origin]) -> list[LedgerEntry]:
        if not (fields := list(map(field_of, origins))):
            return []
        with self._client.errors():
            stores = [store.decode() for store in self._client.redis.smembers("seqctl:ledgers")]
            pipeline = self._client.redis.pipeline(transaction=False).smismember("seqctl:imports", fields)
            for store in stores:
                pipeline.hmget(f"seqctl:ledger:{store}", fields)
            in_first_ledger, *by_store = pipeline.execute()
        entries = [
            LedgerEntry(_origin("", field), "imported", None)
            for field, found in zip(fields, in_first_ledger, strict=True)
            if found
        ]
        for store, values in zip(stores, by_store, strict=True):
            for field, value in zip(fields, values, strict=True):
                if value:
                    event, _, copy = value.decode().partition(" ")
                    entries.append(LedgerEntry(_origin(store, field), event, int(copy) if copy else None))
        return entries

    def origins_of(self, copies: Sequence[int]) -> dict[int, list[Origin]]:
        with self._client.errors():
            values = self._client.redis.hmget("seqctl:copies", copies) if copies else []
        return {
            number: [_origin(*pair) for pair in payloads.decode(value)]
            for number, value in zip(copies, values, strict=True)
            if value
        }

    def mark_imported(self, origins: Sequence[Origin]) -> None:
        self._client.script("mark_imported", *(part for o in origins for part in (o.store, field_of(o))))
