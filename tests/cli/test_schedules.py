"""`seqctl schedules`, beside real workers."""

from pathlib import Path

import pytest

from tests.support.waiting import wait_for
from tests.support.workers import WorkerProcess

APP = """
import os, signal
from seqctl import App
app = App()

@app.schedule("tidy", every_ms=int(os.environ["EVERY"]))
def tidy():
    if os.path.exists("deadly"):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def start(lite, tmp_path):
    Path("tasks.py").write_text(APP)
    workers = []

    def worker(every_ms, *flags):
        log = tmp_path / f"{len(workers)}.log"
        workers.append(WorkerProcess(["--app", "tasks:app", "--json", *flags], log, {"EVERY": str(every_ms)}))
        return workers[-1]

    yield worker
    for each in workers:
        each.discard()


def test_list_says_who_declares_what_and_remove_waits_for_the_workers_to_go(seqctl, start, monkeypatch):
    Path("seqctl.toml").write_text('name = "shop"')
    old = start(50_000)
    old.await_logged("completed")
    new = start(40_000)
    wait_for(lambda: "in force: every 40 s" in seqctl("schedules", "list").out, 60)
    shown = seqctl("schedules", "list").out
    assert "APP" in shown and "standing by: every 50 s, call tidy" in shown
    assert "A live worker declares" in seqctl("schedules", "remove", "tidy", code=1).err
    assert (old.stop(), new.stop()) == (0, 0) and not old.logged("warning")

    Path("seqctl.toml").write_text('name = "blog"\napp = "tasks:app"')
    monkeypatch.setenv("EVERY", "1000")
    assert seqctl("schedules", "run", "tidy", "--json").json["app"] == "blog"
    assert "--of blog or --of shop" in seqctl("schedules", "remove", "tidy", code=2).err
    seqctl("schedules", "remove", "tidy", "--of", "shop")
    assert [each["app"] for each in seqctl("schedules", "list", "--json").json] == ["blog"]


def test_a_deadly_schedule_kills_two_workers_and_no_more(seqctl, start):
    def outcome():
        [shown] = seqctl("schedules", "list", "--json").json
        return shown["last_outcome"], shown["last_detail"]

    Path("deadly").touch()
    for _ in range(2):
        assert start(100, "--lease", "1s").wait() == -9
    survivor = start(100, "--lease", "1s")
    survivor.await_logged("failed", 2)
    assert outcome()[1].startswith("worker lost")
    Path("deadly").unlink()
    wait_for(lambda: outcome() == ("ok", None), 60)
    assert survivor.stop() == 0
