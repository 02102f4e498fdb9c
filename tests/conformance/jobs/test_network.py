"""Waiting for the network."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from seqctl import App, InvalidInputError, NonRetryableError, RetryAfterError
from seqctl.jobs import network
from seqctl.jobs.network import Probe
from seqctl.testing import Harness
from seqctl.worker import poller
from tests.support.waiting import wait_for


class Switch:
    online = True
    listener = None

    def is_online(self):
        return self.online

    def subscribe(self, listener):
        self.listener = listener
        return lambda: setattr(self, "listener", None)


@pytest.fixture
def switch(app):
    app.network = Switch()
    return app.network


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.url = 204, f"http://127.0.0.1:{server.server_port}/up"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_offline_only_jobs_that_need_no_network_run_and_they_back_off(app, harness, switch):
    app.job("t", jitter=False)(lambda job: 1 / 0)
    switch.online = False
    app.enqueue("t", priority=1)
    app.enqueue("t", requires_network=False)
    assert harness.run() == 1000
    assert [(job["attempts"], bool(job["last_error"])) for job in harness.jobs()] == [(0, False), (1, True)]


@pytest.mark.parametrize("error", [OSError("unreachable"), RetryAfterError(5000)])
def test_a_failure_after_the_network_dropped_uses_no_attempt(app, harness, switch, events, error):
    @app.job("t", max_attempts=1)
    def handler(job):
        switch.online = False
        raise error

    app.enqueue("t")
    [before] = harness.jobs()
    harness.run()
    [after] = harness.jobs()
    assert after["last_error"] and after | {"last_error": None} == before
    assert [(event.name, event.error) for event in events[1:]] == [("started", None), ("requeued", None)]


def test_without_a_monitor_a_network_error_uses_an_attempt(app, harness):
    @app.job("t", max_attempts=2)
    def handler(job):
        raise OSError("Network is unreachable")

    app.enqueue("t", requires_network=True)
    harness.drain()
    assert [job["attempts"] for job in harness.jobs("failed")] == [2]


def test_non_retryable_fails_even_offline(app, harness, switch):
    @app.job("t")
    def handler(job):
        switch.online = False
        raise NonRetryableError

    app.enqueue("t")
    harness.run()
    assert len(harness.jobs("failed")) == 1


def test_failing_a_detached_job_offline_uses_no_attempt(app, harness, switch, worker):
    w, id = worker("t"), app.enqueue("t")
    w.detach(*w.claim())
    switch.online = False
    assert app.fail(id) and harness.jobs("pending")[0]["attempts"] == 0


def test_reconnecting_wakes_the_queue_without_a_poll(app, harness, switch, monkeypatch):
    monkeypatch.setattr(poller, "POLL_S", 600)
    ran = []
    app.job("t")(lambda job: ran.append(job.payload))
    switch.online = False
    app.enqueue("t", "needs it", priority=1)
    app.enqueue("t", "local", requires_network=False)
    thread = threading.Thread(target=app.run)
    thread.start()
    try:
        wait_for(lambda: len(harness.jobs()) == 1)
        switch.online = True
        switch.listener()
        wait_for(lambda: len(ran) == 2)
    finally:
        app.stop()
        thread.join()
    assert ran == ["local", "needs it"]
    wait_for(lambda: switch.listener is None)


def test_the_probe_starts_online_and_reports_each_change(server):
    probe, changes = Probe(server.url, every_ms=5), []
    assert probe.is_online()
    unsubscribe = probe.subscribe(lambda: changes.append(probe.is_online()))
    server.status = 503
    wait_for(lambda: changes)
    server.status = 200
    wait_for(lambda: len(changes) == 2)
    unsubscribe()
    assert changes == [False, True]


def test_a_tcp_probe_is_online_while_its_port_accepts():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        probe = Probe(f"tcp://127.0.0.1:{port.getsockname()[1]}", every_ms=5)
        unsubscribe = probe.subscribe(lambda: None)
        assert not probe.is_online()
        port.listen()
        wait_for(probe.is_online)
        unsubscribe()


def test_the_probe_in_the_settings_holds_jobs_and_looks_again_after_a_failure(server, dsn, monkeypatch):
    monkeypatch.setattr(network, "FRESH_S", 0)
    Path("seqctl.toml").write_text(f'[network]\nprobe = "{server.url}"')
    app, starts = App(), []

    @app.job("t", max_attempts=1)
    def handler(job):
        starts.append(job.attempt)
        server.status = 503
        raise OSError("unreachable")

    with Harness(app, db_dsn=dsn) as harness:
        app.enqueue("t")
        for status, expected in ((503, []), (200, [1])):
            server.status = status
            harness.run()
            assert starts == expected
            assert [(job["state"], job["attempts"]) for job in harness.jobs()] == [("pending", 0)]


@pytest.mark.parametrize(
    "url",
    [None, "127.0.0.1", "ftp://127.0.0.1:1", "tcp://127.0.0.1", "http://127.0.0.1:x", "http://[", "http://",
     "http://me:hunter2@127.0.0.1/", "http://127.0.0.1/a b", "http://127.0.0.1/é"],
)  # fmt: skip
def test_a_probe_that_could_never_succeed_is_refused(url):
    with pytest.raises(InvalidInputError, match=r"probe in \[network\]") as caught:
        Probe(url)
    assert "hunter2" not in str(caught.value)
