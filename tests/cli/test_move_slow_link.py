"""A move allows for the difference between two stores' clocks, and must not take a slow network for one."""

from contextlib import closing

import pytest

from seqctl import App
from seqctl.admin.move import Move
from tests.support.proxy import Proxy
from tests.support.servers import Redis


@pytest.mark.parametrize("slow_end", ["source", "target"])
def test_a_message_keeps_its_due_time_over_a_slow_link(slow_end, tmp_path):
    with (
        Redis() as server,
        Proxy(server.port) as proxy,
        closing(App(backend="redis", redis_dsn=proxy.route(server.dsn))) as far,
        closing(App(db_dsn=f"sqlite:///{tmp_path / 'near.db'}")) as near,
    ):
        near.stores.prepare()
        source, target = (far, near) if slow_end == "source" else (near, far)
        source.send("mail", {}, delay_ms=60_000)
        due = source.driver.heads(["mail"])[1]["mail"]
        move = Move(source.stores, target.stores)
        proxy.delay_ms = 80
        assert sum(move.run()) == 1
        assert target.driver.heads(["mail"])[1]["mail"] == pytest.approx(due, abs=5000)  # microseconds
