"""Notes on messages, in Redis."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from seqctl.db.parameters import to_json
from seqctl.messages.notes import Note, Notes
from seqctl.messages.redis.client import RedisClient
from seqctl.policy import payloads

_PAGE = 500


def _parse(id: bytes, text: bytes) -> Note:
    note = payloads.decode(text)
    return Note(
        id.decode(errors="replace"),
        note["read_ct"],
        note["in_flight"],
        note["lost_reads"],
        note.get("error"),
        note.get("failed_at") and note["failed_at"] * 1000,
    )


class RedisNotes(Notes):
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._unpruned: list[bytes] = []  # the queues that this round has yet to finish
        self._cursor = b"0"

    def _load(self, queue: str, ids: Sequence[str | bytes]) -> Iterator[Note]:
        for start in range(0, len(ids), _PAGE):
            found: Iterable[list[bytes]] = self._client.script(
                "load_notes", queue, *ids[start : start + _PAGE]
            )
            yield from (_parse(id, text) for id, text in found)

    def find(self, queue: str, ids: Sequence[str]) -> dict[str, Note]:
        return {note.id: note for note in self._load(queue, ids)}

    def retrying(self, queue: str, limit: int) -> list[Note]:
        with self._client.errors():
            ids = self._client.redis.zrange(f"seqctl:retrying:{queue}", 0, limit + _PAGE, desc=True)
        return [note for note in self._load(queue, ids) if not note.in_flight][:limit]

    def record_failures(self, failures: Mapping[str, tuple[int, str]]) -> set[str]:
        return {id.decode() for id in self._client.script("record_failures", to_json(failures))}

    def prune(self) -> bool:
        with self._client.errors():
            self._unpruned = self._unpruned or list(self._client.redis.smembers("seqctl:noted_queues"))
        found = 0
        while self._unpruned and not found:
            self._cursor, found = self._client.script("prune_notes", self._unpruned[-1], self._cursor, _PAGE)
            if self._cursor != b"0":
                break
            self._unpruned.pop()
        return bool(found)
