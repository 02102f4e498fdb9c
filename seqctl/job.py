"""A job, as its handler receives it."""

from seqctl.errors import InvalidInputError
from seqctl.policy import options
from seqctl.policy.outcomes import Outcome
from seqctl.work.context import Payload, Work


class Job(Work[Payload]):
    """Annotate a handler's parameter as `Job[SomeDataclass]` to have the payload checked."""

    @property
    def type(self) -> str:
        return str(self._attempt.row.type)

    @property
    def attempt(self) -> int:
        """1 the first time."""
        return int(self._attempt.row.attempt)

    @property
    def priority(self) -> int:
        return int(self._attempt.row.priority)

    @property
    def order_key(self) -> str | None:
        key: str | None = self._attempt.row.order_key
        return key

    def progress(self, fraction: float) -> None:
        """Report how far the attempt is, from 0 to 1. It is saved within a second."""
        if not isinstance(fraction, int | float) or fraction != fraction:
            raise InvalidInputError(f"progress takes a number from 0 to 1, not {fraction!r}.")
        self._attempt.save_progress(max(0.0, min(1.0, float(fraction))))

    def detach(self, external_id: str) -> Outcome:
        """Return this from the handler to leave the job active until `app.complete` or `app.fail`."""
        external_id = options.check("external_id", external_id)
        self._attempt.detach(external_id)
        return Outcome("detached", external_id=external_id)
