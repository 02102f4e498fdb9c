"""What the flags of `seqctl worker`, or the arguments of `app.run`, ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from seqctl.errors import InvalidInputError
from seqctl.policy import options
from seqctl.policy.options import Options
from seqctl.worker.log import Log
from seqctl.worker.supervised import SupervisorLink


@dataclass(frozen=True)
class WorkerOptions:
    queues: Sequence[str] = ()  # only these
    drain: bool = False
    burst: bool = False
    lease_ms: float = 30_000
    grace_ms: float = 30_000
    exec: str | None = None  # this or `http` replaces every other handler
    http: str | None = None
    type: str | None = None
    schedule: str | None = None  # run only this schedule, at once
    log: Log = field(default_factory=Log.default)
    supervisor: SupervisorLink | None = None

    def __post_init__(self) -> None:
        for name in ("lease_ms", "grace_ms"):
            # A timedelta becomes a number.
            object.__setattr__(self, name, options.check(name, getattr(self, name)))
        options.check_all({"type": self.type}, ("type",))
        if isinstance(self.queues, str):
            raise InvalidInputError("queues takes a list of names.")
        if self.drain and self.burst:
            raise InvalidInputError("Choose --drain (wait for later work too) or --burst (only what is due).")
        if self.exec is not None and self.http is not None:
            raise InvalidInputError("Choose --exec or --http. To use both, set them in seqctl.toml.")
        if self.external and not (self.type or self.queues):
            raise InvalidInputError("Say what to handle: --type TYPE for jobs, or -q QUEUE for messages.")

    @property
    def external(self) -> Options:
        return options.check_all({"exec": self.exec, "http": self.http}, ("exec", "http"))
