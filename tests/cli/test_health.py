import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from seqctl import App
from seqctl.monitor import server as server_module
from seqctl.monitor.health import Thresholds, problems
from seqctl.monitor.server import Server
from seqctl.policy.units import format_time
from seqctl.testing import Harness
from seqctl.worker.log import Log
from seqctl.worker.registry import Report, Tally, WorkerRegistry
from tests.support.servers import Redis
from tests.support.waiting import wait_for

KEY, TOKEN = "the-admin-key", "the-operator-token"


@pytest.fixture(autouse=True)
def secrets(clean_environment):
    os.environ.update(SEQ_ADMIN_KEY=KEY, SEQ_ADMIN_TOKEN=TOKEN)


def get(url, secret=None):
    try:
        with urlopen(
            Request(url, headers={} if secret is None else {"Authorization": f"Bearer {secret}"})
        ) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def serve(app):
    return Server(app.stores, app.settings).start("0")


def test_both_endpoints_answer_in_the_envelope_and_only_to_their_own_secret(app):
    app.send("seq_email", 1, delay_ms=60_000)
    url = serve(app)
    assert url.startswith("http://127.0.0.1:")
    for path, right, other in (("/v1/engine/health", KEY, TOKEN), ("/v1/admin/engine/health", TOKEN, KEY)):
        status, body = get(url + path, right)
        reply = json.loads(body)
        assert (status, reply["success"], reply["data"]["jobs"]) == (200, True, {})
        assert reply["data"]["queues"] == [{"queue": "seq_email", "depth": 1, "oldestMs": None}]
        assert reply["meta"]["request_id"].startswith("req_")
        for wrong in (other, None, "", right + "x", "é"):
            status, body = get(url + path, wrong)
            assert (status, json.loads(body)["error"]["code"]) == (401, "UNAUTHORIZED")
    assert get(f"{url}/metrics", KEY)[0] == 401
    assert get(f"{url}/healthz") == get(f"{url}/readyz") == (200, '{"ok": true}')
    assert json.loads(get(f"{url}/nothing")[1])["error"]["code"] == "NOT_FOUND"


def test_both_endpoints_give_each_schedules_last_run_and_the_age_of_the_oldest(lite):
    app = App()
    app.schedule("reap", every_ms=60_000)(lambda: None)
    app.schedule("yearly", cron="0 0 1 1 *")(lambda: None)
    with Harness(app, db_dsn=lite.settings.db_dsn) as harness:
        harness.clock.advance(-3_600_000)
        app.send("seq_sms", 1)
        harness.run()
    url = serve(lite)
    for path, secret in (("/v1/engine/health", KEY), ("/v1/admin/engine/health", TOKEN)):
        data = json.loads(get(url + path, secret)[1])["data"]
        assert data["jobs"] == {"reap": format_time(harness.clock()), "yearly": None}
        assert [(row["queue"], row["oldestMs"] >= 3_600_000) for row in data["queues"]] == [("seq_sms", True)]


def test_an_unset_secret_refuses_everyone(lite):
    del os.environ["SEQ_ADMIN_KEY"]
    url = serve(App())
    assert {get(f"{url}/v1/engine/health", secret)[0] for secret in (None, "", "None", TOKEN)} == {401}


def test_thresholds_set_the_exit_code_from_the_store_and_from_a_url(seqctl, lite):
    lite.driver.archive(lite.send_many("q", range(3))[0], "gone")
    lite.enqueue_many("t", range(4))
    for source in ([], ["--url", serve(lite)]):
        assert seqctl("health", *source, "--max-depth", 4, "--max-dead", 1, "--max-age", "1h", "--json").json[
            "ok"
        ]
        assert "default has a depth of 4" in seqctl("health", *source, "--max-depth", 3, code=1).out
        seqctl("health", *source, "--max-dead", 0, code=1)
        seqctl("health", *source, "--max-age", "0ms", code=1)
        seqctl("health", *source, "--min-workers", 1, code=1)
    os.environ["SEQ_ADMIN_TOKEN"] = "not-the-token"
    assert "refused SEQ_ADMIN_TOKEN" in seqctl("health", *source, code=2).err


def test_no_comfort_where_nothing_was_checked():
    waiting = {"queues": [{"queue": "q", "depth": 1, "oldestMs": 61_000}], "jobs": {}}
    assert len(problems(waiting, Thresholds(None, None, 0, 1))) == 3  # open-sequence reports neither
    assert "down or behind" in problems(waiting, Thresholds(None, None, None, None))[0]
    assert not problems(waiting, Thresholds(300_000, None, None, None))


@pytest.mark.parametrize("held_by_a_lost_worker", [False, True])
def test_work_that_nobody_takes_is_unhealthy(seqctl, lite, held_by_a_lost_worker):
    app = App()
    app.job("t")(print)
    with Harness(app, db_dsn=lite.settings.db_dsn) as harness:
        harness.clock.advance(-3_600_000)
        app.enqueue("t")
        if held_by_a_lost_worker:
            assert app.worker().pollers[0].source.settle_and_claim([], {"default": 1}).claimed
    WorkerRegistry(lite.stores.db).heartbeat(
        "another", Report(tallies=[Tally("jobs", "x", "other")]), draining=False
    )
    assert "no live worker takes it" in seqctl("health", code=1).out
    seqctl("health", "--min-workers", 0)
    seqctl("health", "--min-workers", 0, "--max-age", "1m", code=1)


def test_a_type_that_nobody_handles_is_unhealthy_although_its_queue_has_a_worker(seqctl, lite):
    with Harness(App(), db_dsn=lite.settings.db_dsn) as harness:
        harness.clock.advance(-3_600_000)
        harness.app.enqueue("reciept")
    for type, code in ("receipt", 1), ("reciept", 0):
        WorkerRegistry(lite.stores.db).heartbeat(
            "w", Report(tallies=[Tally("jobs", type, "default")]), draining=False
        )
        seqctl("health", code=code)


def test_thresholds_and_a_url_do_not_hide_a_critical_finding(seqctl, lite):
    lite.job("charge", base_delay_ms=60_000)(lambda job: 1 / 0)
    lite.enqueue_many("charge", range(10))
    lite.run(burst=True, log=Log())
    for source in ([], ["--url", serve(lite)]):
        for limits in ([], ["--max-age", "1h", "--max-dead", 0, "--min-workers", 0]):
            assert "charge in default is failing" in seqctl("health", *source, *limits, code=1).out


@pytest.mark.parametrize(
    ("data", "code", "says"),
    [
        ({"paused": False, "disabled_channels": []}, 0, "Healthy"),
        ({"paused": True, "disabled_channels": []}, 1, "is paused"),
        ({"paused": False, "disabled_channels": ["email"]}, 0, "switched off email"),
        ({"paused": False, "flags": {"global": True, "channel:sms": False}}, 0, "switched off sms"),
        ({"paused": False, "jobs": {"plan": "2026-01-01T00:00:00.000Z"}}, 1, "last ran plan"),
        ({"jobs": {"plan": "soon"}}, 1, "did not answer with a health document"),
    ],
)
def test_the_answer_of_open_sequence_is_judged_in_full(seqctl, data, code, says):
    class OpenSequence(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"success": True, "data": {"queues": [], "jobs": {}} | data}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), OpenSequence) as server, ThreadPoolExecutor(1) as pool:
        server.timeout = 30
        pool.submit(server.handle_request)
        result = seqctl("health", "--url", f"127.0.0.1:{server.server_port}", code=code)
    assert says in result.out + result.err


def test_a_closed_pipe_does_not_hide_a_failure(lite, spawn):
    child = spawn("health", "--min-workers", 1)
    child.stdout.close()
    assert child.wait() == 1


def test_a_url_with_a_password_is_refused_unprinted(seqctl):
    assert "hunter22" not in seqctl("health", "--url", "http://:hunter22@127.0.0.1:1", code=2).err


def test_an_unreachable_store_is_never_healthy(seqctl):
    with Redis() as redis:
        os.environ.update(SEQ_QUEUE="redis", SEQ_REDIS_DSN=redis.dsn)
        url = serve(App())
        seqctl("health", "--url", url)
        redis.stop()
        seqctl("health", code=3)
        wait_for(lambda: get(f"{url}/v1/engine/health", KEY)[0] == get(f"{url}/readyz")[0] == 503)
        seqctl("health", "--url", url, code=3)
        assert "seqctl_store_up 0.0" in get(f"{url}/metrics", TOKEN)[1]
        assert get(f"{url}/healthz")[0] == 200


def test_many_scrapers_share_one_reading(lite, monkeypatch):
    looks, read_overview = [], server_module.read_overview
    monkeypatch.setattr(
        server_module, "read_overview", lambda *a, **k: looks.append(1) or read_overview(*a, **k)
    )
    monkeypatch.setattr(server_module, "FRESH_S", 600)
    url = serve(lite)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: get(f"{url}/metrics", TOKEN)[0], range(40))) == {200}
    assert len(looks) == 1


@pytest.mark.parametrize("processes", [[], ["--processes", 1]])
def test_a_worker_serves_its_outcomes_and_names_stay_labels(lite, spawn, processes):
    name = 'a"b\\ c}'
    lite.enqueue(name)
    lite.driver.archive(lite.send("q", 1), "gone")
    worker = spawn("worker", "--type", name, "--exec", "true", "--listen", "127.0.0.1:0", *processes)
    url = next(found[0] for line in worker.stderr if (found := re.search(r"http://\S+", line)))

    def samples():
        families = text_string_to_metric_families(get(f"{url}/metrics", TOKEN)[1])
        found = {
            (s.name, s.labels.get("type") or s.labels.get("queue")): s.value
            for f in families
            for s in f.samples
        }
        return ("seqctl_outcomes_total", name) in found and found

    found = wait_for(samples)
    assert found["seqctl_outcomes_total", name] == found["seqctl_duration_seconds_count", name] == 1
    assert found["seqctl_queue_dead", "q"] == 1
    assert get(f"{url}/readyz")[0] == 200
    worker.terminate()
    assert worker.wait() == 0


def test_serve_ends_cleanly_on_sigterm(lite, spawn):
    server = spawn("serve", "--listen", "0", "--json")
    assert get(json.loads(server.stdout.readline())["url"] + "/readyz")[0] == 200
    server.terminate()
    assert server.wait() == 0
