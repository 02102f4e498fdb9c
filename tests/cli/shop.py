"""A small app on a real store, with the means to break it, in the present or in the past."""

import os
import runpy
import shlex
import subprocess
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

from seqctl import App
from seqctl.db.queries import Query
from seqctl.testing import Harness
from seqctl.worker.log import Log
from tests.cli.conftest import use
from tests.support.waiting import wait_for

TASKS = """
import os
from seqctl import App, NonRetryableError, Rate

app = App()
HOUR = 3_600_000
PATIENT = {"base_delay_ms": 10 * HOUR, "max_delay_ms": 10 * HOUR, "jitter": False}


def call(work):
    if work.payload == "gone":
        raise NonRetryableError("HTTP 410 from https://pay.example/cards")
    if work.payload == "bad" or os.path.exists("outage"):
        raise ConnectionError(f"HTTP 503 from https://pay.example/{work.id}")
    if work.payload == "hang":
        work.signal.wait()
    if work.payload == "slow":
        work.signal.wait(0.01)


app.job("charge", **PATIENT)(call)
app.job("notify", **PATIENT)(call)
app.job("remind", **PATIENT)(call)
app.job("refund", queue="refunds", **PATIENT)(call)
app.job("sync", base_delay_ms=1000, max_delay_ms=1000, max_attempts=100)(call)
app.job("export", queue="exports", timeout_ms=None)(call)
app.job("encode", queue="videos", timeout_ms=5 * HOUR)(call)
app.job("text", queue="texts", rate=Rate(max=1, per_ms=HOUR))(call)
app.job("upload", **PATIENT)(lambda job: job.detach("x"))
app.consumer("hooks", concurrency=2, **PATIENT)(call)
"""


class Shop(ExitStack):
    def __init__(self, request):
        super().__init__()
        self.fixture = request.getfixturevalue
        self.seqctl = self.fixture("seqctl")
        Path("tasks.py").write_text(TASKS)
        os.environ["SEQ_APP"] = "tasks:app"

    def open(self, store):
        """`redis` holds the messages beside SQLite, and `redis alone` has no database."""
        self.store = {"backend": "redis", "redis_dsn": self.fixture("redis_dsn")} if "redis" in store else {}
        if store != "redis alone":
            self.store["db_dsn"] = self.fixture("postgres_dsn" if store == "postgres" else "sqlite_dsn")
        else:
            Path("tasks.py").write_text("\n".join(x for x in TASKS.split("\n") if "app.job" not in x))
        self.app = self.enter_context(closing(use(self.store)))  # has no handlers
        self.reload()
        return self

    def reload(self):
        self.past = self.enter_context(Harness(self.new_app(), **self.store))

    def new_app(self) -> App:
        return runpy.run_path("tasks.py")["app"]

    def ago(self, *, minutes=0, seconds=0):
        """The app, with its clock set back. `shop.past.run()` runs a worker at that time."""
        self.past.clock.advance((time.time() - 60 * minutes - seconds) * 1000 - self.past.clock() / 1000)
        return self.past.app

    def ran(self, name, payloads, **ago):
        """Add work at that time, and give it one attempt."""
        app = self.ago(**ago)
        (app.send_many if name == "hooks" else app.enqueue_many)(name, list(payloads))
        self.past.run()

    def outage(self, on=True):
        Path("outage").touch() if on else Path("outage").unlink()

    def worker(self, app=None, **options):
        """A real worker, in a thread, that is on record when this returns."""
        has_record = "db_dsn" in self.store
        app, before = app or self.new_app(), has_record and len(self.workers())
        worker = app.worker(log=Log(), **{"grace_ms": 0} | options)
        thread = threading.Thread(target=worker.run)
        thread.start()
        self.callback(app.close)
        self.callback(thread.join)
        self.callback(worker.stop)
        wait_for(lambda: not has_record or len(self.workers()) > before)
        return worker

    def worker_of_long_standing(self):
        self.worker()
        self.sql("update seqctl.workers set started_at = started_at - 3600000000")

    def kill_a_worker(self, *, minutes):
        child = self.fixture("spawn")("worker")
        wait_for(self.workers, interval=0.1)
        child.kill()
        child.wait()
        self.sql(f"update seqctl.workers set heartbeat_at = heartbeat_at - {minutes * 60_000_000}")

    def workers(self):
        return self.seqctl("queues", "workers", "--json").json

    def running(self, count):
        wait_for(lambda: sum(len(worker["running"]) for worker in self.workers()) == count, interval=0.1)

    def sql(self, text):
        db = self.app.stores.db
        return db.rows((Query(text, db.dialect, report=True), {}))

    def findings(self):
        return self.seqctl("status", "--json").json["findings"]

    def codes(self):
        return {finding["code"]: finding["severity"] for finding in self.findings()}

    def follow(self, command):
        """Run a printed command as it stands. Returns its output, unless it is one that stays up."""
        if command.startswith("seqctl worker") or "--watch" in command:
            child = self.fixture("spawn")(*shlex.split(command)[1:])
            return "".join(child.stdout.readline() for _ in range(3)) if "--watch" in command else ""
        if not command.startswith("seqctl"):
            return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout
        parts = command.replace("jobs move", "jobs move --yes").split(" && ")  # no terminal is there to ask
        return "".join(self.seqctl(*shlex.split(part)[1:]).out for part in parts)
