"""One kind of work on one store: put it in, start workers on it, and see what became of it."""

import json
import signal
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

import psutil
import pytest
import tomli_w

from seqctl import App
from seqctl.records import Scope
from seqctl.worker.registry import WorkerRegistry
from tests.support.waiting import wait_for
from tests.support.workers import SEQCTL, WorkerProcess


def on_stores(*names):
    return pytest.mark.parametrize("rig", names, indirect=True)


SERVED = ("jobs-postgres", "messages-postgres", "messages-redis")
EMBEDDED = ("jobs-sqlite", "messages-sqlite")
every_store = on_stores(*SERVED, *EMBEDDED)
every_server = on_stores(*SERVED)
both_kinds = on_stores("jobs-sqlite", "messages-redis")  # for what does not depend on the store
any_store = on_stores("jobs-sqlite")


class Rig:
    def __init__(self, kind, store, dsn, server=None):
        self.kind, self.store, self.dsn, self.server = kind, store, dsn, server
        self.folder = Path.cwd()
        self.workers = []
        self.configure()
        self.app = App(**self._settings(dsn))
        self.app.stores.prepare()

    def _settings(self, dsn):
        return {"backend": "redis", "redis_dsn": dsn} if self.store == "redis" else {"db_dsn": dsn}

    def _environment(self, dsn=None):
        names = {"backend": "SEQ_QUEUE", "redis_dsn": "SEQ_REDIS_DSN", "db_dsn": "SEQ_DB_DSN"}
        return {names[name]: value for name, value in self._settings(dsn or self.dsn).items()}

    def configure(self, *, lease_ms=30_000, tries=5, **options):
        """The policy of the workers that start from now on. Retries are quick unless it says otherwise."""
        self._lease_ms = lease_ms
        own = {"max_attempts": tries} if self.jobs else {"max_reads": tries, "visibility_ms": lease_ms}
        table = {"base_delay_ms": 10, "max_delay_ms": 10} | own | options
        external = options.keys() & {"exec", "http"}
        tables = dict.fromkeys(["plain"] if external else ["plain", "awaited"], table)
        Path("seqctl.toml").write_text(tomli_w.dumps({"types" if self.jobs else "queues": tables}))

    @property
    def jobs(self):
        return self.kind == "jobs"

    @property
    def target(self):
        """The flags that point --exec or --http at this rig's work."""
        return ["--type", "plain"] if self.jobs else ["-q", "plain"]

    def put(self, name, do="nothing", *, to="plain", options=None, **more):
        return self.put_all([{"name": name, "do": do} | more], to=to, **options or {})[0]

    def put_all(self, payloads, *, to="plain", **options):
        return (self.app.enqueue_many if self.jobs else self.app.send_many)(to, payloads, **options)

    def put_quick(self, count, *, to="plain", prefix="quick", **more):
        names = [f"{prefix}{number}" for number in range(count)]
        self.put_all([{"name": name} | more for name in names], to=to)
        return names

    def start(self, *flags, dsn=None, patches=None, env=None, app=True, text=False):
        """Start a worker. `patches` sets module constants in it, by their dotted names."""
        flags = [*flags, "--lease", f"{self._lease_ms}ms", *([] if text else ["--json"])]
        if app:
            queues = ["default"] if self.jobs else ["plain", "awaited", "quiet"]
            flags += ["--app", "tests.process.tasks:app", *chain(*(["-q", queue] for queue in queues))]
        env = self._environment(dsn) | {"PATCHES": json.dumps(patches or {})} | (env or {})
        self.workers.append(WorkerProcess(flags, self.folder / f"worker{len(self.workers)}.log", env))
        return self.workers[-1]

    def drain(self, *flags, **options):
        worker = self.start("--drain", *flags, **options)
        assert worker.wait() == 0, worker.output
        return worker

    def freeze(self, worker):
        """SIGSTOP it, at a moment when it does not hold SQLite's write lock, which would stop everyone."""
        with ExitStack() as stack:
            if self.store == "sqlite":
                connection = sqlite3.connect(self.app.stores.db.path, 30, isolation_level=None)
                stack.enter_context(closing(connection)).execute("begin immediate")
            worker.send(signal.SIGSTOP)
            wait_for(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED)

    def await_draining(self):
        wait_for(lambda: any(worker.draining for worker in WorkerRegistry(self.app.stores.db).all()))

    def command(self, *words):
        flags = ["--backend", "redis", "--redis"] if self.store == "redis" else ["--db"]
        return subprocess.run([*SEQCTL, *words, *flags, self.dsn], capture_output=True, text=True, timeout=90)

    def ledger(self, event=None, name=None):
        path = self.folder / "ledger"
        entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [e for e in entries if event in (None, e["event"]) and name in (None, e["name"])]

    def names(self, event):
        return sorted(entry["name"] for entry in self.ledger(event))

    def attempts(self, name):
        return [entry["attempt"] for entry in self.ledger("start", name)]

    def await_ledger(self, event, name=None, count=1):
        wait_for(lambda: len(self.ledger(event, name)) >= count, 60, what=f"{count} {event} of {name}")
        return self.ledger(event, name)

    def open_gate(self, gate="gate", *, only=None):
        (self.folder / (f"{gate}-{only.pid}" if only else gate)).touch()

    def _records(self, state):
        admin = self.app.stores.jobs if self.jobs else self.app.driver.dead
        return list(chain.from_iterable(admin.scan(Scope(state=state if self.jobs else None))))

    def given_up(self):
        """The failed jobs or dead letters."""
        return self._records("failed")

    def reasons(self):
        return {json.loads(record.raw)["name"]: record.error for record in self.given_up()}

    def left(self):
        """For each item that is waiting or claimed, the attempts it has used. A message's read counts at once."""
        if self.jobs:
            return [job.attempts for job in self._records(None) if job.state != "failed"]
        driver = self.app.driver
        return [m.read_count for queue in driver.queues() for page in driver.scan(queue) for m in page]

    def await_empty(self):
        wait_for(lambda: not self.left(), 60, what="the queue to empty", interval=0.05)

    def close(self):
        for worker in self.workers:
            worker.discard()
            print(f"--- {worker.log_path.name}\n{worker.output[-3000:]}")  # shown when the test has failed
        self.app.close()
