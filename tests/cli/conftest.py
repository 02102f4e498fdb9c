"""Running commands: in this process for speed, or as a child where signals and terminals matter."""

import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from seqctl import App, NonRetryableError
from seqctl.cli.main import run
from seqctl.settings import VARIABLES
from seqctl.worker.log import Log


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def seqctl(capsys, monkeypatch):
    """`seqctl("queues", "stats", code=0)` runs a command and checks its exit code."""
    monkeypatch.setattr(sys, "path", sys.path[:])

    def call(*arguments, code=0, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        result = Result(run([str(argument) for argument in arguments]), *capsys.readouterr())
        assert result.code == code, result
        return result

    yield call
    sys.modules.pop("tasks", None)


@pytest.fixture
def spawn():
    """Starts `seqctl ...` as a child, which is killed when the test ends."""
    children = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        children.append(subprocess.Popen([sys.executable, "-m", "seqctl", *map(str, arguments)], **options))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def use(settings):
    """An app on a store with tables, which the environment now also names."""
    os.environ.update({VARIABLES[name]: value for name, value in settings.items()})
    app = App(**settings)
    app.stores.prepare()
    return app


@pytest.fixture(params=["postgres", "redis", "sqlite"])
def app(request, sqlite_dsn):
    dsn = request.getfixturevalue(f"{request.param}_dsn")
    if request.param == "redis":
        return use({"db_dsn": sqlite_dsn, "backend": "redis", "redis_dsn": dsn})
    return use({"db_dsn": dsn})


@pytest.fixture
def db_app(db_dsn):
    return use({"db_dsn": db_dsn})


@pytest.fixture
def lite(sqlite_dsn):
    return use({"db_dsn": sqlite_dsn})


@dataclass
class Incident:
    """Nine items that gave up: n 0 to 5 for HTTP 503, and n 6 to 8 for HTTP 410."""

    app: App
    group: str  # the command
    retry: str  # its verb for that
    queue: str


@pytest.fixture(params=["dead-postgres", "dead-redis", "dead-sqlite", "jobs-postgres", "jobs-sqlite"])
def incident(request):
    group, store = request.param.split("-")
    dsn = request.getfixturevalue(f"{store}_dsn")
    app = use({"backend": "redis", "redis_dsn": dsn} if store == "redis" else {"db_dsn": dsn})

    def refuse(work):
        n = work.payload["n"]
        raise NonRetryableError(f"HTTP {503 if n < 6 else 410} from https://h{n}.example/x after {n}ms")

    payloads = [{"n": n, "user": {"plan": "pro" if n % 2 else "free"}} for n in range(9)]
    if group == "dead":
        app.consumer("hooks", concurrency=1)(refuse)
        app.send_many("hooks", payloads)
    else:
        app.job("hook", queue="hooks")(refuse)
        app.enqueue_many("hook", payloads)
    app.run(burst=True, log=Log())
    return Incident(app, group, "requeue" if group == "dead" else "retry", "hooks")


def numbers(seqctl, incident, *filters):
    state = ["--state", "failed"] if incident.group == "jobs" else []
    return sorted(
        item["payload"]["n"] for item in seqctl(incident.group, "list", *state, *filters, "--json").json
    )
