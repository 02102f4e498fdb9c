"""A near miss leads to the right command, and never looks like success."""

import re

import pytest
import typer

from seqctl.cli.main import root


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (["dead", "retry"], "'requeue'?"),
        (["jobs", "requeue"], "'retry'?"),
        (["jobs", "delete"], "'remove'?"),
        (["help"], "seqctl --help"),
        (["workers"], "seqctl queues workers"),
        (["jobs", "list", "--state", "lost"], "among the active"),
        (["worker", "--type", "", "--burst"], "not empty"),
        (["status", "--config", ""], "--config is empty"),
        (["init", "--config", ""], "--config is empty"),
    ],
)
def test_the_error_names_what_was_meant(seqctl, lite, command, advice):
    assert advice in seqctl(*command, code=2).err


def every_command(command, path=()):
    yield path
    for name in command.list_commands(None) if hasattr(command, "list_commands") else ():
        yield from every_command(command.get_command(None, name), (*path, name))


def test_help_shows_no_python_types_or_algebra(seqctl):
    for path in every_command(typer.main.get_command(root)):
        assert not re.search(r"<\w[^ ]*>|x[<>]=", seqctl(*path, "--help").out), path
    assert "1 to 10000" in seqctl("queues", "peek", "--help").out


def test_a_command_that_missed_a_pending_job_says_how_to_reach_it(seqctl, lite):
    lite.enqueue("t")
    assert "add --state" in seqctl("jobs", "remove", "--type", "t", "--yes").out
    assert "jobs remove -q default" in seqctl("queues", "purge", "default", "--yes").err
    assert "No active jobs match" in seqctl("jobs", "causes", "--state", "active").err


def drain(spawn, *flags):
    worker = spawn("worker", "--exec", "true", "--drain", *flags)
    log = worker.stderr.read()
    assert worker.wait() == 0
    return log


def test_a_worker_that_ends_by_itself_names_what_it_left(seqctl, lite, spawn):
    lite.enqueue("resize")
    assert "without --type" in drain(spawn, "-q", "default")
    assert "1 job in default (resize)" in drain(spawn, "--type", "resiz")
    seqctl("queues", "pause", "default")
    assert "1 job in default (paused)" in drain(spawn, "--type", "resize")
    seqctl("queues", "resume", "default")
    lite.send("another", 1)
    assert "waiting" not in drain(spawn, "--type", "resize")
