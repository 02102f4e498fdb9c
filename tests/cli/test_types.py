"""An app's name, `types list`, and which queues a worker serves."""

import os
import tomllib
from pathlib import Path

import pytest

from seqctl import App
from seqctl.policy.rate import RateLimit
from tests.conformance.jobs.stepping import Stepper

TASKS = """
from seqctl import App
app = App({arguments})

@app.job("mail", queue="letters")
def mail(job):
    open("ran", "a").write(job.queue + " ")
"""


def test_types_list_shows_what_is_in_force_and_who_disagrees(seqctl, db_app):
    assert "No worker has declared" in seqctl("types", "list").err
    old = Stepper(db_app, {"t": {"queue": "a", "rate": RateLimit(5, 1000)}}, app_name="shop")
    new = Stepper(db_app, {"t": {"queue": "b", "concurrency": 2}}, app_name="shop")
    old.beat(), new.beat()
    (type,) = seqctl("types", "list", "--json").json
    assert {
        key: type[key] for key in ("type", "app", "queues", "concurrency", "rate", "paused", "source")
    } == {
        "type": "t",
        "app": "shop",
        "queues": ["a", "b"],
        "concurrency": 2,
        "rate": {"max": 5, "per_ms": 1000},
        "paused": False,
        "source": "2 live workers that disagree",
    }
    assert [version["workers"] for version in type["declared"]] == [[old.name], [new.name]]
    assert "queue b, 2 at once: pid" in seqctl("types", "list").out
    for worker in (old, new):
        worker.leave(), worker.close()
    assert "none is live" in seqctl("types", "list").out


@pytest.mark.parametrize(("folder", "name"), [("shop", "shop"), ("app", None), ("20270104", None)])
def test_init_names_an_app_after_a_folder_that_is_its_own(seqctl, folder, name):
    Path(folder).mkdir()
    os.chdir(folder)
    hints = seqctl("init").err
    assert tomllib.loads(Path("seqctl.toml").read_text()).get("name") == name
    assert ("Add name" in hints) == (name is None)
    assert App().settings.name == (name or "default")
    assert App(name="other").settings.name == "other"


@pytest.mark.parametrize(
    ("running", "former"), [(None, "folder"), ("tasks:app", "folder"), ("blog:app", "default")]
)
def test_the_name_in_the_file_is_the_former_name_of_its_own_app_only(seqctl, monkeypatch, running, former):
    Path("seqctl.toml").write_text('name = "folder"\napp = "tasks:app"')
    monkeypatch.setenv("SEQ_APP", running or "")
    assert App(name="shop").settings.app_name == ("shop", former, "")
    assert App().settings.app_name == ("folder", "default", running or "tasks:app")


def test_removing_a_type_that_was_handed_to_another_app_sends_new_jobs_there(seqctl, db_app):
    old = Stepper(db_app, {"t": {"queue": "a"}}, app_name="shop")
    new = Stepper(db_app, {"t": {"queue": "b"}}, app_name="billing")
    old.beat()
    assert "--of billing or --of shop" in seqctl("types", "remove", "t", code=2).err
    assert "A live worker declares" in seqctl("types", "remove", "t", "--of", "shop", code=1).err
    old.leave()
    seqctl("types", "remove", "t", "--of", "shop")
    assert [db_app.enqueue("t")] == [job.id for job in new.claim(queue="b")]
    old.close(), new.close()


def test_commands_use_the_name_that_the_app_has_in_its_source(seqctl):
    seqctl("init", "--app", "tasks:app")
    Path("tasks.py").write_text(TASKS.format(arguments='name="shop"'))
    seqctl("jobs", "add", "mail")
    seqctl("worker", "--burst")
    assert Path("ran").read_text() == "letters "


def test_a_worker_that_is_given_a_queue_serves_every_type_there(seqctl, lite):
    Path("tasks.py").write_text(TASKS.format(arguments=""))
    worker = ("worker", "--app", "tasks:app", "--burst")
    lite.enqueue("mail", queue="urgent")
    seqctl(*worker)
    assert "left_behind" in seqctl("jobs", "why", 1, "--json").out
    seqctl(*worker, "-q", "urgent")
    assert Path("ran").read_text() == "urgent "
    assert seqctl("types", "list", "--json").json[0]["queues"] == ["letters"]


def test_a_misspelt_queue_is_refused_until_something_names_it(seqctl, lite):
    Path("tasks.py").write_text(TASKS.format(arguments=""))
    worker = ("worker", "--app", "tasks:app", "--burst", "-q", "letters2")
    assert "Did you mean" in seqctl(*worker, code=2).err
    lite.enqueue("mail", queue="letters2")
    seqctl(*worker)
    seqctl(*worker)  # it is empty again, and still known
