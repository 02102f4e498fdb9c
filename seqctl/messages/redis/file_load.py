"""Sending a file of payloads to Redis, each line once."""

from seqctl.db.file_loads import Batches, Position, ResumableLoad
from seqctl.messages.redis.client import RedisClient


class RedisLoad(ResumableLoad):
    def __init__(self, client: RedisClient, batches: Batches, queue: str, delay_us: int) -> None:
        super().__init__(batches, (queue, delay_us))
        self._client = client
        self._queue = queue
        self._delay_ms = delay_us // 1000

    def _value(self, stored: int) -> str:
        return f"{self._run} {stored}"

    def _begin(self) -> Position:
        with self._client.errors():
            while not self._client.redis.hsetnx("seqctl:files", self._file, self._value(0)):
                if position := self._position():
                    return position
        return Position(self._run, 0)

    def _position(self) -> Position | None:
        with self._client.errors():
            run, _, stored = (
                (self._client.redis.hget("seqctl:files", self._file) or b"").decode().partition(" ")
            )
        return Position(run, int(stored)) if run else None

    def _store(self, stored: int, raws: list[bytes]) -> bool:
        positions = (self._value(stored), self._value(stored + len(raws)))
        return bool(
            self._client.script("send_part", self._queue, self._delay_ms, self._file, *positions, *raws)
        )

    def finish(self) -> None:
        self._client.script("end_file", self._file, self._run)
