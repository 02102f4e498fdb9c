"""The library's front door: bad input, annotations, the test kit and static types."""

from __future__ import annotations

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

import pytest

import seqctl
from seqctl import App, InvalidInputError, Job, Rate
from seqctl.testing import Harness


@dataclass
class Invoice:
    number: int


InvoiceJob = Job[Invoice]


@pytest.fixture
def app():
    return App(backend="memory")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prority": 1}, "Did you mean 'priority'"),
        ({"delay": 5}, "Did you mean 'delay_ms'"),
        ({"concurrency": 1}, "Unknown option"),
        ({"delay_ms": -1}, "delay_ms must be"),
        ({"delay_ms": float("nan")}, "delay_ms must be"),
        ({"ttl_ms": 0}, "ttl_ms must be"),
        ({"max_attempts": 0}, "max_attempts must be"),
        ({"priority": 2**31}, "priority must be"),
        ({"priority": True}, "priority must be"),
        ({"order_key": "k" * 256}, "255 characters.*not 256 characters"),
        ({"order_key": ""}, "not empty"),
        ({"order_key": "a\0"}, "without NUL"),
        ({"dedupe_key": "\ud800"}, "dedupe_key must be"),
        ({"order_key": lambda payload: None}, "order_key must be"),
        ({"queue": "q" * 33}, "32 characters"),
    ],
)
def test_a_bad_enqueue_is_refused_and_stores_nothing(app, options, message):
    with Harness(app) as harness:
        with pytest.raises(InvalidInputError, match=message):
            app.enqueue("t", **options)
        assert harness.jobs() == []


def generator(job):
    yield


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda app: app.job("t", concurrency=0), "concurrency of job type 't' must be"),
        (lambda app: app.job("t", timeout_ms=-5), "timeout_ms"),
        (lambda app: app.job("t", rate=Rate(0, 1000)), "above zero"),
        (lambda app: app.job("t", rate="10/s"), r"Rate\(max=10"),
        (lambda app: app.job("t", max_atempts=1), "Did you mean 'max_attempts'"),
        (lambda app: app.job(generator), "needs a name"),
        (lambda app: app.on(generator), "needs a name"),
        (lambda app: app.schedule(generator), "needs a name"),
        (lambda app: app.job("t")(generator), "generator"),
        (lambda app: app.job("t")(lambda: None), "takes one argument"),
        (lambda app: app.on("failed")(lambda job, error: None), "takes one argument"),
        (lambda app: app.on("complete")(print), "Did you mean 'completed'"),
        (lambda app: [app.job("t")(print) for _ in range(2)], "declared twice"),
        (lambda app: app.schedule("s")(print), "every_ms or cron"),
        (lambda app: app.enqueue_many("t", {"n": 1}), "list of payloads"),
        (lambda app: app.enqueue_many("t", [1, 2], dedupe_key="d"), "singly"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(app, declare, message):
    with pytest.raises(InvalidInputError, match=message):
        declare(app)


def test_an_app_needs_no_store_until_it_is_used_and_then_makes_none():
    app = App()
    app.job("t")(print)
    app.consumer("q")(print)
    with pytest.raises(InvalidInputError, match="No store is set"):
        app.enqueue("t")
    assert not list(Path().iterdir())


def test_numbers_and_uuids_are_keys(app):
    with Harness(app) as harness:
        app.enqueue("t", order_key=7, dedupe_key=UUID(int=1))
        assert [(job["order_key"], job["dedupe_key"]) for job in harness.jobs()] == [("7", str(UUID(int=1)))]


@pytest.mark.parametrize("annotation", ["Job[Invoice]", "InvoiceJob", "seqctl.Job[Invoice]", Job["Invoice"]])
def test_each_way_to_write_the_annotation_checks_the_payload(app, annotation):
    seen = []

    def handler(job):
        seen.append(job.payload)

    handler.__annotations__["job"] = annotation
    app.job("t")(handler)
    app.enqueue("t", {"number": 7})
    app.run(drain=True)
    assert seen == [Invoice(7)]


def test_an_annotation_that_cannot_be_resolved_is_named(app):
    @dataclass
    class Local:
        number: int

    @app.job("t")
    def handler(job: Job[Local]):
        pass

    with pytest.raises(InvalidInputError, match="top level"):
        handler.enqueue(Local(1))


def test_the_harness_needs_no_store_and_gives_the_app_its_own_back(sqlite_dsn):
    app = App(sqlite_dsn)
    app.job("t")(lambda job: job.payload and app.enqueue("t", job.payload - 1, delay_ms=86_400_000))
    with Harness(app) as harness:
        app.enqueue("t", 2)
        assert harness.drain() == 2 * 86_400_000 and harness.jobs() == []
    assert app.settings.db_dsn == sqlite_dsn and not list(Path().glob("*.db"))


TYPED = """
from datetime import timedelta
from dataclasses import dataclass
from typing import Any, assert_type
from seqctl import *

app = App()

@dataclass
class Invoice:
    number: int

@app.job("invoice", rate=Rate(max=1, per_ms=1000))
def invoice(job: Job[Invoice]) -> None:
    assert_type(job.payload.number, int)
    assert_type(job.attempt, int)
    job.signal.wait(1)
    raise RetryAfterError(parse_retry_after("1"))

@app.job("bare")
async def bare(job: Job) -> object:
    assert_type(job.payload, Any)
    return job.detach("outside")

@app.consumer("mail")
def mail(message: Message) -> None:
    assert_type(message.read_count, int)

@app.on("failed")
def failed(event: Event) -> None:
    assert_type(event.job.type, str)

assert_type(invoice.enqueue(Invoice(1), priority=1), str)
assert_type(app.job("untyped")(lambda job: None).enqueue({"any": "thing"}), str)
bare.enqueue({"any": "thing"})
invoice.enqueue({"number": 1})  # type: ignore[arg-type]
invoice.enqueue_many([1])  # type: ignore[list-item]
invoice.enqueue_many([Invoice(1)], order_key=lambda invoice: invoice.number, delay_ms=timedelta(seconds=1))
invoice.enqueue(Invoice(1), dealy_ms=5)  # type: ignore[call-arg]
app.enqueue("invoice", priority="high")  # type: ignore[arg-type]
app.job("misspelt", max_attemps=3)  # type: ignore[call-arg]
app.consumer("wrong", jitter="no")  # type: ignore[arg-type]
app.schedule_job("nightly", "invoice", every=5)  # type: ignore[call-arg]
app.run(grace_ms="soon")  # type: ignore[arg-type]
"""


def test_a_typed_program_passes_mypy_and_a_wrong_payload_or_option_does_not():
    Path("program.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    environment = os.environ | {"MYPYPATH": str(Path(seqctl.__file__).parent.parent)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_public_name_loads():
    assert all(getattr(seqctl, name).__name__ == name for name in seqctl.__all__)
