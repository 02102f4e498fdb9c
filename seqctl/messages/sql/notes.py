"""Notes on messages, in Postgres and SQLite."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from seqctl.db.database import Database
from seqctl.db.queries import Rows, Statement
from seqctl.messages.attempt import MessageRow
from seqctl.messages.driver import Release
from seqctl.messages.notes import Note, Notes

_PRUNE_PAGE = 2000
_COUNTED = 100_000 - 2  # what `count_reads` adds to a token


def _notes(rows: Rows) -> list[Note]:
    return [Note(id, reads, bool(in_flight), *rest) for id, reads, in_flight, *rest in rows]


class SqlNotes(Notes):
    def __init__(self, db: Database) -> None:
        self._db = db
        self._queries = db.queries("messages")
        self._access: tuple[Any, ...] | None = None
        self._pruned_to = 0

    def _may(self, *, write: bool = False) -> bool:
        """Asks again until the table is there, since `seqctl init` may make it at any time."""
        self._access = self._access or next(iter(self._db.rows(self._queries("notes_access"))), None)
        return bool(self._access and self._access[0] and (self._access[1] or not write))

    def find(self, queue: str, ids: Sequence[str]) -> dict[str, Note]:
        rows = self._db.rows(self._queries("notes_by_id", ids=list(map(int, ids)))) if self._may() else []
        return {note.id: note for note in _notes(rows)}

    def retrying(self, queue: str, limit: int) -> list[Note]:
        if not self._may():
            return []
        return _notes(self._db.rows(self._queries("retrying_notes", queue=queue, limit=limit)))

    def record_failures(self, failures: Mapping[str, tuple[int, str]]) -> set[str]:
        changes = {id: Release(token, 0, error=error)._asdict() for id, (token, error) in failures.items()}
        return {
            str(id)
            for (id,) in self._db.rows(self._queries("note_releases", ids=changes.keys(), changes=changes))
        }

    def prune(self) -> bool:
        page = self._db.rows(self._queries("note_ids", after=self._pruned_to, limit=_PRUNE_PAGE))
        ids = [id for (id,) in page]
        self._pruned_to = ids[-1] if len(ids) == _PRUNE_PAGE else 0
        return any(self._db.run_groups(self.forgetting(ids))[0])

    def counts(self, most_hidden: int) -> tuple[dict[str, int] | None, dict[str, int]]:
        """By queue: how many are retrying, if that can be known, and how many are held."""
        held = (
            self._queries.variant("held_counts", optional=(readable := self._may())),
            {"limit": most_hidden},
        )
        retrying: dict[str, int] | None = (
            dict(self._db.rows(self._queries("retrying_counts"))) if readable else None
        )
        return retrying, dict(self._db.rows(held))

    def releasing(self, releases: dict[str, dict[str, Any]]) -> list[Statement]:
        """To run before the release."""
        noting = self._queries("note_releases", ids=releases.keys(), changes=releases)
        return [noting] if self._may(write=True) else []

    def forgetting(self, ids: Collection[str | int]) -> list[Statement]:
        """To run after whatever removes these messages."""
        if ids and self._may(write=True):
            return [self._queries("forget_notes", ids=list(map(int, ids)))]
        return []

    def count_reads(self, rows: Sequence[MessageRow]) -> list[MessageRow]:
        """Count and note the reads that `read` left uncounted. Drops any message that has changed hands since.

        This second round trip keeps notes out of the plain read. A crash before it costs the messages no read.
        """
        tokens = {row.id: row.token for row in rows if row.noted}
        counted = {id: token + _COUNTED for id, token in tokens.items()}
        _, noted = self._db.run(
            self._queries("count_reads", ids=tokens.keys(), tokens=tokens),
            self._queries("note_reads", ids=counted.keys(), tokens=counted),
        )
        changes = {
            id: {"token": counted[id], "lost_reads": lost, "interruptions": in_a_row, "last_error": error}
            for id, lost, in_a_row, error in noted
        }
        return [
            msgspec.structs.replace(row, attempt=row.attempt + 1, **changes[row.id]) if row.noted else row
            for row in rows
            if not row.noted or row.id in changes
        ]
