"""No bulk command holds many large payloads at once, even when they follow many small ones."""

import subprocess
import sys
from pathlib import Path

import pytest

from seqctl import App
from seqctl.db.queries import Query
from seqctl.records import Scope
from tests.cli.conftest import use

SMALL, LARGE = 5000, 100
PAYLOAD = "x" * (2**20 - 2)
LIMIT_MB = 130  # an idle command takes about 50, so one that holds all the large payloads is over this

# A child's peak starts at its parent's size, so the commands are started by this small program and not by pytest.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> (20 if sys.platform == "darwin" else 10))
"""


def peak_mb(*arguments):
    return int(subprocess.check_output([sys.executable, "-c", MEASURE, *arguments]))


def assert_bounded(*commands):
    peaks = {command: peak_mb("-m", "seqctl", *command.split()) for command in commands}
    assert {command: peak for command, peak in peaks.items() if peak > LIMIT_MB} == {}


@pytest.fixture
def file():
    Path("file").write_text("1\n" * SMALL + f'"{PAYLOAD}"\n' * LARGE)
    yield
    for path in Path().glob("*"):  # pytest keeps its folders, and these are large
        path.unlink()


def test_commands_on_jobs(db_app, file):
    assert_bounded("jobs add t --file file")
    fail_all = "update seqctl.jobs set state = 'failed', failed_at = 1"
    db_app.stores.db.run((Query(fail_all, db_app.stores.db.dialect, report=True), {}))
    assert_bounded(
        "jobs retry --all --yes",
        "jobs list --all",
        "jobs remove --state pending --yes --export saved",
        "jobs import saved",
    )
    assert sum(map(len, db_app.stores.jobs.scan(Scope()))) == SMALL + LARGE


@pytest.mark.parametrize("kind", ["postgres", "redis", "sqlite"])
def test_commands_on_messages_and_dead_letters(request, file, kind, tmp_path):
    dsn, other = request.getfixturevalue(f"{kind}_dsn"), f"sqlite:///{tmp_path}/other.db"
    (target := App(other)).stores.prepare()
    app = use({"backend": "redis", "redis_dsn": dsn} if kind == "redis" else {"db_dsn": dsn})
    assert_bounded(
        "queues send q --file file", "queues peek q --limit 9999 --json", "queues purge q --dry-run"
    )
    assert_bounded("queues read q --count 9999 --visibility 1ms --json")
    ids = sorted((message.id for page in app.driver.scan("q") for message in page), key=int)
    for start in range(0, SMALL, 1000):
        app.driver.archive_many(ids[start : start + 1000], "boom")
    for id in ids[SMALL:]:
        app.driver.archive(id, "boom")
    assert_bounded("dead causes", "dead requeue --all --yes", f"queues move --to {other} --yes")
    assert target.driver.counts()["q"].depth == SMALL + LARGE


def test_a_sweep(db_app):
    large = "repeat('x', 1000000)" if db_app.stores.backend == "postgres" else "hex(zeroblob(500000))"
    sql = f"""with recursive n (id) as (select 1 union all select id + 1 from n where id < {LARGE})
              select id, {large} as body from n"""
    program = f"""from seqctl import App
from seqctl.messages.sweeps import Sweep, run_sweep
app = App()
assert run_sweep(Sweep({sql!r}, "q", limit=5), app.stores.db, app.driver, None)[0] == 5"""
    assert peak_mb("-c", program) <= LIMIT_MB
