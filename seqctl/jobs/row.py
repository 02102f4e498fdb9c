"""A job, as a claim returns it."""

from seqctl.policy import options, payloads
from seqctl.policy.backoff import Backoff
from seqctl.work.row import WorkRow

PENDING = ("new", "parked", "ready")  # stored states; order_keys.sql explains the first two
ACTIVE = ("active", "detached")
ANY_STATE = (*PENDING, *ACTIVE, "failed")


class JobRow(WorkRow, frozen=True):
    type: str
    priority: int = 0
    run_at: int = 0
    requires_network: int = True
    order_key: str | None = None
    dedupe_key: str | None = None
    interruptions: int = 0  # times in a row that it was lost with its worker
    overrides: str | None = None  # JSON: the retry and timeout options that were given to enqueue
    history: str | None = None
    created_at: int | None = None  # a claim may leave out these two: see claim.sql
    edited_at: int | None = None
    external_id: str | None = None

    @property
    def position(self) -> tuple[int, int]:
        """Its place in its partition."""
        return self.run_at, int(self.id)

    def own_options(self) -> options.Options:
        try:
            return options.check_all(payloads.decode(self.overrides or "{}"), options.OVERRIDES)
        except (ValueError, AttributeError, RecursionError):
            return {}  # damaged in the store: its type's policy still applies

    def backoff(self, of_type: Backoff) -> Backoff:
        return options.backoff_of(self.own_options(), of_type) if self.overrides else of_type
