"""A receiver may have seen the Idempotency-Key that 0.1.0 sent, so an upgrade must not change it."""

import json
import threading
from hashlib import blake2s
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from seqctl import App
from seqctl.testing import Harness
from tests.formats.contents import FROZEN_AT
from tests.formats.frozen import V1, load


@pytest.fixture
def received():
    """The (key, body) of each request that the handlers in seqctl.toml make."""
    requests = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(
                (self.headers["Idempotency-Key"], self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        Path("url").write_text(f"http://127.0.0.1:{server.server_port}/")
        yield requests
        server.shutdown()


def deliver(store, table, prepare=lambda app: None):
    Path("seqctl.toml").write_text(f'[{table}]\nhttp = "{Path("url").read_text()}"')
    with Harness(App(), **store) as harness:
        harness.clock.advance((FROZEN_AT - harness.clock()) / 1000)
        prepare(harness.app)
        harness.drain()


@pytest.mark.parametrize("name", ["postgres", "redis", "sqlite"])
def test_old_messages_keep_their_keys_and_new_ones_name_the_store(request, name, received):
    def prepare(app):
        app.stores.resume("mail")
        app.send("mail", "new")
        store_ids.append(app.driver.identity().id)

    store_ids = []
    deliver(load(request, V1, name), "queues.mail", prepare)
    ids = {json.dumps(m["payload"], sort_keys=True): m["id"] for m in frozen(name)["messages"]}
    assert len(received) == len(ids) + 1
    for key, body in received:
        if body == b'"new"':
            assert key.startswith(f"{store_ids[0]}-message-")
        else:
            id = ids[json.dumps(json.loads(body), sort_keys=True)]
            assert key == f"message-{id}-{blake2s(b'mail' + body, digest_size=8).hexdigest()}"


def frozen(name):
    return json.loads((V1 / f"{name}.contents.json").read_text())


def test_old_jobs_keep_their_ids_as_keys_and_others_differ_by_store_and_payload(request, received):
    def prepare(app):
        assert app.stores.jobs.edit({1: b'"edited"', 6: b'"edited too"'}) == 2
        assert app.retry("1") and app.retry("6")
        assert app.enqueue("task", "new") == "7"

    for name in ("postgres", "sqlite"):
        deliver(load(request, V1, name), "types.task", prepare)
    changed = [key for key, body in received if body in (b'"edited"', b'"edited too"', b'"new"')]
    assert sorted(key for key, _ in received if key not in changed) == ["3", "3", "4", "4", "5", "5"]
    assert len(set(changed)) == 6
    stores, ids, digests = map(set, zip(*(key.split("-") for key in changed), strict=True))
    assert (len(stores), ids, len(digests)) == (2, {"1", "6", "7"}, 3)
