"""A URL as the handler, by `--http` and by seqctl.toml."""

import gzip
import json
import threading
import time
import zlib
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pytest

from tests.conformance.jobs.stepping import sql
from tests.process.rig import any_store, both_kinds, every_store
from tests.support.servers.base import HOST, reserve_port
from tests.support.waiting import wait_for
from tests.support.workers import is_running


def raw(status, *headers, body=b""):
    head = [f"HTTP/1.1 {status} X", *headers, f"Content-Length: {len(body)}", "", ""]
    return "\r\n".join(head).encode("latin-1") + body


SUCCESSES = {
    "long header": raw(200, "Content-Security-Policy: " + "a" * 100_000),
    "many headers": raw(200, *(f"Set-Cookie: c{number}=1" for number in range(500))),
    "early hints": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + raw(200),
    "not gzip": raw(200, "Content-Encoding: gzip", body=b"ok"),
    "accent in a header": raw(200, "X-Name: caf\xe9"),
    "folded header": raw(200, "X-Long: a", " b"),
    "repeated header": raw(
        200, "Content-Type: text/plain", "Content-Type: text/html", "Server: a", "Server: b"
    ),
    "bare newlines": b"HTTP/1.0 200 OK\nServer: old\n\nok",
    "no reason": b"HTTP/1.1 200\r\nContent-Length: 0\r\n\r\n",
    "repeated length": raw(200, "Content-Length: 2", body=b"ok"),
    "length and chunks": raw(200, "Transfer-Encoding: chunked", body=b"2\r\nok\r\n0\r\n\r\n"),
    "body after 204": raw(204, body=b"ok"),
    "body past its length": raw(200, body=b"ok") + b"and more",
    "space in a name": raw(200, "X Powered By: php"),
    "broken chunks": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nok\r\n",
}
SAID = "numéro manquant"
PAGE = f"<!DOCTYPE html><style>{'p {color: red}' * 99}</style><h1>num&eacute;ro</h1>\n<p>manquant</p>"
FAILURES = {
    "gzip": (raw(400, "Content-Encoding: gzip", body=gzip.compress(SAID.encode())), SAID),
    "deflate": (raw(400, "Content-Encoding: deflate", body=zlib.compress(SAID.encode())), SAID),
    "bare deflate": (
        raw(400, "Content-Encoding: deflate", body=zlib.compress(SAID.encode(), wbits=-15)),
        SAID,
    ),
    "bomb": (raw(400, "Content-Encoding: gzip", body=gzip.compress(b"a" * 10**7)), "a" * 300),
    "brotli": (raw(400, "Content-Encoding: br", body=b"\x0b\x01\x80"), "(a body compressed with br)"),
    "malformed": (b"HTTP/1.1 100 Continue\r\n\r\n" + raw(400, "X Y: z", body=SAID.encode()), SAID),
    "latin": (raw(400, body=SAID.encode("latin-1")), SAID),
    "utf-16": (raw(400, body=SAID.encode("utf-16")), SAID),
    "koi8": (raw(400, "Content-Type: text/plain; charset=koi8-r", body="нет".encode("koi8-r")), "нет"),
    "unknown charset": (raw(400, "Content-Type: text/plain; charset=none", body=SAID.encode()), SAID),
    "page": (raw(400, "Content-Type: text/html", body=PAGE.encode()), SAID),
    "image": (raw(400, "Content-Type: image/png", body=b"\x89PNG\0\0"), "(a binary body of type image/png)"),
}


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
        if payload.get("do") in ("succeed", "fail", "quote the url"):
            self.close_connection = True
            name, quoted = payload["name"], f"Cannot POST {self.path} ({unquote(self.path)})".encode()
            self.wfile.write(SUCCESSES.get(name) or FAILURES.get(name, [raw(404, body=quoted)])[0])
            return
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

    def do_CONNECT(self):
        self.server.requests.append(Request(self.path, dict(self.headers), {}, self.client_address[1]))
        self.send_error(403)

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


def drain(rig, url, *flags, env=None):
    return rig.drain("--http", url, *rig.target, *flags, app=False, env=env)


@both_kinds
@pytest.mark.parametrize("given", ["flag", "file"])
def test_payloads_are_posted_to_the_configured_url_with_a_key_over_one_connection(rig, receiver, given):
    payloads = [{"name": f"é{number}", "url": f"{receiver.url}/other"} for number in range(5)]
    ids = rig.put_all(payloads)
    rig.configure(**{"http": receiver.url} if given == "file" else {})
    rig.drain(*["--http", receiver.url, *rig.target] * (given == "flag"), "--concurrency", 1, app=False)
    sent = {request.headers["Idempotency-Key"]: request.payload for request in receiver.requests}
    assert len({key.partition("-")[0] for key in sent}) == 1  # a key starts with the store's id
    # It ends with a digest of the payload.
    assert len({key.rpartition("-")[2] for key in sent}) == len(payloads)
    assert {key.split("-")[-2]: payload for key, payload in sent.items()} == dict(
        zip(ids, payloads, strict=True)
    )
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


@any_store
@pytest.mark.parametrize(("conflict", "headers"), [({"conflict": "retry"}, {}), ({}, {"Retry-After": "0"})])
def test_a_conflict_that_means_still_running_is_retried(rig, receiver, conflict, headers):
    rig.configure(idempotent=True, tries=2, **conflict)
    rig.put("running", status=409, headers=headers)
    drain(rig, receiver.url)
    assert receiver.count("running") == 2
    assert rig.reasons()["running"].startswith("HTTP 409")


@any_store
def test_an_unusual_success_is_posted_once(rig, receiver):
    rig.configure(tries=1)
    for name in SUCCESSES:
        rig.put(name, "succeed")
    drain(rig, receiver.url, "--concurrency", len(SUCCESSES))
    assert rig.reasons() == {}
    assert {name: receiver.count(name) for name in SUCCESSES} == dict.fromkeys(SUCCESSES, 1)


@any_store
def test_the_body_of_a_failure_is_stored_as_readable_text(rig, receiver):
    for name in FAILURES:
        rig.put(name, "fail")
    drain(rig, receiver.url, "--concurrency", len(FAILURES))
    assert rig.reasons() == {name: f"HTTP 400\n{text}" for name, (_, text) in FAILURES.items()}


@any_store
def test_the_url_is_sent_as_it_was_typed(rig, receiver):
    rig.put("signed")
    typed = "/a%2Fb/../%7e%3a//c?next=%2Fx%3Fy%3d&sum=1+2%2B&list[]=&flag"
    drain(rig, f"{receiver.url}{typed}&name=é e#fragment")
    assert [request.path for request in receiver.requests] == [f"/hook{typed}&name=%C3%A9%20e"]


@any_store
def test_secrets_in_the_url_are_masked_when_the_reply_quotes_it(rig, receiver):
    rig.put("lost", "quote the url")
    drain(rig, f"{receiver.url}/services/Xyzzy1aaaa?k=xyzzy2&s=xyzzy3%2Bx%3D&format=json")
    shown = "/hook/services/***?k=***&s=***&format=json"
    assert rig.reasons() == {"lost": f"HTTP 404\nCannot POST {shown} ({shown})"}


@any_store
def test_the_proxy_variables_are_obeyed(rig, receiver):
    """The receiver plays the proxy, which is sent whole URLs."""
    rig.configure(tries=1)
    proxy = f"me:xyzzy@{HOST}:{receiver.server_port}"
    holder, port = reserve_port()
    with holder:
        rig.put("proxied")
        drain(rig, f"http://{HOST}:{port}/a%2Fb", env={"HTTP_PROXY": proxy})
        rig.put("tunnelled")
        worker = drain(rig, f"https://{HOST}:{port}/", env={"https_proxy": f"http://{proxy}"})
    rig.put("direct")
    drain(rig, receiver.url, env={"HTTP_PROXY": proxy, "NO_PROXY": f"example.com, {HOST}"})
    assert [(request.path, request.headers.get("Proxy-Authorization")) for request in receiver.requests] == [
        (f"http://{HOST}:{port}/a%2Fb", "Basic bWU6eHl6enk="),
        (f"{HOST}:{port}", "Basic bWU6eHl6enk="),
        ("/hook", None),
    ]
    assert rig.reasons().keys() == {"tunnelled"}
    assert "403" in worker.output and "xyzzy" not in worker.output


@any_store
def test_a_proxy_that_cannot_be_used_is_refused(rig, receiver):
    env = {"HTTP_PROXY": f"socks5://{HOST}:{receiver.server_port}"}
    worker = rig.start("--http", receiver.url, *rig.target, app=False, env=env)
    assert worker.wait() == 2
    assert "HTTP_PROXY must be" in worker.output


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


@every_store
def test_work_that_gets_an_id_again_after_a_restore_has_another_key(rig, receiver):
    first = rig.put("same")
    drain(rig, receiver.url)
    if rig.store == "redis":
        with rig.server.client() as client:
            client.set("oseq:next_id", int(first) - 1)
    elif rig.store == "sqlite":
        sql(rig.app, "delete from sqlite_sequence")
    else:
        table = "seqctl.jobs" if rig.jobs else "seq.queue_messages"
        sql(rig.app, f"select setval(pg_get_serial_sequence('{table}', 'id'), {first}, false)")
    assert rig.put("same") == first
    drain(rig, receiver.url)
    assert len({request.headers["Idempotency-Key"] for request in receiver.requests}) == 2
