"""A group of errors, such as a TaskGroup raises, counts as the errors inside it."""

import asyncio

import pytest

from seqctl import App, NonRetryableError, RetryAfterError
from seqctl.policy.backoff import Backoff
from seqctl.policy.causes import cause_of
from seqctl.policy.outcomes import after_failure, describe
from seqctl.testing import Harness

FINAL, OTHER = NonRetryableError("card is closed"), KeyError("x")


def group(*errors):
    return BaseExceptionGroup("unhandled errors in a TaskGroup", errors)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (group(FINAL), ("failed", 0, "card is closed")),
        (group(OTHER, group(group(FINAL))), ("failed", 0, "card is closed\nKeyError: 'x'")),
        (group(RetryAfterError(5, "busy"), FINAL), ("failed", 0, "card is closed\nbusy")),
        (group(RetryAfterError(5, "busy"), group(RetryAfterError(9, "busy"))), ("retry", 9, "busy")),
        (group(OTHER, RetryAfterError(5, "busy")), ("retry", 5, "busy\nKeyError: 'x'")),
        (group(RetryAfterError(None)), ("retry", 1000, "Retry later")),
        (group(asyncio.CancelledError(), OTHER, OTHER), ("retry", 1000, "KeyError: 'x'\nCancelledError")),
    ],
)
def test_the_errors_inside_decide_the_outcome_and_are_stored(error, expected):
    assert after_failure(error, 1, Backoff(jitter=False))[:3] == expected


def test_a_final_error_in_a_group_does_not_wait_for_the_network():
    assert after_failure(group(OTHER, FINAL), 1, Backoff(), offline=True).kind == "failed"
    assert after_failure(group(OTHER), 1, Backoff(), offline=True).kind == "offline"


def test_the_cause_depends_on_the_errors_and_not_on_their_order_or_number():
    def cause(*errors):
        return cause_of(describe(group(*errors)))

    assert cause(OTHER) == cause_of(describe(OTHER)) != cause(OSError("disk"))
    assert cause(OTHER, OSError("disk")) == cause(OSError("disk"), OTHER, OTHER)
    assert describe(group(*map(KeyError, range(500)))).endswith("\nand 490 more")


def test_a_task_group_in_a_handler_gives_up_at_once():
    attempts = []

    async def charge():
        raise NonRetryableError("card is closed")

    with Harness(App()) as harness:

        @harness.app.job("charge")
        async def handler(job):
            attempts.append(job.attempt)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(charge())

        handler.enqueue({})
        harness.drain()
    assert attempts == [1]
