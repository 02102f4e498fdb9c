"""What every executor promises, and what is particular to each."""

import asyncio
import sys
import threading
from contextvars import ContextVar
from queue import SimpleQueue

import pytest

from seqctl.policy.backoff import Backoff
from seqctl.work.attempt import Attempt
from seqctl.work.handler import JOBS, Handler
from seqctl.work.row import WorkRow
from seqctl.worker.executors import EXECUTORS
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.process import own_loop

tenant = ContextVar("tenant", default=None)


class Rig:
    def __init__(self, name, loop):
        self.name, self.loop, self._ended = name, loop, SimpleQueue()
        handler_loop = HandlerLoop()
        handler_loop.attach(loop)
        self.executor = EXECUTORS[name](lambda *end: self._ended.put(end), handler_loop)

    def submit(self, function, count=1, raw=b"7"):
        """`function` is plain. For the coroutine executor it is wrapped, unless it is async already."""

        async def wrapped(attempt):
            return function(attempt)

        is_wrapped = self.name == "coroutine" and not asyncio.iscoroutinefunction(function)
        handler = Handler(JOBS, "t", "q", wrapped if is_wrapped else function, self.name, Backoff(), 1, 1)
        attempts = [Attempt(WorkRow(str(n), "q", 1, raw, 1), handler=handler) for n in range(count)]
        self.executor.submit(attempts)
        return attempts

    def ended(self):
        """The result and the error of the next attempt to end."""
        return self._ended.get(timeout=30)[1:]


@pytest.fixture(params=EXECUTORS)
def name(request):
    return request.param


@pytest.fixture
def rig(name):
    with own_loop() as loop:
        rig = Rig(name, loop)
        yield rig
        rig.executor.close()


def only(name):
    return pytest.mark.parametrize("name", [name])


def test_each_attempt_ends_once_with_its_result(rig):
    rig.submit(lambda attempt: (attempt.row.id, attempt.payload), count=200)
    assert sorted(rig.ended() for _ in range(200)) == sorted(((str(n), 7), None) for n in range(200))
    rig.submit(lambda attempt: "next")
    assert rig.ended() == ("next", None)


@pytest.mark.parametrize(("function", "kind"), [(lambda _: 1 / 0, ZeroDivisionError), (sys.exit, SystemExit)])
def test_any_error_ends_the_attempt_and_not_the_executor(rig, function, kind):
    for _ in range(2):
        rig.submit(function)
        assert isinstance(rig.ended()[1], kind)


def test_a_corrupt_payload_ends_the_attempt_without_calling_the_handler(rig):
    rig.submit(lambda attempt: pytest.fail("called"), raw=b"{")
    assert str(rig.ended()[1]).startswith("corrupt payload")


def test_each_attempt_starts_in_an_empty_context(rig):
    def handler(attempt):
        seen = tenant.get()
        tenant.set("the last job's")
        return seen

    token = tenant.set("the submitter's")
    rig.submit(handler, count=20)
    tenant.reset(token)
    assert [rig.ended() for _ in range(20)] == [(None, None)] * 20


def test_an_awaitable_that_is_returned_is_awaited_in_the_attempts_context(rig):
    async def later():
        return tenant.get()

    rig.submit(lambda attempt: tenant.set("acme") and later())
    assert rig.ended() == ("acme", None)


def test_cancelling_interrupts_what_is_awaited(rig):
    began = threading.Event()

    async def wait():
        began.set()
        await asyncio.Event().wait()

    [attempt] = rig.submit(lambda attempt: wait())
    assert began.wait(30)
    attempt.aborted = True
    rig.executor.cancel(attempt)
    assert isinstance(rig.ended()[1], asyncio.CancelledError)


@only("thread")
def test_functions_that_block_all_run_at_once(rig):
    together = threading.Barrier(50)
    rig.submit(lambda attempt: together.wait(30), count=50)
    assert sorted(rig.ended()[0] for _ in range(50)) == list(range(50))


@only("thread")
def test_a_function_cannot_be_cancelled_and_takes_no_thread_from_the_others(rig):
    go_on = threading.Event()
    [blocked] = rig.submit(lambda attempt: go_on.wait(30))
    rig.executor.cancel(blocked)
    rig.submit(lambda attempt: "quick")
    assert rig.ended() == ("quick", None) and not rig.executor.can_cancel
    go_on.set()
    assert rig.ended() == (True, None)


@only("coroutine")
def test_a_task_that_is_cancelled_with_all_others_before_it_began_still_runs(rig):
    async def handler(attempt):
        if attempt.row.id == "0":
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        return attempt.row.id

    rig.submit(handler, count=3)
    assert sorted(rig.ended() for _ in range(3)) == [("0", None), ("1", None), ("2", None)]


@only("coroutine")
def test_an_attempt_that_was_aborted_while_the_loop_was_blocked_never_starts(rig):
    go_on = threading.Event()
    rig.loop.call_soon_threadsafe(go_on.wait, 30)
    [attempt] = rig.submit(lambda attempt: pytest.fail("called"))
    attempt.aborted = True
    rig.executor.cancel(attempt)
    go_on.set()
    assert rig.ended() == (None, None)


@only("coroutine")
def test_a_task_factory_that_yields_first_does_not_double_an_attempt(rig):
    async def yielding(coroutine):
        await asyncio.sleep(0)
        return await coroutine

    rig.loop.set_task_factory(lambda loop, coroutine, **options: asyncio.Task(yielding(coroutine), loop=loop))
    for result in ("first", "second"):
        rig.submit(lambda attempt, result=result: result)
        assert rig.ended() == (result, None)
