"""`isolate=True`: handlers in child processes, which are killed at the timeout and die alone."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from seqctl import App
from seqctl.errors import InvalidInputError
from seqctl.testing import Harness
from tests.process.rig import any_store, on_stores
from tests.support.waiting import wait_for

APP = ["--app", "tests.process.child_tasks:app", "-q", "default"]


def start(rig, *flags, **options):
    return rig.start(*APP, *flags, app=False, **options)


def drain(rig, *flags, **options):
    return rig.drain(*APP, *flags, app=False, **options)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@on_stores("jobs-postgres")
def test_a_child_that_dies_or_hangs_costs_only_its_own_job_an_attempt(rig):
    rig.configure(isolate=True, tries=2)
    for how in ("segfault", "vanish", "kill"):
        rig.put(how, how)
    rig.put("hang", "spawn_and_hold_the_gil", sessions=[False, True], options={"timeout_ms": 500})
    good = rig.put_quick(30)
    worker = drain(rig)
    reasons = rig.reasons()
    assert reasons.pop("segfault").startswith("child process died: it was killed by SIGSEGV")
    assert reasons == {
        "vanish": "child process died: it exited with code 0",
        "kill": "child process died: it was killed by SIGKILL (out of memory?)",
        "hang": "Job timed out after 500ms",
    }
    assert all(rig.attempts(name) == [1, 2] for name in ("segfault", *reasons))
    assert rig.names("end") == sorted(good) and {entry["attempt"] for entry in rig.ledger("end")} == {1}
    pids = {entry["pid"] for entry in rig.ledger("end")}
    assert worker.pid not in pids and len(pids) < 12  # children are used again
    wait_for(lambda: all(is_gone(pid) for e in rig.ledger("holding") for pid in (e["pid"], *e["spawned"])))
    shown = rig.command("jobs", "show", "1").stdout
    assert "in segfault" in shown and "SIGSEGV" in shown


@any_store
def test_errors_results_events_detach_and_enqueue_work_as_in_a_thread(rig):
    rig.configure(isolate=True, tries=1)
    declined = rig.put("declined", "decline")
    later = rig.put("later", "come_back_later", options={"max_attempts": 2})
    rig.put("final", "fail", error="final", options={"max_attempts": 5})
    rig.put("generator", result="generator")
    detached = rig.put("detached", "detach_without_return")
    rig.put("chain", "chain", left=2, options={"dedupe_key": "chain"})
    rig.put("awaited", to="awaited")
    for result in ("order", "lock"):
        rig.app.enqueue("typed", {"name": "typed", "result": result})
    worker = start(rig, "--burst", env={"LISTEN": "1"})
    assert worker.wait() == 0, worker.output

    assert rig.names("end") == ["awaited", "chain", "chain", "chain", "detached", "generator"]
    assert rig.reasons() == {
        "declined": "Declined: visa was declined",
        "final": "no",
        "generator": "The handler returned a generator, so its code did not run.",
    }
    assert rig.attempts("final") == [1] and rig.app.stores.jobs.get(later).error == "busy"
    assert 'raise Declined("visa", code=51)' in rig.command("jobs", "show", declined).stdout
    assert rig.app.complete(detached, external_id="ticket-7")
    events = [line.split("|") for line in Path("events").read_text().splitlines()]
    assert {(name, int(pid) == worker.pid) for name, pid, *_ in events} == {
        ("started", False),
        ("completed", True),
        ("failed", True),
    }
    order, lock = (f"Order(name='typed', result='{result}')" for result in ("order", "lock"))
    results = {event[2]: event[3] for event in events if event[0] == "completed"}
    assert (results[order], results[lock]) == (order, "<a result that could not be pickled>")
    assert "('Declined', {'code': 51})" in {event[4] for event in events}


@any_store
def test_a_child_is_replaced_once_it_has_grown_or_died_while_idle(rig):
    rig.configure(max_memory_mb=150)
    worker = start(rig, "--concurrency", "1", "--processes", "1")
    for name, mb in (("a", 1), ("b", 150), ("c", 1)):
        rig.put(name, "grow", mb=mb)
    a, b, c = (entry["pid"] for entry in rig.await_ledger("end", count=3))
    assert a == b != c
    wait_for(lambda: "past max_memory_mb=150" in worker.output)
    rig.await_empty()
    template = psutil.Process(c).parent()
    for process in (*template.children(), template):
        process.kill()
        wait_for(lambda process=process: is_gone(process.pid))
    rig.put("d")
    assert rig.await_ledger("end", "d")[0]["attempt"] == 1


@any_store
def test_a_handler_sees_its_signal_and_a_stop_of_the_whole_service_charges_nothing(rig):
    rig.configure(isolate=True)
    removed = rig.put("removed", "wait")
    rig.put("finishes", "wait_for_stopping")
    rig.put("deaf", "wait_deafly")
    worker = start(rig, "--grace", "1s")
    rig.await_ledger("start", count=3)
    rig.app.remove(removed)
    rig.await_ledger("signalled", "removed")
    family = psutil.Process(worker.pid).children(recursive=True)
    for process in (*family, worker.process):
        if not is_gone(process.pid):
            process.terminate()
    assert worker.wait() == 0, worker.output
    assert "finishes" in rig.names("end") and rig.left() == [0]
    wait_for(lambda: all(is_gone(process.pid) for process in family))


@any_store
def test_progress_and_stack_are_seen_with_the_gil_held_and_no_child_outlives_a_killed_worker(rig):
    rig.configure(isolate=True)
    id = rig.put("hang", "spawn_and_hold_the_gil", sessions=[False])
    worker = start(rig)
    [holding] = rig.await_ledger("holding")
    wait_for(lambda: rig.app.stores.jobs.get(id).progress == 0.25)
    [running] = wait_for(lambda: json.loads(rig.command("running", "--stack", "--json").stdout))
    assert "in spawn_and_hold_the_gil" in running["stack"]
    family = [process.pid for process in psutil.Process(worker.pid).children(recursive=True)]
    assert {holding["pid"], *holding["spawned"]} < set(family)
    worker.send(signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, family)))


SCRIPT = """
import asyncio, os, sys, time
from dataclasses import dataclass
from seqctl import App, Job
{first}
app = App()

@dataclass
class Note:
    text: str

@app.job("t", isolate=True, timeout_ms=700, max_attempts=1)
def t(job: Job[Note]):
    {body}
    return os.getpid(), job.payload

app.on("completed")(lambda event: print(event.result[0] != os.getpid(), event.result[1]))

{guard}:
    app.enqueue("t", Note("hello"))
    {run}
"""


def run_script(project, **parts):
    usual = {"first": "", "body": "pass", "guard": 'if __name__ == "__main__"', "run": "app.run(drain=True)"}
    Path("script.py").write_text(SCRIPT.format(**usual | parts))
    process = project.start(sys.executable, "script.py", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return process.communicate(timeout=60)


@pytest.mark.parametrize(
    "parts",
    [
        {"first": "time.sleep(__name__ != '__main__')"},
        {"run": "asyncio.run(app.arun(drain=True))"},
        {
            "first": "import concurrent.futures as f; pool = f.ThreadPoolExecutor(1); pool.submit(int).result()",
            "body": "pool.submit(int).result()",
        },
    ],
    ids=["slow import", "arun", "a thread from the import"],
)
def test_a_script_can_isolate_its_own_handlers(project, parts):
    out, err = run_script(project, **parts)
    assert out == "True Note(text='hello')\n" and project.states() == [], err


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"guard": "if True"}, 'under `if __name__ == "__main__":`'),
        ({"first": "1 / (__name__ == '__main__')"}, "raised ZeroDivisionError"),
    ],
    ids=["no guard", "the import fails"],
)
def test_an_isolated_type_is_refused_where_no_child_can_be_made(project, parts, cause):
    _, err = run_script(project, **parts)
    assert "Job type 't' has isolate=True, but no child process can be made" in err and cause in err
    assert project.states() == ["pending"]


@pytest.mark.parametrize(
    ("options", "table", "cause"),
    [
        ({"isolate": True}, "", "no module has it as a global variable"),
        ({"isolate": False, "max_memory_mb": 100}, "", "isolate=False rules one out"),
        ({"isolate": True}, '[types.t]\nexec = "true"', "are for Python handlers"),
    ],
)
def test_options_that_cannot_be_kept_are_refused(sqlite_dsn, clean_environment, options, table, cause):
    Path("seqctl.toml").write_text(table)
    app = App(sqlite_dsn)
    app.job("t", **options)(lambda job: None)
    with pytest.raises(InvalidInputError, match=cause):
        app.run(burst=True)
    app.close()


def test_a_harness_runs_an_isolated_type_in_the_tests_process(clean_environment):
    app, pids = App(), []
    app.job("t", isolate=True)(lambda job: pids.append(os.getpid()))
    with Harness(app) as harness:
        app.enqueue("t")
        harness.drain()
    assert pids == [os.getpid()]


THREADED = """
import os, threading
from seqctl import App
from seqctl.worker.children import uses
uses._ISOLATED_DELAY_MS = 100
threading.Thread(target=threading.Event().wait, daemon=True).start()  # so each child imports this again
app = App()
app.job("t", isolate=True, max_attempts=1)(lambda job: job.payload and os._exit(1))
"""


@any_store
def test_jobs_wait_and_status_says_why_while_the_app_on_disk_does_not_import(rig):
    Path("shop.py").write_text(THREADED)
    worker = rig.start("--app", "shop:app", app=False)
    wait_for(lambda: worker.logged("started"))
    Path("shop.py").write_text("import half_deployed")
    rig.app.enqueue("t", "kills the only child")
    wait_for(rig.given_up)
    id = rig.app.enqueue("t")
    wait_for(lambda: "No module named 'half_deployed'" in " ".join(rig.command("status").stdout.split()))
    Path("shop.py").write_text(THREADED)
    rig.await_empty()
    assert id not in [job.id for job in rig.given_up()]
