"""When work that is lost with its worker counts as the cause of the crash.

One loss proves nothing, since everything that a worker holds is lost with it. After a second the work is a poison
candidate, and runs in a child process. It gives up only if that child dies too, so its neighbours keep their attempts.
"""

from seqctl.policy.outcomes import RELEASED, AttemptTimeoutError, Outcome, PlainError

# Losses in a row.
POISON_CANDIDATE_FROM = 2
CRASH_LIMIT = 5  # where no child can be made, and candidates run in the worker, one at a time
LOSS_LIMIT = 20  # for work that takes its worker down even from a child, as when a whole container is killed


class WorkerLostError(PlainError):
    """The work is taken for the cause of its workers' deaths. No attempt is counted for those."""


def gave_up(reason: str) -> Outcome:
    """The outcome of work that fails without its handler having raised."""
    return Outcome("failed", error=reason, exception=PlainError(reason))


def _blamed(evidence: str) -> Outcome:
    error = WorkerLostError(f"worker lost: {evidence}")
    return Outcome("failed", error=str(error), exception=error)


def after_job_lost(interruptions: int) -> Outcome:
    """The outcome of a job whose lease has ended, for the `interruptions`-th time in a row."""
    if interruptions < LOSS_LIMIT:
        return RELEASED
    return _blamed(f"it died {LOSS_LIMIT} times in a row while running this job")


def after_child_died(noun: str, how: str) -> Outcome:
    """The outcome of a poison candidate whose child has died."""
    return _blamed(f"this {noun} is the cause. It was run again in a child process, which {how}")


def past_crash_limit(noun: str) -> Outcome:
    return _blamed(f"it died {CRASH_LIMIT} times in a row while running this {noun}")


def stays_candidate(outcome: Outcome) -> bool:
    """Whether the count of losses is kept. A timeout clears no suspicion: in a worker, that hang may be deadly."""
    return outcome.kind == "released" or isinstance(outcome.exception, AttemptTimeoutError)
