"""Closed or full output, absurd numbers and a misplaced DSN get a plain answer, never a traceback."""

import os
import subprocess
import sys

import pytest

from seqctl.cli import output
from tests.support.workers import SEQCTL

HUGE = "9" * 20


def shell(words, redirect):
    command = ["bash", "-o", "pipefail", "-c", f'"$@" {redirect}', "bash", *SEQCTL, *words.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert not any(word in result.stderr for word in ("Traceback", "Unexpected", "Exception ignored"))
    return result


@pytest.mark.parametrize("redirect", [">&-", "2>&-", "<&- >&- 2>&-", "| true"])
def test_a_command_does_its_work_although_nobody_reads_its_output(seqctl, lite, redirect):
    assert shell("jobs add t 1", redirect).returncode == 0
    assert len(seqctl("jobs", "list", "--json").json) == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("words", ["status", "jobs list --json", "dead export", "--help", "completion bash"])
def test_a_full_stdout_is_an_error_that_says_so(lite, words):
    lite.driver.archive(lite.send("q", 1), "refused")
    result = shell(words, ">/dev/full")
    assert result.returncode == 1
    assert "Cannot write to stdout: No space left" in result.stderr


@pytest.mark.parametrize("redirect", [">&-", "| true"])
def test_an_export_that_nobody_received_is_no_success(lite, redirect):
    lite.driver.archive(lite.send("q", "x" * 200_000), "refused")
    assert shell("dead export", redirect).returncode == 1


@pytest.mark.parametrize(
    "words",
    [
        f"jobs list --limit {HUGE}",
        f"dead list --limit {HUGE}",
        f"queues peek q --limit {HUGE}",
        f"jobs add t --priority -{HUGE}",
        f"jobs add t --delay {HUGE}s",
        f"jobs list --since {HUGE}d",
        f"queues pause default --for {HUGE}h",
        f"health --max-depth {HUGE}",
        f"--concurrency {HUGE} status",
    ],
)
def test_a_huge_number_is_a_usage_error(seqctl, lite, words):
    assert "Unexpected" not in seqctl(*words.split(), code=2).err


@pytest.mark.parametrize(
    "words", ["{}", "status {}", "status --config {}", "jobs list --limit={}", "jobs import {}"]
)
def test_a_misplaced_dsn_is_not_echoed_with_its_password(lite, words):
    result = shell(words.format("postgresql://user:Zq8x/Wv7k@127.0.0.1/name"), "")
    assert result.returncode == 2
    assert not any(piece in result.stderr + result.stdout for piece in ("Zq8x", "Wv7k"))


def test_a_program_that_never_closes_its_app_exits_quietly(postgres_dsn):
    code = (
        "import sys, seqctl, seqctl.db.postgres as module\n"
        f"module.app = seqctl.App({postgres_dsn!r}); module.app.stores.prepare()\n"
        "sys.kept = module  # so the app lives until Python empties the modules that are left"
    )
    result = subprocess.run([sys.executable, "-X", "dev", "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_on_a_terminal_an_error_wraps_between_words_and_keeps_its_command_whole(monkeypatch, capsys):
    monkeypatch.setattr(output, "width", lambda: 30)
    output.fail("There is no such folder here. Check it, or run: seqctl init --db sqlite:///a/long/path.db")
    assert capsys.readouterr().err.splitlines() == [
        "Error: There is no such",
        "folder here. Check it, or",
        "run:",
        "  seqctl init --db sqlite:///a/long/path.db",
    ]
