"""`jobs add --file` and `queues send --file`: each line is stored once, however many runs that takes."""

from itertools import chain, count
from pathlib import Path

import psycopg
import pytest

from seqctl.records import Scope
from tests.cli.conftest import use
from tests.support.letters import live_payloads
from tests.support.steps import killed_after, overtaken_before

LINES = list(range(2100))  # two batches


@pytest.fixture(params=["jobs-postgres", "jobs-sqlite", "queues-postgres", "queues-redis", "queues-sqlite"])
def load(request, seqctl):
    """Functions that store the file in a queue, and that list the queue."""
    group, store = request.param.split("-")
    dsn = request.getfixturevalue(f"{store}_dsn")
    app = use({"backend": "redis", "redis_dsn": dsn} if store == "redis" else {"db_dsn": dsn})
    Path("file").write_text("\n".join(map(str, LINES)))

    def run(queue):
        command = ("jobs", "add", "t", "-q") if group == "jobs" else ("queues", "send")
        return seqctl(*command, queue, "--file", "file")

    def stored(queue):
        if group == "jobs":
            return [int(job.raw) for job in chain.from_iterable(app.stores.jobs.scan(Scope(queue=queue)))]
        return sorted(live_payloads(app.driver, queue))

    return run, stored


def test_a_file_killed_at_any_step_resumes(load, capsys):
    run, stored = load
    resumed = []
    for step in count(1):
        queue = f"q{step}"
        killed = killed_after(step, lambda queue=queue: run(queue))
        if not killed or "Stored 2,100" in capsys.readouterr().out:  # it had said that it was done
            assert stored(queue) == LINES
            break
        resumed.append(len(stored(queue)))
        result = run(queue)
        assert stored(queue) == LINES
        assert ("by another run" in result.err) == bool(resumed[-1])
    assert resumed[-2:] == [2000, 2100]


def test_two_runs_at_once_store_a_file_once(load):
    run, stored = load
    overlapped = 0
    for step in count(1):
        queue, said = f"q{step}", []

        def start(queue=queue, said=said):
            said.append(run(queue).err)

        if not overtaken_before(step, start, start):
            break
        if len(stored(queue)) == 2 * len(LINES):  # only if one had ended before the other began
            assert not overlapped
        else:
            assert stored(queue) == LINES
            overlapped += 1
    assert overlapped >= 3


def test_a_file_can_be_sent_again_after_a_finished_run_or_to_another_queue(load):
    run, stored = load
    for step in count(1):
        assert killed_after(step, lambda: run("unfinished"))
        if stored("unfinished"):
            break
    run("q"), run("q")
    assert sorted(stored("q")) == sorted(LINES * 2)


def test_without_our_tables_a_file_is_one_transaction(seqctl, postgres_dsn):
    app = use({"db_dsn": postgres_dsn})
    with psycopg.connect(postgres_dsn) as conn:
        conn.execute("drop schema seqctl cascade")
        conn.execute("alter table seq.queue_messages add check (payload <> '2099')")
    Path("file").write_text("\n".join(map(str, LINES)))
    assert "none of it" in seqctl("queues", "send", "q", "--file", "file", code=1).err
    assert app.driver.counts() == {}
    Path("file").write_text("\n".join(map(str, LINES[:-1])))
    seqctl("queues", "send", "q", "--file", "file")
    assert live_payloads(app.driver, "q") == LINES[:-1]


def test_a_repeated_key_is_refused_as_it_would_lose_a_value(seqctl, lite):
    payload = '{"a": {"n": 1, "n": 2}, "b": "\\u0022n\\u0022"}'
    assert "'n' is repeated" in seqctl("jobs", "add", "t", payload, code=2).err
    assert (
        "line 2" in seqctl("queues", "send", "q", "--file", "-", stdin=f"1\n{payload}".encode(), code=2).err
    )
    assert lite.driver.counts() == {} and lite.stores.jobs.counts() == []
