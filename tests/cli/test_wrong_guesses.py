"""A near miss leads to the right command, and never looks like success."""

import re

import pytest
import typer

from seqctl.cli.main import root
from seqctl.errors import InvalidInputError
from seqctl.worker.log import Log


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


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_pausing_a_type_or_a_schedule_is_refused_with_a_command_that_works(seqctl, lite, force):
    lite.job("charge", queue="billing")(print)
    lite.schedule("tidy", every_ms=60_000)(print)
    lite.run(burst=True, log=Log())
    assert "is a schedule" in seqctl("queues", "pause", "tidy", *force, code=2).err
    advice = seqctl("queues", "pause", "charge", *force, code=2).err.rpartition(": seqctl ")[2]
    assert "paused" not in seqctl("status").out
    seqctl(*advice.split())
    id = lite.enqueue("charge")
    lite.run(burst=True, log=Log())
    assert seqctl("jobs", "show", id, "--json").json["state"] == "pending"


def test_an_option_that_only_ends_like_another_is_not_taken_for_it(lite):
    with pytest.raises(InvalidInputError, match=r"'rate_key'\. Known"):
        lite.enqueue("t", rate_key="acme")
    with pytest.raises(InvalidInputError, match="Did you mean 'ttl_ms'"):
        lite.enqueue("t", ttl=5)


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
