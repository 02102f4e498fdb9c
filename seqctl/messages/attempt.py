"""A message as a read returns it, and one attempt at it."""

from hashlib import blake2s

from seqctl.db.identity import StoreIdentity
from seqctl.message import Message
from seqctl.policy.ids import number_of
from seqctl.work.attempt import Attempt
from seqctl.work.row import WorkRow

_HOOK_TRIES = 3  # lost reads past a message's limit, after which its on_exhausted hook is taken for the cause


class MessageRow(WorkRow, frozen=True):
    """`attempt` is its read count."""

    was_lost: int = 0  # its previous read ended without an answer
    created_at: float = 0  # in the backend's own unit
    due_at: int = 0  # when it had become visible, where the backend tells


class MessageAttempt(Attempt, kw_only=True):
    row: MessageRow
    identity: StoreIdentity

    def context(self) -> Message:
        return Message(self, self.payload)

    begin = context

    @property
    def hook_kills_workers(self) -> bool:
        return bool(self.row.was_lost) and self.row.attempt > self.handler.backoff.max_attempts + _HOOK_TRIES

    @property
    def idempotency_key(self) -> str:
        row, store = self.row, self.identity
        if number_of(row.id) <= store.last_v1_message_id:  # a receiver may have seen this key from 0.1.0
            return f"message-{row.id}-{_digest(row.queue.encode() + row.raw)}"
        # A store that is restored from a backup gives out ids again, so the time of the send counts too.
        return f"{store.id}-message-{row.id}-{_digest(f'{row.created_at} {row.queue} '.encode() + row.raw)}"


def _digest(data: bytes) -> str:
    return blake2s(data, digest_size=8).hexdigest()
