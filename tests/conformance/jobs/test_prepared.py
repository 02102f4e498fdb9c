"""An enqueue in the caller's transaction is prepared once, and must still act as any other does."""

from contextlib import closing
from dataclasses import dataclass
from enum import Enum

import psycopg
import pytest

from seqctl import App, InvalidInputError, Job, Message
from seqctl.records import Scope


@dataclass
class Invoice:
    number: int


@pytest.fixture
def app(postgres_dsn):
    with closing(App(postgres_dsn)) as app:
        app.stores.prepare()
        yield app


@pytest.fixture
def conn(app, postgres_dsn):
    with psycopg.connect(postgres_dsn, autocommit=True) as conn:
        yield conn


def stored(app):
    return [job.as_json() for page in app.stores.jobs.scan(Scope()) for job in page]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"queue": "q", "priority": -3, "requires_network": False},
        {"delay_ms": 60_000, "ttl_ms": 90_000, "max_attempts": 2},
        {"delays_ms": [5, 6]},
        {"order_key": "k"},
    ],
)
def test_it_stores_what_our_own_connection_would(app, conn, options):
    payloads = [{"n": 1}, "it's", None]
    ids = [app.enqueue("t", payload, conn=given, **options) for given in (conn, None) for payload in payloads]
    jobs = stored(app)
    assert [job.pop("id") for job in jobs] == ids
    assert len({job["created_at"] for job in jobs}) > 1
    for job in jobs:
        job["run_at"], job["expires_at"] = job["run_at"] > job.pop("created_at"), bool(job["expires_at"])
    assert jobs[:3] == jobs[3:] and [job["payload"] for job in jobs[:3]] == payloads


def test_a_wrong_value_is_not_taken_for_an_equal_one_that_was_right(app, conn):
    app.enqueue("t", conn=conn, priority=1), app.send("q", conn=conn, delay_ms=1)
    for call in (
        lambda: app.enqueue("t", conn=conn, priority=True),
        lambda: app.enqueue(["t"], conn=conn),
        lambda: app.send("q", conn=conn, delay_ms=True),
        lambda: app.send(["q"], conn=conn),
    ):
        with pytest.raises(InvalidInputError):
            call()


def test_what_is_registered_after_the_first_call_applies_to_the_next(app, conn):
    app.enqueue("t", {"numbre": 1}, conn=conn), app.send("q", {"numbre": 1}, conn=conn)

    @app.job("t", queue="mail")
    def handle(job: Job[Invoice]):
        pass

    @app.consumer("q")
    def consume(message: Message[Invoice]):
        pass

    for put, name in ((app.enqueue, "t"), (app.send, "q")):
        with pytest.raises(InvalidInputError, match="does not fit"):
            put(name, {"numbre": 2}, conn=conn)
    app.enqueue("t", Invoice(3), conn=conn)
    heard = []
    app.on("enqueued")(lambda event: heard.append(event.job.id))
    id = app.enqueue("t", Invoice(4), conn=conn)
    assert heard == [id]
    assert [job["queue"] for job in stored(app)] == ["default", "mail", "mail"]


class Name(str, Enum):  # noqa: UP042 - unlike a StrEnum's, its str() is not its value
    MAIL = "mail"


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_name_may_be_a_member_of_an_enum(app, conn, in_transaction):
    seen, given = [], {"conn": conn if in_transaction else None}
    app.job(Name.MAIL, queue=Name.MAIL)(lambda job: seen.append((job.type, job.queue, job.order_key)))
    app.consumer(Name.MAIL)(lambda message: seen.append(message.queue))
    app.enqueue(Name.MAIL, **given), app.enqueue(Name.MAIL, order_key=Name.MAIL, **given)
    app.send(Name.MAIL, **given)
    app.run(burst=True)
    assert set(seen) == {("mail", "mail", None), ("mail", "mail", "mail"), "mail"}
