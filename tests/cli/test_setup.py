"""First steps, and the rules that every command follows."""

import os
import pty
import socket
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest

from seqctl import App
from seqctl.cli.completion import walk
from tests.support.servers import Postgres

PASSWORD = "hunter2-s3cret"


def test_with_no_store_a_command_shows_the_three_ways_on(seqctl):
    for command in (
        ["queues", "stats"],
        ["dead", "requeue"],
        ["worker"],
        ["status"],
        ["queues", "send", "q", "1"],
    ):
        error = seqctl(*command, code=2).err
        assert all(way in error for way in ("seqctl demo && cd seqctl-demo", "seqctl init", "SEQ_DB_DSN"))
    assert "SEQ_REDIS_DSN" in seqctl("status", "--backend", "redis", code=2).err
    assert "worker's process" in seqctl("queues", "stats", "--backend", "memory", code=2).err
    assert not list(Path().iterdir())


def test_only_init_and_worker_create_tables(seqctl, db_dsn):
    for command in (["queues", "stats"], ["queues", "send", "q", "1"], ["jobs", "add", "t"], ["health"]):
        assert "seqctl init" in seqctl(*command, "--db", db_dsn, code=2).err
    assert "--exec" in seqctl("worker", "--db", db_dsn, code=2).err
    seqctl("worker", "--db", db_dsn, "-q", "q", "--exec", "true", "--burst")
    seqctl("--json", "queues", "--db", db_dsn, "stats")


def test_redis_alone_does_messages_and_says_what_needs_a_database(seqctl, redis_dsn):
    os.environ.update(SEQ_QUEUE="redis", SEQ_REDIS_DSN=redis_dsn)
    seqctl("queues", "send", "q", "1")
    assert "1 completed" in seqctl("worker", "-q", "q", "--exec", "true", "--drain").err
    for command in (["jobs", "list"], ["queues", "workers"], ["schedules", "list"]):
        assert "need a database" in seqctl(*command, code=2).err


def test_four_steps_to_a_first_job(seqctl):
    seqctl("init", "--app", "tasks:app")
    assert tomllib.loads(Path("seqctl.toml").read_text()) == {
        "name": Path.cwd().name,
        "app": "tasks:app",
        "db_dsn": "sqlite:///seqctl.db",
    }
    seqctl("jobs", "add", "hello", '"world"')
    assert "Hello, world" in seqctl("worker", "--drain").out

    for name in ("seqctl.toml", "tasks.py"):
        Path(name).write_text(f"# mine\n{Path(name).read_text()}")
    assert seqctl("init", "--app", "tasks:app", "--json").json["written"] == []
    assert Path("seqctl.toml").read_text().startswith("# mine")
    Path("seqctl.toml").write_text("concurency = 3")
    assert "Did you mean 'concurrency'" in seqctl("status", code=2).err


def test_only_some_commands_import_the_app(seqctl, lite):
    Path("seqctl.toml").write_text('app = "tasks:app"')
    Path("tasks.py").write_text("raise RuntimeError('boom')")
    for command in (["status"], ["jobs", "add", "t"], ["schedules", "list"], ["dead", "list"]):
        seqctl(*command)
    assert "Traceback" not in seqctl("worker", code=2).err
    assert 'tasks.py", line 1' in seqctl("worker", "--debug", code=2).err


def test_the_app_comes_from_the_flag_then_the_variable_then_the_file(seqctl, lite):
    Path("seqctl.toml").write_text('app = "in_file:app"')
    assert "'in_file'" in seqctl("worker", code=2).err
    os.environ["SEQ_APP"] = "in_variable:app"
    assert "'in_variable'" in seqctl("worker", code=2).err
    assert "'in_flag'" in seqctl("worker", "--app", "in_flag:app", code=2).err
    assert "'in_flag'" in seqctl("--app", "in_flag:app", "worker", code=2).err


def test_burst_leaves_later_work_and_a_worker_takes_only_what_it_was_asked_to(seqctl, lite):
    Path("tasks.py").write_text(
        "from seqctl import App\napp = App()\n"
        "for name in 'abc':\n    app.consumer(name)(repr)\n    app.job(name, queue=name)(repr)\n"
    )

    def left_after(*flags):
        seqctl("worker", "--app", "tasks:app", "--burst", *flags)
        return [
            (row["queue"], row["kind"]) for row in seqctl("queues", "stats", "--json").json if row["depth"]
        ]

    for name in "abc":
        lite.send(name)
        lite.enqueue(name, queue=name)
    lite.send("a", delay_ms=3_600_000)
    assert sorted(left_after("-q", "a", "-q", "b")) == [("a", "messages"), ("c", "jobs"), ("c", "messages")]
    assert sorted(left_after("--type", "c")) == [("a", "messages"), ("c", "messages")]


@pytest.mark.parametrize(("flags", "lease_s"), [([], 30), (["--lease", "10m"], 600)])
def test_a_job_is_claimed_for_the_length_of_the_lease(seqctl, lite, monkeypatch, flags, lease_s):
    monkeypatch.setitem(sys.modules, "tasks", SimpleNamespace(app=lite))
    lease_ends = []
    lite.job("t")(lambda job: lease_ends.append(lite.stores.jobs.get(job.id).lease_until))
    lite.enqueue("t")
    before = lite.stores.db.now()
    seqctl("worker", "--app", "tasks:app", "--burst", *flags)
    assert before <= lease_ends[0] - lease_s * 1_000_000 <= lite.stores.db.now()


def test_each_command_names_its_store_and_answers_in_json(seqctl, lite):
    Path("seqctl.toml").write_text('[schedules.s]\nevery_ms = 1000\njob = "t"')
    lite.job("up")(lambda job: job.detach("x"))
    lite.enqueue_many("up", range(2))
    lite.run(burst=True)
    lite.send_many("q", range(3))
    commands = """init; status; health; schedules run s; schedules list; queues stats; queues workers;
        queues send q 1; queues peek q; queues read q; queues release 1; queues delete 1;
        queues archive 2 --reason r; queues pause q; queues resume q; queues purge q --yes;
        dead list; dead causes; dead show 2; dead export -o dead; dead remove 2; dead import dead;
        dead requeue --all --yes; jobs add t; jobs list; jobs show 1; jobs why 1; jobs complete 1; jobs fail 2;
        jobs causes; jobs export 2 -o jobs; jobs remove 2; jobs import jobs; jobs retry --all --yes"""
    for command in commands.split(";"):
        result = seqctl(*command.split(), "--json")
        assert isinstance(result.json, list | dict), command
        assert "Store: sqlite store.db" in result.err, command


def test_the_version(seqctl):
    assert seqctl("--version").out == f"seqctl {metadata.version('seqctl')}\n"


def test_init_sql_prints_what_init_would_run(seqctl, postgres_dsn):
    script = seqctl("init", "--sql").out
    assert not list(Path().iterdir())
    with psycopg.connect(postgres_dsn, autocommit=True) as admin:
        admin.execute(script)
    assert not seqctl("init", "--db", postgres_dsn, "--json").json["migrated"]


def test_no_password_reaches_a_file_or_any_output(seqctl):
    with Postgres(password=PASSWORD) as server:
        dsn = server.dsn.replace("postgresql:", "postgresql+psycopg:")
        results = [seqctl("init", "--db", dsn)]
        app = App(dsn)
        app.job("t", max_attempts=1)(lambda job: open(f"{dsn} {PASSWORD}"))  # noqa: SIM115
        app.enqueue("t")
        app.run(burst=True)
        for command in ("status", "jobs show 1", "jobs export", "jobs causes", "queues workers", "health"):
            results.append(seqctl(*command.split(), "--db", dsn))
        results.append(seqctl("status", "--debug", "--db", f"{dsn}_absent", code=3))
        results.append(seqctl("status", dsn, code=2))
        results.append(seqctl(dsn, code=2))
    for text in (Path("seqctl.toml").read_text(), *(result.out + result.err for result in results)):
        assert PASSWORD not in text


def test_an_unreachable_store_exits_3(seqctl):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        for flags in (
            ["--db", f"postgres://{place}/x"],
            ["--backend", "redis", "--redis", f"redis://{place}"],
        ):
            for command in (
                ["queues", "stats"],
                ["worker", "-q", "q", "--exec", "true", "--burst"],
                ["init"],
            ):
                assert "Cannot reach" in seqctl(*command, *flags, code=3).err


def test_the_demo_leaves_something_for_each_command_and_runs_twice(seqctl, tmp_path):
    os.environ["SEQ_DB_DSN"] = f"sqlite:///{tmp_path}/elsewhere.db"
    assert "unset SEQ_DB_DSN" in seqctl("demo").err
    assert not Path("elsewhere.db").exists()
    del os.environ["SEQ_DB_DSN"]
    seqctl("demo")
    os.chdir("seqctl-demo")
    assert sum(row["ready"] for row in seqctl("queues", "stats", "--json").json) == 7
    assert seqctl("dead", "requeue", "--all", "--yes", "--json").json["changed"] == 8
    seqctl("jobs", "retry", "--all", "--yes")
    seqctl("worker", "--drain")
    assert "No problem found" in seqctl("status").out


@pytest.mark.parametrize(("answer", "left"), [("y", 0), ("n", 1)])
def test_on_a_terminal_bare_requeue_previews_and_asks(lite, spawn, answer, left):
    lite.driver.archive(lite.send("q", 1), "it broke")
    ours, theirs = pty.openpty()
    child = spawn("dead", "requeue", stdin=theirs)
    os.write(ours, f"{answer}\n".encode())
    _, error = child.communicate()
    os.close(ours), os.close(theirs)
    assert "it broke" in error
    assert "Requeue 1 dead letter?" in error
    assert child.returncode == lite.driver.counts()["q"].dead == left


def test_a_piped_payload_is_not_silently_dropped(lite, spawn):
    Path("payload").write_text("7")
    for arguments, code in (([], 2), (["-"], 0)):
        with open("payload") as stdin:
            assert spawn("queues", "send", "q", *arguments, stdin=stdin).wait() == code
    assert [message.payload for message in lite.driver.read("q", count=5)] == [7]


def test_init_saves_what_it_was_given_or_refuses(seqctl):
    seqctl("init", "--db", "sqlite:///x.db", "--redis", f"cache:6380,password={PASSWORD}", code=2)
    assert not Path("seqctl.toml").exists()
    seqctl("init", "--db", "sqlite:///x.db", "--config", "sub/s.toml")
    assert "sqlite x.db" in seqctl("status", "--config", "sub/s.toml").err


def test_a_database_without_our_tables_is_refused_beside_redis_too(seqctl, postgres_dsn, redis_dsn):
    seqctl("health", "--db", postgres_dsn, "--backend", "redis", "--redis", redis_dsn, code=2)


def test_a_closed_pipe_is_no_error(lite, spawn):
    lite.enqueue_many("t", range(5000))
    child = spawn("jobs", "list", "--all")
    child.stdout.close()
    assert child.wait() == 0
    assert "Error" not in child.stderr.read()


def test_every_command_has_an_example_and_the_global_flags(seqctl):
    for node in walk():
        assert "Example:\n    " in seqctl(*node.path.split()[1:], "--help").out, node.path
        assert {"--json", "--db", "--debug"} <= node.flags.keys()


@pytest.mark.parametrize("code", ["import seqctl", "from seqctl.cli.main import run; run(['backoff'])"])
def test_nothing_heavy_is_imported_until_it_is_needed(code):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"psycopg", "redis", "aiohttp", "uvloop", "msgspec", "sqlite3"} & set(loaded)
