"""Run an app's handlers in a test: the real worker, on a fake clock, with no server."""

import math
import time
from dataclasses import replace
from datetime import timedelta
from itertools import chain
from typing import Any, Self

from seqctl.app import App
from seqctl.options import Duration
from seqctl.records import Scope
from seqctl.worker.log import Log


class FakeClock:
    """The store's clock, in microseconds. It moves only when told to."""

    def __init__(self) -> None:
        self._now = int(time.time()) * 1_000_000

    def __call__(self) -> int:
        return self._now

    def advance(self, ms: Duration) -> None:
        self._now += round(ms.total_seconds() * 1e6 if isinstance(ms, timedelta) else ms * 1000)


class Harness:
    """Inside `with Harness(app) as harness:` the app uses empty in-memory stores, whatever its settings say.

    Delays, backoffs, rate limits and schedules follow the fake clock; timeouts follow the real one. Pass
    `db_dsn` (and `backend`, `redis_dsn`) to use a test store instead, such as one with tables for row checks.
    Its tables are created or upgraded.
    """

    def __init__(self, app: App, **store: str) -> None:
        self.app = app
        self.clock = FakeClock()
        self._store: dict[str, Any] = {
            "db_dsn": None,
            "backend": None if store else "memory",
            "redis_dsn": None,
            **store,
        }

    def __enter__(self) -> Self:
        self._restore = self.app.use(replace(self.app.settings, **self._store), self.clock)
        self.app.stores.prepare(upgrade=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore()

    def run(self) -> float | None:
        """Run everything that is due, and whatever that makes due. Returns milliseconds until more is."""
        worker = self.app.worker(burst=True, log=Log())
        worker.run()
        times = [at for poller in worker.pollers if (at := poller.source.next_due_at()) is not None]
        return max(0, min(times) - self.clock()) / 1000 if times else None

    def advance(self, ms: Duration) -> None:
        """Move the clock on, and run what is then due."""
        self.clock.advance(ms)
        self.run()

    def drain(self, max_steps: int = 1000) -> float:
        """Run until nothing is left, skipping over every wait. Returns the milliseconds skipped."""
        began = self.clock()
        for _ in range(max_steps):
            if (wait_ms := self.run()) is None:
                return (self.clock() - began) / 1000
            self.clock.advance(max(1, math.ceil(wait_ms)))
        raise AssertionError(f"Work is still left after {max_steps} waits.")

    def jobs(self, state: str | None = None) -> list[dict[str, Any]]:
        """By id, as `seqctl jobs list --json` shows each. Finished jobs need a state, such as `completed` or `any`."""
        jobs = chain.from_iterable(self.app.stores.jobs.scan(Scope(state=state)))
        return [job.as_json() for job in sorted(jobs, key=lambda job: job.number)]

    def dead_letters(self) -> list[dict[str, Any]]:
        """As `seqctl dead list --json` shows them."""
        return [letter.as_json() for letter in chain.from_iterable(self.app.driver.dead.scan(Scope()))]
