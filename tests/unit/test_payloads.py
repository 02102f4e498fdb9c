"""A payload arrives as it was given, or by a documented conversion, or is refused."""

import enum
from collections import OrderedDict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

import attrs
import msgspec
import pytest
from pydantic import AliasChoices, BaseModel, Field, HttpUrl, RootModel, field_validator, model_validator

from seqctl import App, Job
from seqctl.errors import InvalidInputError
from seqctl.testing import Harness

ID = UUID(int=0xABC)


class Text(str):
    def __str__(self):
        return "something else"


class Count(int): ...


class Ratio(float): ...


class Colour(enum.Enum):
    RED = "red"
    RAW = b"red"


class Point(NamedTuple):
    x: int
    y: int = 0


@dataclass
class Price:
    cents: int

    def __post_init__(self):
        self.cents *= 100


@dataclass
class Email:
    address: str

    def __post_init__(self):
        self.address = self.address.lower()


@dataclass
class Refund:
    order: int
    dry_run: bool = False
    at: datetime | None = None
    amount: float = 0
    tags: set[str] = field(default_factory=set)
    parts: list["Refund"] = field(default_factory=list)


@dataclass
class UrgentRefund(Refund):
    reason: str = "late"


@dataclass
class File:
    name: str
    body: bytes = b""
    pages: dict[int, str] = field(default_factory=dict)
    extra: Any = None


@attrs.define
class Account:
    _balance: int = 0


class Row(TypedDict):
    id: UUID


class Event(msgspec.Struct, tag=True, rename="camel", omit_defaults=True):
    user_id: int
    tries: int = 0


class Hook(BaseModel):
    url: HttpUrl | None = None
    hook_id: int = Field(0, validation_alias=AliasChoices("hook_id", "id"))
    cents: int = 0

    @field_validator("cents")
    @classmethod
    def to_cents(cls, value):
        return value * 100


@pytest.fixture
def harness():
    with Harness(App()) as harness:
        yield harness


def handle(harness, kind=Any):
    """Register a handler of this payload type, and return the list of what it gets."""
    seen = []

    @harness.app.job("work")
    def work(job: Job[kind]):
        seen.append(job.payload)

    return seen


@pytest.mark.parametrize(
    ("kind", "given", "arrives"),
    [
        (Any, {Text("k"): [Text("a"), Count(2), Ratio(0.5)]}, {"k": ["a", 2, 0.5]}),
        (Any, [date(2026, 1, 31), timedelta(seconds=90), Decimal("19.90")], ["2026-01-31", "PT90S", "19.90"]),
        (Any, OrderedDict(a=(ID, Colour.RED), b={1}, c=Point(1)), {"a": [str(ID), "red"], "b": [1], "c": [1, 0]}),
        (Any, Email("A@b"), {"address": "a@b"}),
        (Email, Email("A@b"), Email("a@b")),
        (list[Text], ["a"], ["a"]),
        (File, File("a", b"\xff", {1: "x"}), File("a", b"\xff", {1: "x"})),
        (Refund, {"amount": 2, "order": 1}, Refund(1, amount=2.0)),
        (Refund, {"order": 1, "tags": ["b", "a"]}, Refund(1, tags={"a", "b"})),
        (Refund, {"order": 1, "parts": [{"order": 2}]}, Refund(1, parts=[Refund(2)])),
        (Refund, {"order": 1, "at": "2026-01-31T00:00:00+00:00"}, Refund(1, at=datetime(2026, 1, 31, tzinfo=UTC))),
        (Row, {"id": str(ID).upper()}, {"id": ID}),
        (Point, [1], Point(1, 0)),
        (dict[int, Point], {"1": [2]}, {1: Point(2, 0)}),
        (Event, {"type": "Event", "userId": 1, "tries": 0}, Event(1)),
        (Hook, {"id": "7", "url": "https://example.com"}, Hook(hook_id=7, url="https://example.com/")),
        (RootModel[list[int]], [1], RootModel[list[int]]([1])),
    ],
)  # fmt: skip
def test_what_is_accepted_arrives_as_documented(harness, kind, given, arrives):
    seen = handle(harness, kind)
    harness.app.enqueue("work", given)
    harness.drain()
    assert seen == [arrives]


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"abc", "base64"),
        ({"a": [{"b": bytearray(b"abc")}]}, "base64"),
        ([Colour.RAW], "base64"),
        (File(b"abc"), "base64"),
        (File("a", extra=b"abc"), "base64"),
        ({1: "a", "1": "b"}, "one value would be lost"),
        ({"a": {7: "a"}}, "key of type int"),
        ({date(2026, 1, 31): 1}, "key of type date"),
        (Account(5), "_balance would be lost"),
        ([Ratio("nan")], "NaN"),
        (Refund(1, amount=float("inf")), "Infinity"),
        (Price(5), r"Price alters it: `\$.cents`"),
        ({"prices": [Price(5)]}, "Price alters it"),
    ],
)
def test_what_json_would_change_is_refused_by_every_producer(harness, payload, cause):
    app = harness.app
    seen = handle(harness)
    for produce in (app.enqueue, app.send):
        with pytest.raises(InvalidInputError, match=cause):
            produce("work", payload)
    for produce in (app.enqueue_many, app.send_many):
        with pytest.raises(InvalidInputError, match=f"Payload 601: .*(?:{cause})"):
            produce("work", [{"fine": 1}] * 600 + [payload])
    harness.drain()
    assert seen == []


@pytest.mark.parametrize(
    ("kind", "payload", "cause"),
    [
        (Refund, {"order": 1, "dryrun": True}, r"no field 'dryrun'.*Did you mean 'dry_run'\?$"),
        (Refund, {"order": 1, "parts": [{"order": 2, "x": 1}]}, r"`\$.parts\[0\]` has no field 'x'"),
        (Refund, UrgentRefund(1), "no field 'reason'"),
        (Refund, {"order": 1, "amount": 2**53 + 1}, r"`\$.amount` would reach the handler changed"),
        (Refund, {"order": 1, "tags": ["a", "a"]}, "changed"),
        (Price, {"cents": 5}, "changed"),
        (Row, {"id": ID, "name": "x"}, "no field 'name'"),
        (Event, {"userId": 1, "user_id": 2}, "no field 'user_id'"),
        (Hook, {"ulr": "https://example.com"}, "no field 'ulr'"),
        (Hook, {"cents": 5}, "changed"),
        (Any, File("a", b"abc"), "base64"),
    ],
)
def test_what_the_handlers_type_would_change_is_refused(harness, kind, payload, cause):
    handle(harness, kind)
    with pytest.raises(InvalidInputError, match=cause):
        harness.app.enqueue("work", payload)


def test_a_stored_payload_with_an_unknown_key_still_runs(harness):
    harness.app.enqueue("work", {"order": 1, "added_later": True})
    seen = handle(harness, Refund)
    harness.drain()
    assert seen == [Refund(1)]


def test_a_model_that_holds_a_null_is_rebuilt_once_at_enqueue(harness):
    built = []

    class Note(BaseModel):
        text: str | None = None

        @model_validator(mode="after")
        def count(self):
            built.append(self)
            return self

    handle(harness, Note)
    harness.app.enqueue("work", Note())
    assert len(built) == 2  # by this test, and by the check
