"""Output never stops or fails work, whatever becomes of its reader."""

import json
import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import psutil
import pytest

from tests.support.waiting import wait_for

either_way = pytest.mark.parametrize("flags", [[], ["--processes", 2]], ids=["alone", "supervised"])
FLOOD = "for n in range(3000): print(n, 'x' * 1000)"


@pytest.fixture
def full_pipe():
    """The write end of a pipe that is full, and that nobody reads."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    yield writer
    os.close(reader)
    os.close(writer)


@either_way
def test_a_pipe_that_nobody_reads_stops_neither_work_nor_a_shutdown(project, full_pipe, flags):
    project.handler(f"{FLOOD}\nsubprocess.run('head -c 200000 /dev/zero >&2', shell=True, check=True)")
    project.app.enqueue_many("t", range(3))
    worker = project.worker("--json", *flags, stdout=full_pipe, stderr=full_pipe)
    wait_for(lambda: not project.states(), 15)
    worker.terminate()
    assert worker.wait(10) == 0


@pytest.mark.parametrize("flags", [[], ["--processes", 1, "--json"]], ids=["alone", "supervised"])
@pytest.mark.parametrize("redirect", [">&- 2>&-", ">/dev/full 2>&1", "2>&1 | true"])
def test_closed_or_full_output_fails_no_handler_and_no_command(project, flags, redirect):
    if "/dev/full" in redirect and not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    project.handler("print('out', flush=True); print('err', file=sys.stderr)")
    Path("seqctl.toml").write_text('[types.command]\nexec = "echo out"\nmax_attempts = 1\n')
    for type in ("t", "command"):
        project.app.enqueue_many(type, range(5))
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {redirect}', "bash"]
    assert project.worker("--drain", *flags, under=shell).wait(30) == 0
    assert project.states() == []


def test_every_line_is_either_delivered_or_counted_as_dropped(project):
    project.handler(FLOOD)
    project.app.enqueue("t")
    worker = project.worker(stdout=PIPE, stderr=DEVNULL)
    wait_for(lambda: not project.states(), 15)
    worker.terminate()
    text = worker.stdout.read()
    dropped = sum(int(count.replace(",", "")) for count in re.findall(r"dropped +([\d,]+) line", text))
    assert dropped > 0
    assert len(re.findall(r"^\d+ x{1000}$", text, re.M)) + dropped == 3000


def test_lines_lost_to_a_closed_stdout_are_counted_on_stderr(project):
    project.handler("print('lost')")
    project.app.enqueue_many("t", range(4))
    worker = project.worker("--drain", "-q", "default", stdout=PIPE, stderr=PIPE)
    worker.stdout.close()
    assert "4 lines of output, because stdout" in worker.stderr.read()


def test_a_reader_that_keeps_up_gets_everything_in_order(project):
    project.handler(FLOOD)
    project.app.enqueue("t")
    with open("log", "w") as log:
        assert project.worker("--drain", stdout=log, stderr=STDOUT).wait(30) == 0
    lines = Path("log").read_text().splitlines()
    assert [line.split()[0] for line in lines[-3002:-2]] == [*map(str, range(3000))]
    assert [line.split()[1] for line in lines[-2:]] == ["completed", "stopped"]


def test_a_print_survives_a_kill_that_follows_at_once(project):
    project.handler("print('last words'); os.kill(os.getpid(), 9)")
    project.app.enqueue("t")
    assert project.worker(stdout=PIPE, stderr=DEVNULL).communicate(timeout=30)[0] == "last words\n"


@either_way
def test_with_json_stdout_holds_only_the_log(project, flags):
    project.handler("print('printed'); os.system('echo echoed')", first="print('imported')")
    project.app.enqueue("t")
    out, err = project.worker("--json", "--drain", *flags, stdout=PIPE, stderr=PIPE).communicate(timeout=30)
    assert {json.loads(line)["event"] for line in out.splitlines()} == {"started", "completed", "stopped"}
    assert {"imported", "printed", "echoed"} <= set(err.split())


def test_output_goes_on_after_the_relay_was_killed(project):
    project.handler("print('afterwards')")
    worker = project.worker(stdout=PIPE, stderr=STDOUT)
    assert any("started" in line for line in worker.stdout)
    [relay] = psutil.Process(worker.pid).children()
    relay.send_signal(signal.SIGKILL)
    project.app.enqueue("t")
    assert worker.stdout.readline() == "afterwards\n"


def test_app_run_does_not_block_on_its_log_and_leaves_the_programs_streams_alone(project, full_pipe):
    project.handler("print(sys.stdout is sys.__stdout__, os.fstat(1).st_ino, os.fstat(2).st_ino)")
    project.app.enqueue("t")
    program = project.python("import tasks; tasks.app.run(drain=True)", stdout=PIPE, stderr=full_pipe)
    expected = f"True {os.fstat(program.stdout.fileno()).st_ino} {os.fstat(full_pipe).st_ino}\n"
    assert (program.communicate(timeout=15)[0], program.returncode) == (expected, 0)


def test_errors_that_python_reports_by_itself_are_masked(project):
    project.handler(
        """import asyncio, threading
os.environ["SHOP_TOKEN"] = "Zq8xWv7kLm2p"
def fail(where): raise RuntimeError(f"in a {where} " + os.environ["SHOP_TOKEN"])
thread = threading.Thread(target=fail, args=["thread"]); thread.start(); thread.join()
type("Doomed", (), {"__del__": lambda self: fail("finalizer")})()
async def main(): asyncio.get_running_loop().call_soon(fail, "callback"); await asyncio.sleep(0)
asyncio.run(main())"""
    )
    project.app.enqueue("t")
    _, errors = project.worker("--burst", stderr=PIPE, text=True).communicate(timeout=60)
    assert re.findall(r"RuntimeError: in a (.*)", errors) == ["thread ***", "finalizer ***", "callback ***"]
