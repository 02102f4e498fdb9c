"""A message as a read returns it, and one attempt at it."""

from hashlib import blake2s

from seqctl.db.identity import StoreIdentity
from seqctl.message import Message
from seqctl.policy.crashes import CRASH_LIMIT, LOSS_LIMIT
from seqctl.policy.ids import number_of
from seqctl.policy.outcomes import Outcome, after_failure
from seqctl.work.attempt import Attempt
from seqctl.work.row import WorkRow

_HOOK_TRIES = (
    3  # losses after its handler stopped being run, at which its on_exhausted hook is taken for the cause
)


class MessageRow(WorkRow, frozen=True):
    """`attempt` is its read count."""

    noted: int = 0  # this read is in its note
    created_at: float = 0  # in the backend's own unit
    due_at: int = 0  # when it had become visible, where the backend tells
    lost_reads: int = 0  # earlier reads that ended with their worker, and do not count toward its limit
    interruptions: int = 0  # the latest of those, in a row
    last_error: str | None = None

    @property
    def counted_reads(self) -> int:
        return self.attempt - self.lost_reads


class MessageAttempt(Attempt, kw_only=True):
    row: MessageRow
    identity: StoreIdentity

    def context(self) -> Message:
        return Message(self, self.payload)

    begin = context

    def judge(self, error: BaseException) -> Outcome:
        return after_failure(error, self.row.counted_reads, self.handler.backoff)

    @property
    def hook_kills_workers(self) -> bool:
        # At LOSS_LIMIT the handler has only just stopped being run, so the hook has not been tried yet.
        losses = self.row.interruptions
        return not self.started_at and losses >= CRASH_LIMIT + _HOOK_TRIES and losses != LOSS_LIMIT

    @property
    def idempotency_key(self) -> str:
        row, store = self.row, self.identity
        if number_of(row.id) <= store.last_v1_message_id:  # a receiver may have seen this key from 0.1.0
            return f"message-{row.id}-{_digest(row.queue.encode() + row.raw)}"
        # A store that is restored from a backup gives out ids again, so the time of the send counts too.
        return f"{store.id}-message-{row.id}-{_digest(f'{row.created_at} {row.queue} '.encode() + row.raw)}"


def _digest(data: bytes) -> str:
    return blake2s(data, digest_size=8).hexdigest()
