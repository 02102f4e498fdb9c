"""A command as the handler, by `--exec` and by seqctl.toml."""

import json
import os
import shlex
import signal
from pathlib import Path

import pytest

from tests.process.rig import any_store, both_kinds
from tests.support import workers
from tests.support.waiting import wait_for
from tests.support.workers import is_running

FAMILY = "cat > /dev/null; sleep 600 & echo $$ $! > pids.new; mv pids.new pids; wait"


def start(rig, command, *flags):
    return rig.start("--exec", command, *rig.target, *flags, app=False)


def drain(rig, command, *flags):
    return rig.drain("--exec", command, *rig.target, *flags, app=False)


def family():
    wait_for(Path("pids").exists)
    return [int(pid) for pid in Path("pids").read_text().split()]


def await_gone(pids):
    wait_for(lambda: not any(map(is_running, pids)), what=f"{pids} to end")


@both_kinds
@pytest.mark.parametrize("given", ["flag", "file"])
def test_the_payload_is_on_stdin_and_never_in_a_shell_line(rig, given):
    payload = {"name": "$(touch hacked); `touch hacked` '\" é\n", "big": "x" * 300_000}
    [id] = rig.put_all([payload])
    command = 'cat > stdin; echo "$SEQCTL_ID $SEQCTL_ATTEMPT $SEQCTL_NAME ${SEQ_ADMIN_KEY-unset}" > seen'
    rig.configure(**{"exec": command} if given == "file" else {})
    flags = ["--exec", command, *rig.target] if given == "flag" else []
    rig.drain(*flags, app=False, env={"SEQ_ADMIN_KEY": "not-for-handlers"})
    assert json.loads(Path("stdin").read_text()) == payload
    assert Path("seen").read_text().split() == [id, "1", "plain", "unset"]
    assert not Path("hacked").exists()
    assert (rig.left(), rig.given_up()) == ([], [])


@both_kinds
def test_exit_codes_mean_done_retry_and_give_up_and_stderr_is_the_error(rig):
    Path("handle").write_text("""#!/bin/sh
        read -r payload
        echo "$SEQCTL_ID" >> runs
        case $payload in
            *done*) echo chatter; echo warning >&2 ;;
            *retry*) echo first >&2; echo last words >&2; exit 1 ;;
            *final*) echo refused >&2; exit 65 ;;
            *signal*) kill -KILL $$ ;;
            *noisy*) head -c 5000000 /dev/zero >&2; printf '\\n\\377 the end' >&2; exit 65 ;;
        esac
    """)
    Path("handle").chmod(0o755)
    rig.configure(tries=3)
    ids = {name: rig.put(name) for name in ("done", "retry", "final", "signal", "noisy")}
    drain(rig, "./handle")
    runs = Path("runs").read_text().split()
    assert [runs.count(id) for id in ids.values()] == [1, 3, 1, 3, 1]
    reasons = rig.reasons()
    assert {name: reason.split("\n")[0].partition(" (")[0] for name, reason in reasons.items()} == {
        "retry": "exit 1: last words",
        "final": "exit 65: refused",
        "signal": "signal 9",
        "noisy": "exit 65: \ufffd the end",
    }
    assert "first" in reasons["retry"]
    assert len(reasons["noisy"]) <= 2000


@any_store
def test_a_command_need_not_read_its_payload_and_its_daemon_does_not_hold_it_up(rig):
    rig.configure(tries=1)
    rig.put("big", text="x" * 900_000)
    drain(rig, "(while echo chatter >&2; do sleep 0.01; done) & exit 0")
    assert (rig.left(), rig.given_up()) == ([], [])


@both_kinds
def test_a_timeout_kills_the_whole_process_group(rig):
    rig.configure(tries=1, timeout_ms=1500)
    rig.put("slow")
    worker = start(rig, f"trap '' TERM; {FAMILY}")
    await_gone(family())
    rig.await_empty()
    assert "timed out" in rig.reasons()["slow"]
    assert worker.alive


@any_store
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_workers_end_kills_the_whole_process_group(rig, number):
    rig.put("slow")
    worker = start(rig, FAMILY, "--grace", "0s")
    pids = family()
    worker.send(number)
    await_gone(pids)
    worker.wait()
    assert rig.left() == [0]


@any_store
def test_commands_still_run_and_still_die_with_the_worker_after_its_guardian_was_killed(rig):
    rig.configure(tries=1)
    rig.put("first")
    worker = start(rig, f"if [ -e warm ]; then {FAMILY}; else touch warm; fi")
    rig.await_empty()
    [guardian] = [process for process in worker.family() if "guardian.py" in " ".join(process.cmdline())]
    os.kill(guardian.pid, signal.SIGKILL)
    await_gone([guardian.pid])
    rig.put("second")
    pids = family()
    worker.send(signal.SIGKILL)
    await_gone(pids)


@any_store
def test_more_commands_at_once_than_the_soft_limit_on_open_files_allows(rig, monkeypatch):
    rig.configure(tries=1)
    rig.put_quick(100)
    monkeypatch.setattr(workers, "SEQCTL", ["sh", "-c", 'ulimit -Sn 80 && exec "$@"', "sh", *workers.SEQCTL])
    worker = start(rig, "sleep 1", "--drain", "--concurrency", 100)
    assert worker.wait() == 0
    assert rig.reasons() == {}


@any_store
def test_a_missing_command_is_refused_before_any_attempt_is_used(rig):
    rig.put("waiting")
    worker = start(rig, "./missing --flag")
    assert worker.wait() == 2
    assert "'./missing' is not found" in worker.output
    assert rig.left() == [0]


@both_kinds
@pytest.mark.parametrize("flags", [[], ["--processes", 1]], ids=["alone", "supervised"])
def test_a_command_ended_by_the_signal_that_stops_its_worker_uses_no_attempt(rig, flags):
    rig.configure(tries=1)
    rig.put("slow")
    worker = start(rig, FAMILY, *flags)
    pids = family()
    for process in worker.family():  # as systemd does, but with the worker last
        process.terminate()
    await_gone(pids)
    assert worker.stop() == 0
    assert (rig.left(), rig.given_up()) == ([0], [])
    assert worker.logged("stopped")


@any_store
def test_a_command_that_is_terminated_while_its_worker_goes_on_uses_an_attempt(rig):
    rig.configure(tries=1)
    rig.put("terminated")
    drain(rig, "kill -TERM $$")
    assert rig.reasons()["terminated"].startswith("signal 15")


@pytest.mark.parametrize("rig", ["jobs-postgres", "jobs-sqlite"], indirect=True)
def test_a_command_can_enqueue_its_successor_under_its_own_dedupe_key(rig):
    rig.put_all([0], dedupe_key="chain")
    add = shlex.join([*map(str, workers.SEQCTL), "jobs", "add", "plain", "--dedupe-key", "chain"])
    drain(
        rig, f"n=$(cat); echo $n >> ran; [ $n = 2 ] || {{ {add} $((n + 1)) && {add} 9; }}", "--concurrency", 1
    )
    assert Path("ran").read_text().split() == ["0", "1", "2"]
