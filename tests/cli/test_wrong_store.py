"""When two settings name different stores, nothing acts on either."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from seqctl import App, InvalidInputError
from seqctl.settings import load_settings

PASSWORD = "hunter2-s3cret"


@pytest.fixture
def staging(seqctl, lite):
    """The environment names store.db, which holds a message. staging.toml names staging.db."""
    lite.send("q", 1)
    seqctl("init", "--config", "staging.toml", "--db", "sqlite:///staging.db")
    return lite


def write_app(source):
    sys.modules.pop("tasks", None)
    Path("tasks.py").write_text(f"import os\nfrom seqctl import App\n{source}\napp.job('t')(repr)\n")


def test_a_named_file_with_another_store_is_refused(seqctl, staging):
    errors = [seqctl("--config", "staging.toml", "queues", "purge", "q", "--yes", code=2).err]
    errors.append(seqctl("init", "--config", "staging.toml", code=2).err)
    with pytest.raises(InvalidInputError) as refused:
        App(config="staging.toml").send("q")
    os.environ["SEQ_CONFIG"] = "staging.toml"
    errors += [str(refused.value), seqctl("worker", "-q", "q", "--exec", "true", "--burst", code=2).err]
    assert all(word in error for error in errors for word in ("staging.db", "store.db", "unset SEQ_DB_DSN"))
    assert staging.driver.counts()["q"].depth == 1


def test_the_flag_beats_both_and_the_environment_beats_a_file_that_nobody_named(seqctl, staging):
    assert (
        "staging.db"
        in seqctl("queues", "stats", "--config", "staging.toml", "--db", "sqlite:///staging.db").err
    )
    Path("staging.toml").rename("seqctl.toml")
    for command in (["queues", "stats"], ["init"]):
        assert "store.db" in seqctl(*command).err


def test_a_workers_flags_still_win_in_its_children_unless_they_name_a_file(staging, spawn):
    del os.environ["SEQ_DB_DSN"]
    ours = f"{sys.executable} -m seqctl queues"
    handler = f"{ours} send next 2 && ! {ours} purge next --yes --config staging.toml"
    flags = [
        "--config",
        "staging.toml",
        "--db",
        "sqlite:///store.db",
        "--processes",
        "1",
        "--listen",
        "127.0.0.1:0",
    ]
    worker = spawn("worker", *flags, "-q", "q", "--exec", handler, "--burst")
    assert "1 completed" in worker.communicate(timeout=60)[1]
    assert staging.driver.counts()["next"].depth == 1


def load(in_file, variables):
    Path("named.toml").write_text("\n".join(f'{name} = "{value}"' for name, value in in_file.items()))
    os.environ.update(variables)
    return load_settings("named.toml")


@pytest.mark.parametrize(
    ("in_file", "variables", "shown"),
    [
        (
            {"db_dsn": "postgres://a/x"},
            {"SEQ_DB_DSN": f"postgres://u:{PASSWORD}@a/y"},
            ["a:5432/x", "a:5432/y"],
        ),
        (
            {"backend": "redis", "redis_dsn": f"redis://:{PASSWORD}@a"},
            {"SEQ_REDIS_DSN": "redis://a?db=1"},
            ["a:6379/0", "a:6379/1"],
        ),
        ({"backend": "postgres"}, {"SEQ_QUEUE": "memory"}, ["postgres", "memory"]),
        (
            {"db_dsn": "sqlite:///a.db"},
            {"SEQ_QUEUE": "redis", "SEQ_REDIS_DSN": "redis://b"},
            ["a.db", "redis b"],
        ),
    ],
)
def test_each_part_of_a_store_is_compared_and_shown_without_secrets(in_file, variables, shown):
    with pytest.raises(InvalidInputError, match="different stores") as error:
        load(in_file, variables)
    assert all(text in str(error.value) for text in shown)
    assert PASSWORD not in str(error.value)


@pytest.mark.parametrize(
    ("in_file", "variable", "value"),
    [
        (
            {"db_dsn": "postgres://localhost/x"},
            "SEQ_DB_DSN",
            f"host=127.0.0.1 port=5432 dbname=x password={PASSWORD}",
        ),
        ({"db_dsn": "sqlite:///a.db"}, "SEQ_DB_DSN", "sqlite:///./a.db"),
        ({"backend": "redis", "redis_dsn": "redis://a"}, "SEQ_REDIS_DSN", f"redis://:{PASSWORD}@A:6379/0"),
        ({"backend": "redis"}, "SEQ_REDIS_DSN", "redis://a"),
        ({"app": "tasks:app"}, "SEQ_DB_DSN", "postgres://a/x"),
    ],
)
def test_the_environment_may_complete_or_respell_a_named_files_store(in_file, variable, value):
    settings = load(in_file, {variable: value})
    assert value in (settings.db_dsn, settings.redis_dsn)


@pytest.mark.parametrize(
    "source",
    [
        "app = App('sqlite:///own.db')",
        "app = App('sqlite:///' + 'own.db')",
        "def make(): return App('sqlite:///own.db')\napp = make()",
    ],
)
def test_init_makes_no_store_beside_the_apps_own(seqctl, source):
    write_app(source)
    error = seqctl("init", "--app", "tasks:app", code=2).err
    assert "own.db" in error and "seqctl.db" in error
    assert not [*Path().glob("*.db"), *Path().glob("*.toml")]
    seqctl("init", "--app", "tasks:app", "--db", "sqlite:///own.db")
    seqctl("status")


@pytest.mark.parametrize(
    "source",
    [
        "app = App('sqlite:///own.db')",
        "DSN: str = os.environ['OWN']\napp = App(db_dsn=DSN)",
        "app = App(config='own.toml')",
    ],
)
def test_commands_refuse_a_store_that_the_app_does_not_use(seqctl, monkeypatch, source):
    seqctl("init", "--app", "tasks:app")
    monkeypatch.setenv("OWN", "sqlite:///own.db")
    Path("own.toml").write_text('db_dsn = "sqlite:///own.db"')
    write_app(source)
    for command in (["status"], ["jobs", "add", "t"], ["init"], ["init", "--sql"]):
        error = seqctl(*command, code=2).err
        assert "own.db" in error and "seqctl.db" in error
    assert "tasks" not in sys.modules
    seqctl("status", "--db", "sqlite:///seqctl.db")
    assert "Store: sqlite own.db" in seqctl("worker", "--burst").err


def test_a_store_that_only_an_import_would_show_is_pointed_out(seqctl):
    seqctl("init", "--app", "tasks:app")
    write_app("app = App('sqlite:///' + 'own.db')")
    assert "tasks:app computes its store" in seqctl("status").err
    assert "own.db" in seqctl("worker", "--burst", "--config", "seqctl.toml", code=2).err
    assert not Path("own.db").exists()


def test_a_settings_file_that_is_no_file_is_refused(seqctl):
    os.mkfifo("pipe")
    for name in ("/dev/zero", "pipe", "."):
        for command in ("status", "init"):
            assert "Name a TOML file" in seqctl(command, "--config", name, code=2).err


def suggested(text):
    """The arguments of the last command in this output."""
    return shlex.split(re.findall(r"\bseqctl (\w+(?: \w+)? --db.*)", text)[-1])


def test_a_suggested_command_acts_on_the_store_that_the_flags_named(seqctl, lite):
    other = ["--db", "sqlite:///the other.db"]
    seqctl(*suggested(seqctl(*other, "status", code=2).err))
    lite.send("q", 1), lite.stores.pause("q", None, "stays")
    seqctl(*other, "queues", "pause", "q", "--force")
    seqctl(*suggested(seqctl(*other, "status").out))
    assert "paused" not in seqctl(*other, "status").out and "stays" in seqctl("status").out


def test_a_move_suggests_init_for_its_target(seqctl, lite):
    lite.send("q", 1)
    move = ["queues", "move", "--to", "sqlite:///target.db", "--yes", "--json"]
    seqctl(*suggested(seqctl(*move, code=2).err))
    assert seqctl(*move).json["moved"] == 1


def test_a_suggested_command_shows_no_password(seqctl, postgres):
    dsn = postgres.create_database().replace("//postgres@", f"//postgres:{PASSWORD}@")
    error = seqctl("--db", dsn, "status", code=2).err
    assert suggested(error) == ["init", "--db", dsn.replace(PASSWORD, "***")] and PASSWORD not in error


def test_only_init_makes_a_folder_for_a_store(seqctl):
    worker = ["--db", "sqlite:///unmounted/q.db", "worker", "-q", "q", "--exec", "true", "--burst"]
    error = seqctl(*worker, code=3).err
    assert "no such folder" in error and not Path("unmounted").exists()
    seqctl(*suggested(error))
    seqctl(*worker)
