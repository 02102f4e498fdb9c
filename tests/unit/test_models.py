from typing import Any

import pytest
from pydantic import BaseModel, Field, HttpUrl, SecretStr

from seqctl import App, Job
from seqctl.errors import InvalidInputError
from seqctl.testing import Harness


class Order(BaseModel):
    order_id: int = Field(alias="orderId")
    hook: HttpUrl | None = None
    total: float = 0
    token: SecretStr | None = None
    extra: Any = None
    dry_run: bool = Field(False, exclude=True)


@pytest.fixture
def harness():
    with Harness(App()) as harness:
        yield harness


def test_a_pydantic_model_arrives_as_it_was_sent(harness):
    seen = []

    @harness.app.job("ship")
    def ship(job: Job[Order]):
        seen.append(job.payload)

    order = Order(orderId=7, hook="https://example.com/x")
    ship.enqueue(order)
    harness.app.enqueue("ship", {"orderId": 8})
    harness.run()
    assert seen == [order, Order(orderId=8)]


def test_a_payload_that_does_not_fit_a_model_is_not_quoted(harness):
    @harness.app.job("ship")
    def ship(job: Job[Order]): ...

    with pytest.raises(InvalidInputError, match=r"valid integer.*orderId") as refusal:
        ship.enqueue({"orderId": "private"})
    assert "private" not in str(refusal.value)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (Order(orderId=1, token="hunter22"), "would reach its handler changed"),
        (Order(orderId=1, total=float("nan")), "total"),
        (Order(orderId=1, extra=nested(70)), "64 levels"),
        (Order(orderId=1, dry_run=True), "would reach its handler changed"),
        (Order(orderId=1, extra=Order(orderId=2)), "would reach its handler changed"),
        (object(), "a dataclass"),
    ],
)
def test_what_json_would_damage_is_refused(harness, payload, cause):
    with pytest.raises(InvalidInputError, match=cause):
        harness.app.enqueue("ship", payload)
