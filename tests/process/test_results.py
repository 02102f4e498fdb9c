"""A result is encoded when its handler returns, and not when the worker comes to store it."""

import threading
from dataclasses import dataclass

from seqctl import App
from seqctl.testing import Harness
from tests.process.test_wait import working


def test_a_later_job_cannot_change_a_result():
    app, reused = App(), {}

    @app.job("t", keep_result_ms=60_000)
    async def handle(job):
        reused["user"] = job.payload
        return reused

    with Harness(app) as harness:
        ids = handle.enqueue_many(range(9))
        harness.drain()
        assert [app.get(id).result for id in ids] == [{"user": n} for n in range(9)]


def test_a_result_that_is_slow_to_encode_holds_up_no_other_job():
    app, is_read, may_answer = App(), threading.Event(), threading.Event()

    @dataclass
    class Lazy:
        total: int

        def __getattribute__(self, name):
            if name == "total":
                is_read.set()
                may_answer.wait()
            return super().__getattribute__(name)

    handle = app.job("t", keep_result_ms=60_000)(lambda job: job.payload or Lazy(7))
    with Harness(app), working(app):
        try:
            slow = handle.enqueue(None)
            assert is_read.wait(20)
            assert app.wait(handle.enqueue(1), 20_000).result == 1
        finally:
            may_answer.set()
        assert app.wait(slow, 20_000).result == {"total": 7}
