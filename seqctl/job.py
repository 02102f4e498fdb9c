"""A job, as its handler receives it."""

from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from seqctl.errors import InvalidInputError
from seqctl.policy import options, payloads
from seqctl.policy.backoff import Backoff
from seqctl.policy.outcomes import Outcome, after_failure
from seqctl.work import Work

if TYPE_CHECKING:
    import typing_extensions

    Payload = typing_extensions.TypeVar("Payload", default=Any)
else:
    Payload = TypeVar("Payload")


class Home(Protocol):
    """What a running job needs from the worker that claimed it."""

    def is_online(self) -> bool: ...

    def is_limited(self, type: str) -> bool: ...

    def note_detached(self, job: "Job") -> None: ...


class Job(Work, Generic[Payload]):
    """Annotate a handler's parameter as `Job[SomeDataclass]` to have the payload checked."""

    type: str = ""
    priority: int = 0
    run_at: int = 0  # microseconds since the epoch
    requires_network: int = True
    order_key: str | None = None
    interruptions: int = 0
    overrides: str | None = None
    history: str | None = None
    payload: Payload = None  # type: ignore[assignment]
    external_id: str | None = None
    unsaved_progress: float | None = None
    home: Home | None = None

    def progress(self, fraction: float) -> None:
        """Report how far the attempt is, from 0 to 1. It is saved within a second."""
        if not isinstance(fraction, int | float) or fraction != fraction:
            raise InvalidInputError(f"progress takes a number from 0 to 1, not {fraction!r}.")
        self.unsaved_progress = max(0.0, min(1.0, fraction))

    def detach(self, external_id: str) -> Outcome:
        """Return this from the handler to leave the job active until `app.complete` or `app.fail`."""
        self.external_id = options.check("external_id", external_id)
        detached = Outcome("detached", external_id=self.external_id)
        if self.home and not self.aborted:
            self.outcome = detached  # so that a forgotten `return` does not delete the job
            self.home.note_detached(self)
        return detached

    def _own_options(self) -> options.Options:
        try:
            return options.check_all(payloads.decode(self.overrides or "{}"), options.OVERRIDES)
        except (ValueError, AttributeError, RecursionError):
            return {}  # damaged in the store: its type's policy still applies

    @property
    def timeout_ms(self) -> float:
        default = self.handler.timeout_ms
        return default if self.overrides is None else self._own_options().get("timeout_ms", default)

    @property
    def exclusive(self) -> bool:
        return self.order_key is not None or (self.home is not None and self.home.is_limited(self.type))

    def backoff(self, of_type: Backoff) -> Backoff:
        return options.backoff_of(self._own_options(), of_type) if self.overrides else of_type

    def judge(self, error: BaseException) -> Outcome:
        offline = bool(self.requires_network and self.home and not self.home.is_online())
        return after_failure(error, self.attempt, self.backoff(self.handler.backoff), offline=offline)
