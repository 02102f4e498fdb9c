"""`app.run` and `app.arun`: the worker inside someone else's program."""

import asyncio
import signal
import threading

import pytest

from seqctl import App
from seqctl.records import Scope
from seqctl.worker.log import Log
from tests.support.waiting import wait_for


@pytest.fixture
def app():
    return App(backend="memory")


def stored(app):
    return [(job.state, job.attempts) for page in app.stores.jobs.scan(Scope()) for job in page]


def test_arun_runs_async_handlers_on_the_callers_loop(app):
    loops = []

    async def handler(work):
        loops.append(asyncio.get_running_loop())

    async def main():
        await app.aenqueue("t")
        await app.asend("q")
        await app.arun(drain=True, log=Log())
        return asyncio.get_running_loop()

    app.job("t")(handler)
    app.consumer("q")(handler)
    assert loops == [asyncio.run(main())] * 2


@pytest.mark.parametrize(("grace_ms", "left"), [(60_000, []), (0, [("pending", 0)])])
def test_cancelling_arun_finishes_or_hands_back_what_is_running(app, grace_ms, left):
    started, may_end = asyncio.Event(), asyncio.Event()

    @app.job("t")
    async def handler(job):
        started.set()
        await may_end.wait()

    async def main():
        worker = asyncio.create_task(app.arun(grace_ms=grace_ms, log=Log()))
        await started.wait()
        worker.cancel()
        if grace_ms:
            asyncio.get_running_loop().call_later(0.05, may_end.set)
        with pytest.raises(asyncio.CancelledError):
            await worker

    app.enqueue("t")
    asyncio.run(main())
    assert stored(app) == left


def test_a_program_that_ends_with_arun_in_the_background_uses_no_attempts(app):
    started, background = asyncio.Semaphore(0), []

    @app.job("t", max_attempts=1)
    async def handler(job):
        started.release()
        await asyncio.Event().wait()

    async def main():
        background.append(asyncio.create_task(app.arun(log=Log())))
        for _ in range(3):
            await started.acquire()

    app.enqueue_many("t", range(3))
    asyncio.run(main())
    assert stored(app) == [("pending", 0)] * 3


def test_run_leaves_no_threads_and_puts_the_signal_handlers_back(app):
    threads, handler = set(threading.enumerate()), signal.getsignal(signal.SIGINT)
    app.job("t")(lambda job: app.stop())
    app.enqueue("t")
    app.run(log=Log())
    assert stored(app) == []
    assert signal.getsignal(signal.SIGINT) is handler
    wait_for(lambda: set(threading.enumerate()) <= threads)
