"""Each job type's queue, limits and retry policy, as workers record them for each other and for producers."""

from typing import NamedTuple

from seqctl.db.database import Database
from seqctl.policy import payloads
from seqctl.policy.backoff import Backoff
from seqctl.policy.options import backoff_of, check_all
from seqctl.policy.rate import RateLimit, Starts


class Limits(NamedTuple):
    concurrency: int | None
    rate: RateLimit | None
    starts: Starts  # those that count against the rate


class Declaration(NamedTuple):
    queue: str
    concurrency: int | None = None
    rate: RateLimit | None = None
    backoff: Backoff = Backoff()


def _rate(most: int | None, per_ms: int | None) -> RateLimit | None:
    return RateLimit(most, per_ms) if most and per_ms else None


def read_limits(
    concurrency: int | None, rate_max: int | None, rate_per_ms: int | None, starts: str
) -> Limits:
    return Limits(
        concurrency, _rate(rate_max, rate_per_ms), [(at, count) for at, count in payloads.decode(starts)]
    )


class JobTypes:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._queries = db.queries("jobs")

    def all(self) -> dict[str, Declaration]:
        return {
            type: Declaration(
                queue,
                concurrency,
                _rate(most, per_ms),
                backoff_of(check_all(payloads.decode(backoff), Backoff._fields)),
            )
            for type, queue, concurrency, most, per_ms, backoff in self._db.rows(self._queries("types"))
        }

    def queues(self) -> set[str]:
        """The queues in which a worker has handled jobs."""
        return {declaration.queue for declaration in self.all().values()}

    def limits(self, type: str) -> Limits | None:
        return next((read_limits(*row) for row in self._db.rows(self._queries("limits", type=type))), None)

    def declare(self, type: str, declaration: Declaration) -> None:
        queue, concurrency, rate, backoff = declaration
        self._db.run(
            self._queries(
                "declare_type",
                type=type,
                queue=queue,
                concurrency=concurrency,
                rate_max=rate and rate.max,
                rate_per_ms=rate and round(rate.per_ms),
                backoff=backoff._asdict() | {"delays_ms": backoff.delays_ms or None},
            )
        )
