"""When work that is lost with its worker counts as the cause of the crash.

One loss proves nothing, since everything that a worker holds is lost with it. After a second the work is a poison
candidate and runs alone. It gives up only if its workers go on dying then, so its neighbours keep their attempts.
"""

from seqctl.policy.outcomes import RELEASED, Outcome, PlainError

POISON_CANDIDATE_FROM = 2  # losses in a row
CRASH_LIMIT = 5


def gave_up(reason: str) -> Outcome:
    """The outcome of work that fails without its handler having raised."""
    return Outcome("failed", error=reason, exception=PlainError(reason))


def after_job_lost(interruptions: int) -> Outcome:
    """The outcome of a job whose lease has ended, for the `interruptions`-th time in a row."""
    if interruptions < CRASH_LIMIT:
        return RELEASED
    return gave_up(
        f"worker lost: it died {CRASH_LIMIT} times while running this job, "
        f"the last {CRASH_LIMIT - POISON_CANDIDATE_FROM} with nothing else running"
    )
