"""One measurement's world: an empty store, a scratch directory, and the processes started in it."""

import functools
import json
import os
import sqlite3
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg

from benchmarks.catalog import SEQCTL
from benchmarks.child import Child, cpu_seconds
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer, Postgres, Redis
from tests.support.waiting import wait_for

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT_S = 3600

servers = ExitStack()  # each is started on first use; the command line closes them all


@functools.cache
def server_for(store):
    if store == "pgbouncer":
        return servers.enter_context(PgBouncer(server_for("postgres")))
    if store == "postgres":
        return servers.enter_context(Postgres(settings={"max_connections": 300}))
    return servers.enter_context(Redis()) if store == "redis" else None


@functools.cache
def postgres_on_a_usual_disk():
    folder = Path(servers.enter_context(tempfile.TemporaryDirectory(prefix="seqctl-bench-")))
    folder.chmod(0o755)  # the server runs as another user
    source, library = Path(__file__).with_name("usual_disk.c"), folder / "usual_disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return servers.enter_context(Postgres(environment={"LD_PRELOAD": str(library)}))


class Trial(ExitStack):
    """`spec` is the settings of every program started here. `delay_ms`, even 0, puts a proxy in the way."""

    def __init__(self, system, *, pooled=False, usual_disk=False, delay_ms=None, **spec):
        super().__init__()
        self.system, self._pooled, self._delay_ms = system, pooled, delay_ms
        self.spec = {"kind": system.kind, **system.best, **spec}
        self.server = postgres_on_a_usual_disk() if usual_disk else server_for(system.store)
        self.proxy, self.children = None, []
        self.enqueued = 0

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(self)
            self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="seqctl-bench-")))
            self._open_store()
            if self.system.name == "seqctl":
                self.seqctl("init")
            undo.pop_all()
        return self

    def _open_store(self):
        store, self.file = self.system.store, self.directory / "store.db"
        dsn = sqlite_dsn = f"sqlite:///{self.file}"
        if store == "postgres":
            dsn = self.server.create_database()
            self.callback(self.server.drop_database, dsn)
            self.client = self.enter_context(psycopg.connect(dsn, autocommit=True))
        elif store == "redis":
            dsn = self.server.dsn
            self.callback(self.server.flush)
            self.client = self.enter_context(self.server.client())
        else:
            self.client = self.enter_context(closing(self.connect_sqlite()))
        if self._pooled:
            dsn = server_for("pgbouncer").route(dsn)
        if self._delay_ms is not None:
            port = server_for("pgbouncer" if self._pooled else store).port
            self.proxy = self.enter_context(Proxy(port, delay_ms=self._delay_ms))
            dsn = self.proxy.route(dsn)
        self.dsn = dsn
        self.env = os.environ | {"PYTHONPATH": str(ROOT), "SEQ_DB_DSN": dsn}
        if store == "redis":
            self.env |= {"SEQ_DB_DSN": sqlite_dsn, "SEQ_QUEUE": "redis", "SEQ_REDIS_DSN": dsn}

    def connect_sqlite(self):
        return sqlite3.connect(self.file, isolation_level=None, timeout=60)

    def start(self, *command, **spec):
        env = self.env | {"BENCH_SPEC": json.dumps({"dsn": self.dsn, **self.spec, **spec})}
        child = Child(command, self.directory / f"child{len(self.children)}", env)
        self.children.append(child)
        self.callback(child.kill)
        return child

    def start_role(self, role, **spec):
        return self.start(*self.system.command(role, self.spec | spec), **spec)

    def seqctl(self, *arguments, **spec):
        return self.start(SEQCTL, *arguments, **spec).wait()

    def marks(self, name):
        return [json.loads(path.read_text()) for path in self.directory.glob(f"{name}.*.mark")]

    def clear_marks(self):
        for path in self.directory.glob("*.mark"):
            path.unlink()

    def wait_until(self, condition, what, interval=0.005):
        """Wait for a condition, and stop with a child's output if it fails meanwhile."""

        def checked():
            for child in self.children:
                child.check()
            return condition()

        return wait_for(checked, TIMEOUT_S, what=what, interval=interval)

    def wait_for_marks(self, name, count=1):
        self.wait_until(lambda: len(self.marks(name)) >= count, f"the mark {name!r}")
        return self.marks(name)

    def query(self, sql):
        return self.client.execute(sql).fetchone()[0]

    def unfinished(self):
        work = self.system.work
        return work(self.client) if callable(work) else self.query(f"select count(*) from {work}")

    def is_drained(self):
        work = self.system.work
        return not (
            work(self.client) if callable(work) else self.query(f"select exists (select 1 from {work})")
        )

    def expect_stored(self, n):
        if (stored := self.unfinished()) != n:
            raise RuntimeError(f"{self.system.name} should hold {n:,} items, and holds {stored:,}")

    def analyze(self):
        if self.system.store != "redis":
            self.client.execute("analyze")

    def store_cpu(self):
        """Seconds so far. SQLite has no process of its own, and so None."""
        return self.server and cpu_seconds(self.server.processes())
