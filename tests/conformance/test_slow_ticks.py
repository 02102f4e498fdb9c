"""A tick whose code runs on after its timeout."""

import threading
from concurrent.futures import ThreadPoolExecutor

from seqctl import App
from seqctl.schedules.store import ScheduleStore
from seqctl.testing import Harness
from tests.support.waiting import wait_for


def test_the_timeout_is_recorded_at_once_and_the_tick_stays_held_until_its_code_ends(db_dsn):
    app, gate = App(), threading.Event()
    app.schedule("slow", every_ms=1000, timeout_ms=100)(lambda: gate.wait(60))

    def record():
        return next(iter(ScheduleStore(app.stores.db).all()), None)

    with Harness(app, db_dsn=db_dsn) as harness, ThreadPoolExecutor() as pool:
        running = pool.submit(harness.run)
        try:
            wait_for(lambda: record() and record().last_outcome == "failed")
            assert (record().running, record().last_detail) == (True, "Schedule timed out after 100ms")
        finally:
            gate.set()
        running.result()
        assert (record().running, record().last_outcome) == (False, "ok")
