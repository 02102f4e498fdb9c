"""A URL as the handler, by `--http` and by seqctl.toml."""

import json
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.process.rig import any_store, both_kinds
from tests.support.servers.base import HOST, reserve_port
from tests.support.waiting import wait_for
from tests.support.workers import is_running


class Request(NamedTuple):
    path: str
    headers: dict
    payload: dict
    client_port: int


class Reply(BaseHTTPRequestHandler):
    """Answers as the payload asks."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(Request(self.path, dict(self.headers), payload, self.client_address[1]))
        status, action = payload.get("status", 200), payload.get("do")
        if "accepts" in payload and self.headers["Authorization"] != f"Bearer {payload['accepts']}":
            status = 401
        self.close_connection = action in ("hang up", "say nothing", "stall", "flood")
        if action == "say nothing":
            self.server.closing.wait()
        if action in ("hang up", "say nothing"):
            return
        body = f"you sent {self.headers['Authorization']}".encode() * (status != 204)
        self.send_response(status)
        for name, value in payload.get("headers", {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(10**12 if self.close_connection else len(body)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)
            while action == "flood":
                self.wfile.write(b"x" * 65536)
        if action == "stall":
            self.server.closing.wait()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__((HOST, 0), Reply)
        self.requests, self.closing = [], threading.Event()
        self.url = f"http://{HOST}:{self.server_port}/hook"

    def count(self, name):
        return sum(request.payload["name"] == name for request in self.requests)


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def drain(rig, url, *flags):
    return rig.drain("--http", url, *rig.target, *flags, app=False)


@both_kinds
@pytest.mark.parametrize("given", ["flag", "file"])
def test_payloads_are_posted_to_the_configured_url_with_a_key_over_one_connection(rig, receiver, given):
    payloads = [{"name": f"é{number}", "url": f"{receiver.url}/other"} for number in range(5)]
    ids = rig.put_all(payloads)
    rig.configure(**{"http": receiver.url} if given == "file" else {})
    rig.drain(*["--http", receiver.url, *rig.target] * (given == "flag"), "--concurrency", 1, app=False)
    sent = {request.headers["Idempotency-Key"]: request.payload for request in receiver.requests}
    if not rig.jobs:  # a message's key ends with a digest of its content
        assert len({key.rpartition("-")[2] for key in sent}) == len(payloads)
        sent = {key.rpartition("-")[0]: payload for key, payload in sent.items()}
    assert sent == {id if rig.jobs else f"message-{id}": p for id, p in zip(ids, payloads, strict=True)}
    assert {(r.path, r.headers["Content-Type"]) for r in receiver.requests} == {("/hook", "application/json")}
    assert len({request.client_port for request in receiver.requests}) == 1
    assert rig.left() == []


@both_kinds
def test_each_status_is_done_retried_or_given_up(rig, receiver):
    done, retried = (200, 201, 202, 204), (301, 302, 307, 308, 408, 429, 500, 502, 503, 504)
    final = (400, 401, 403, 404, 405, 409, 410, 422)
    rig.configure(tries=3)
    for status in (*done, *retried, *final):
        rig.put(status, status=status, headers={"Location": f"{receiver.url}/moved"})
    rig.put("network", "hang up")
    drain(rig, receiver.url)
    expected = dict.fromkeys(done + final, 1) | dict.fromkeys((*retried, "network"), 3)
    assert {name: receiver.count(name) for name in expected} == expected
    reasons = {name: reason.split("\n")[0].partition(":")[0] for name, reason in rig.reasons().items()}
    assert reasons == {status: f"HTTP {status}" for status in retried + final} | {"network": "Network error"}
    assert {request.path for request in receiver.requests} == {"/hook"}
    retries = [request.headers for request in receiver.requests if request.payload["name"] == 500]
    assert len({headers["Idempotency-Key"] for headers in retries}) == 1
    assert [headers["Seqctl-Attempt"] for headers in retries] == ["1", "2", "3"]


@both_kinds
def test_retry_after_sets_the_wait(rig, receiver):
    rig.configure(base_delay_ms=500_000, max_delay_ms=500_000, jitter=False)
    cases = {
        (429, "7200"): 7200,
        (503, "120"): 120,
        (429, formatdate(time.time() + 86_400, usegmt=True)): pytest.approx(86_400, abs=120),
        (429, "soon"): 500,
        (429, "9" * 5000): pytest.approx(10 * 365 * 86_400, rel=0.01),
    }
    waits = {
        rig.put("n", status=status, headers={"Retry-After": value}): wait_s
        for (status, value), wait_s in cases.items()
    }
    worker = rig.start("--http", receiver.url, *rig.target, "--burst", app=False)
    assert worker.wait() == 0
    assert {entry["id"]: entry["delay_ms"] / 1000 for entry in worker.logged("retry")} == waits


@both_kinds
def test_a_conflict_is_success_when_the_receiver_honours_the_key(rig, receiver):
    rig.configure(idempotent=True)
    rig.put("again", status=409)
    drain(rig, receiver.url)
    assert (receiver.count("again"), rig.given_up()) == (1, [])


@both_kinds
def test_a_401_refreshes_the_token_once_for_everyone_and_the_token_is_never_shown(rig, receiver):
    rig.configure(token_command="echo >> calls; echo s3c$(( $(wc -l < calls) ))", http=receiver.url)
    names = rig.put_quick(3, accepts="s3c2")
    worker = rig.start(app=False)
    rig.await_empty()
    assert [receiver.count(name) for name in names] == [2, 2, 2]
    assert (len(Path("calls").read_text()), rig.given_up()) == (2, [])

    rig.put("locked out", accepts="nothing")
    rig.await_empty()
    assert (receiver.count("locked out"), len(Path("calls").read_text())) == (2, 3)
    assert rig.reasons() == {"locked out": "HTTP 401\nyou sent Bearer ***"}
    assert "s3c" not in worker.output


@any_store
def test_a_token_command_that_fails_is_retried_and_one_that_hangs_is_killed(rig, receiver):
    command = "if [ -e failed ]; then sleep 600 & echo $! > pid; wait; else touch failed; exit 4; fi"
    rig.configure(token_command=command, tries=2, timeout_ms=1500)
    rig.put("unsent")
    worker = drain(rig, receiver.url)
    assert "gave exit 4" in worker.logged("retry")[0]["error"]
    assert "timed out" in rig.reasons()["unsent"]
    wait_for(lambda: not is_running(int(Path("pid").read_text())))
    assert receiver.requests == []


@any_store
def test_the_status_decides_when_the_body_is_endless_or_stalls_and_silence_times_out(rig, receiver):
    rig.configure(tries=1, timeout_ms=2500)
    rig.put("endless", "flood")
    rig.put("endless error", "flood", status=500)
    rig.put("stalled", "stall")
    rig.put("silent", "say nothing")
    drain(rig, receiver.url, "--concurrency", 4)
    reasons = rig.reasons()
    assert reasons.keys() == {"endless error", "silent"}
    assert reasons["endless error"].startswith("HTTP 500")
    assert len(reasons["endless error"]) < 400
    assert "timed out" in reasons["silent"]


@any_store
def test_a_receiver_that_is_down_is_retried_and_its_urls_secrets_are_not_shown(rig):
    rig.configure(tries=2)
    rig.put("unheard")
    holder, port = reserve_port()
    with holder:
        worker = drain(rig, f"http://me:xyzzy1@{HOST}:{port}/xyzzy2?key=xyzzy3")
    [record] = rig.given_up()
    assert (record.attempts, record.error.partition(":")[0]) == (2, "Network error")
    assert "xyzzy" not in worker.output + str(record.as_json())


@any_store
@pytest.mark.parametrize("url", ["localhost/hook", f"http://me:xyzzy@{HOST}:port/"])
def test_a_bad_url_is_refused_without_being_quoted(rig, url):
    worker = rig.start("--http", url, *rig.target, app=False)
    assert worker.wait() == 2
    assert "starts with http://" in worker.output
    assert "xyzzy" not in worker.output
