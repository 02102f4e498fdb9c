"""Reading one job back, at once or when it has ended: what `app.get` and `app.wait` do."""

import asyncio
from contextlib import suppress

from seqctl.errors import NotFoundError
from seqctl.jobs.info import JobInfo, info_of
from seqctl.jobs.record import JobRecord
from seqctl.jobs.waiters import Waiter, Waiters, has_ended
from seqctl.options import Duration
from seqctl.policy.ids import row_id
from seqctl.policy.options import check
from seqctl.policy.units import format_duration
from seqctl.stores import Stores


def _unknown(id: object) -> NotFoundError:
    return NotFoundError(
        f"No job {str(id)[:40]}: it was never committed, finished too long ago, or its type has receipts=False."
    )


def _seconds(timeout_ms: Duration | None) -> float | None:
    if timeout_ms is None:
        return None
    return (
        float(check("timeout_ms", timeout_ms)) / 1000 if timeout_ms else 0
    )  # unlike a handler's, it may be zero


class Lookup:
    def __init__(self, stores: Stores) -> None:
        self.stores = stores
        self._waiters = Waiters(stores.job_store)

    def get(self, id: str) -> JobInfo | None:
        job = self.stores.jobs.get(id, finished=True)
        return info_of(job) if job else None

    def wait(self, id: str, timeout_ms: Duration | None) -> JobInfo:
        timeout_s = _seconds(timeout_ms)
        with self._waiters.waiting_for(self._number(id)) as waiter, suppress(TimeoutError):
            waiter.ended.exception(timeout_s)
        return self._answer(waiter, timeout_s)

    async def await_job(self, id: str, timeout_ms: Duration | None) -> JobInfo:
        timeout_s = _seconds(timeout_ms)
        with self._waiters.waiting_for(self._number(id)) as waiter:
            ended = asyncio.wrap_future(waiter.ended)
            try:
                await asyncio.wait([ended], timeout=timeout_s)
            finally:
                _ = ended.cancel() or ended.exception()  # or asyncio would log an error that nobody took
        if waiter.is_seen or waiter.ended.done():
            return self._answer(waiter, timeout_s)
        return await asyncio.to_thread(self._answer, waiter, timeout_s)

    def _number(self, id: str) -> int:
        if (number := row_id(id)) is None:
            raise _unknown(id)
        return number

    def _answer(self, waiter: Waiter, timeout_s: float | None) -> JobInfo:
        job: JobRecord | None = None
        if waiter.ended.done():
            job = waiter.ended.result()
        elif not waiter.is_seen:  # the time was up before the first poll
            job = self.stores.jobs.get(waiter.number, finished=True)
        if job and has_ended(job):
            return info_of(job)
        if job or (waiter.is_seen and not waiter.ended.done()):
            waited = format_duration((timeout_s or 0) * 1000)
            raise TimeoutError(
                f"Job {waiter.number} has not ended after {waited}. See: seqctl jobs why {waiter.number}"
            )
        if waiter.is_seen:
            raise NotFoundError(
                f"Job {waiter.number} has finished, but left no receipt to say how. "
                "To wait for jobs of its type, take out receipts=False, or give it keep_result_ms."
            )
        raise _unknown(waiter.number)
