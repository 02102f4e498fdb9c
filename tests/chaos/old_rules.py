"""The rules of 0.1.0 for deploys and timeouts, put back into a worker to show that the checker notices."""

import os

from seqctl.jobs import deploys
from seqctl.worker.runner import Runner
from tests.chaos import shape


def name_of(app):
    """Nothing told two apps apart."""
    return shape.SHOP if os.environ.get("SABOTAGE") == "old rules" else app


def apply():
    decide, interrupt = deploys.decide, Runner.interrupt

    def the_last_to_start_decides(record, live, has_keyed_jobs):
        return decide(record, live[-1:], lambda: False)

    def retry_at_the_deadline(runner, attempt, *arguments, **options):
        interrupt(runner, attempt, *arguments, **options)
        runner.let_go(attempt)

    deploys.decide, Runner.interrupt = the_last_to_start_decides, retry_at_the_deadline
