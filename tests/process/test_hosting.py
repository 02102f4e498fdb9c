"""A worker under nohup, in a terminal that closes, as a container's first process, and beside green threads."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT

import psutil
import pytest

from tests.support.waiting import wait_for
from tests.support.workers import is_running

either_way = pytest.mark.parametrize("flags", [[], ["--processes", 1]], ids=["alone", "supervised"])
GATED = """
    open("began", "w").close()
    while not os.path.exists("gate"):
        print("waiting", flush=True)
        time.sleep(0.01)
"""
PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}


def after(setup):
    """A command prefix that runs `setup` in Python, then becomes the command."""
    return [
        sys.executable,
        "-c",
        f"import ctypes, os, signal, sys; {setup}; os.execv(sys.argv[1], sys.argv[1:])",
    ]


def has_descendant(process, name):
    """Zombies count."""
    try:
        return any(child.name() == name for child in process.children(recursive=True))
    except psutil.NoSuchProcess:
        return has_descendant(process, name) if process.is_running() else False


def await_line(worker, word):
    assert any(word in line for line in worker.stdout)


@either_way
def test_a_closed_terminal_lets_running_work_finish(project, flags):
    project.handler(GATED)
    project.app.enqueue("t")
    ours, theirs = os.openpty()
    in_terminal = after("signal.signal(signal.SIGHUP, signal.SIG_DFL); os.login_tty(0)")
    worker = project.worker(*flags, under=in_terminal, stdin=theirs)
    os.close(theirs)
    wait_for(Path("began").exists)
    os.close(ours)
    wait_for(lambda: project.draining() or worker.poll() is not None)
    worker.send_signal(signal.SIGHUP)  # the shell passes its own on, too
    Path("gate").touch()
    assert worker.wait(30) == 0
    assert project.states() == []


@either_way
def test_under_nohup_a_hangup_changes_nothing(project, flags):
    project.handler("pass")
    worker = project.worker(*flags, under=["nohup"], stdout=PIPE, stderr=STDOUT)
    await_line(worker, "started")
    worker.send_signal(signal.SIGHUP)
    for _ in range(2):
        project.app.enqueue("t", delay_ms=200)
        await_line(worker, "completed")


@pytest.fixture(params=["subreaper", "first process"])
def adopting(request):
    """A command prefix that makes the command inherit orphans, and a way to find that command's process."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    if request.param == "subreaper":
        return after("ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"), psutil.Process
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return unshare, lambda pid: psutil.Process(pid).children()[0]


@either_way
def test_orphans_are_reaped_and_handlers_still_get_their_childrens_exit_codes(project, adopting, flags):
    under, find = adopting
    project.handler("assert subprocess.run('(sleep 0.05 &); exit 7', shell=True).returncode == 7")
    project.app.enqueue_many("t", range(5))
    worker = project.worker(*flags, under=under)
    wait_for(lambda: not project.states())
    first = find(worker.pid)
    wait_for(lambda: not has_descendant(first, "sleep"), 5, what="the orphans to be reaped")
    first.terminate()
    assert worker.wait(30) == 0


def test_a_stop_signal_ends_a_first_process_that_is_still_importing_its_app(project, adopting):
    under, find = adopting
    project.handler("pass", first="import time; open('importing', 'w').close(); time.sleep(600)")
    worker = project.worker(under=under)
    wait_for(Path("importing").exists)
    find(worker.pid).terminate()
    assert worker.wait(10) == 0


def test_killing_a_first_process_leaves_no_worker(project, adopting):
    under, find = adopting
    project.handler("pass")
    worker = project.worker(under=under, stdout=PIPE, stderr=STDOUT)
    await_line(worker, "started")
    family = find(worker.pid).children(recursive=True)
    find(worker.pid).kill()
    wait_for(lambda: not any(is_running(process.pid) for process in family))


@pytest.mark.parametrize(
    ("first", "reason"),
    [*((patch, name) for name, patch in PATCHES.items()), ("raise SystemExit(0)", "sys.exit(0)")],
)
@either_way
def test_an_app_that_no_worker_can_run_is_refused_with_the_reason(project, first, reason, flags):
    project.handler("pass", first=first)
    project.app.enqueue("t")
    worker = project.worker("--drain", *flags, stderr=PIPE)
    assert reason in worker.communicate(timeout=20)[1].partition("Error: ")[2]
    assert worker.returncode == 2
    assert len(project.states()) == 1


@pytest.mark.parametrize("library", PATCHES)
def test_many_green_threads_can_enqueue_and_send_at_once(project, library, store):
    program = project.python(
        f"""
        {PATCHES[library]}
        from concurrent.futures import ThreadPoolExecutor
        from seqctl import App
        app = App(**{store!r})
        app.stores.prepare()
        put = app.send if app.stores.backend == "redis" else app.enqueue
        with ThreadPoolExecutor(20) as pool:
            print(len(set(pool.map(lambda n: put("t", "x" * 10_000 * n), range(60)))))
        """,
        stdout=PIPE,
    )
    assert program.communicate(timeout=30)[0] == "60\n"
