"""Reading one job back, at once or when it has ended: what `app.get` and `app.wait` do."""

import asyncio
from concurrent import futures
from typing import Any

from seqctl.errors import NotFoundError
from seqctl.jobs.info import JobInfo, info_of
from seqctl.jobs.waiters import Waiter, Waiters
from seqctl.options import Duration
from seqctl.policy.ids import row_id
from seqctl.policy.options import check
from seqctl.policy.units import format_duration
from seqctl.stores import Stores

# However short the timeout, the store gets this long to answer once, so that a job that has ended is returned.
_FIRST_ANSWER_S = 2


def _unknown(id: object) -> NotFoundError:
    return NotFoundError(
        f"No job {str(id)[:40]}: it was never committed, finished too long ago, or its type has receipts=False."
    )


def _seconds(timeout_ms: Duration | None) -> float | None:
    if timeout_ms is None:
        return None
    # Unlike a handler's timeout, it may be zero.
    return float(check("timeout_ms", timeout_ms)) / 1000 if timeout_ms else 0


class Lookup:
    def __init__(self, stores: Stores) -> None:
        self.stores = stores
        self._waiters = Waiters(stores.job_store)

    def get(self, id: str) -> JobInfo | None:
        job = self.stores.jobs.get(id, finished=True)
        return info_of(job) if job else None

    def wait(self, id: str, timeout_ms: Duration | None) -> JobInfo:
        timeout_s = _seconds(timeout_ms)
        with self._waiters.waiting_for(_number(id)) as waiter:
            futures.wait([waiter.ended], timeout_s)
            futures.wait(_first_answer(waiter), _FIRST_ANSWER_S, futures.FIRST_COMPLETED)
        return _answer(waiter, timeout_s)

    async def await_job(self, id: str, timeout_ms: Duration | None) -> JobInfo:
        timeout_s = _seconds(timeout_ms)
        with self._waiters.waiting_for(_number(id)) as waiter:
            await _any_done([waiter.ended], timeout_s)
            await _any_done(_first_answer(waiter), _FIRST_ANSWER_S)
        return _answer(waiter, timeout_s)


def _number(id: str) -> int:
    if (number := row_id(id)) is None:
        raise _unknown(id)
    return number


def _first_answer(waiter: Waiter) -> list[futures.Future[Any]]:
    return [waiter.seen, waiter.ended]


async def _any_done(awaited: list[futures.Future[Any]], timeout_s: float | None) -> None:
    if any(future.done() for future in awaited):
        return
    wrapped = [asyncio.wrap_future(future) for future in awaited]
    try:
        await asyncio.wait(wrapped, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for future in wrapped:
            _ = future.cancel() or future.exception()  # or asyncio would log an error that nobody took


def _answer(waiter: Waiter, timeout_s: float | None) -> JobInfo:
    number, is_seen = waiter.number, waiter.seen.done()
    if not waiter.ended.done():
        if not is_seen:
            raise TimeoutError(
                f"The store has not said in time whether job {number} has ended. See: seqctl status"
            )
        waited = format_duration((timeout_s or 0) * 1000)
        raise TimeoutError(f"Job {number} has not ended after {waited}. See: seqctl jobs why {number}")
    if job := waiter.ended.result():
        return info_of(job)
    if is_seen:
        raise NotFoundError(
            f"Job {number} has finished, but left no receipt to say how. "
            "To wait for jobs of its type, take out receipts=False, or give it keep_result_ms."
        )
    raise _unknown(number)
