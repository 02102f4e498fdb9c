"""A worker that starts while its store is down, or will not let it in."""

import urllib.error
import urllib.request

import pytest

from tests.process.rig import any_store, on_stores
from tests.support.servers import Postgres, Redis
from tests.support.waiting import wait_for

either_way = pytest.mark.parametrize("flags", [[], ["--processes", 1]], ids=["alone", "supervised"])
both_servers = on_stores("jobs-postgres", "messages-redis")


def status(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


@both_servers
@either_way
def test_a_worker_waits_for_its_store_and_is_not_ready_meanwhile(rig, proxy, flags):
    rig.put("waiting")
    proxy.refuse()
    patches = {"seqctl.worker.startup.LOG_EVERY_S": 0.2}
    worker = rig.start("--listen", "127.0.0.1:0", *flags, dsn=proxy.route(rig.dsn), patches=patches)
    wait_for(lambda: len(worker.logged("store_error")) >= 3 or not worker.alive)
    url = worker.await_logged("listening")[0]["message"]
    assert (status(f"{url}/healthz"), status(f"{url}/readyz")) == (200, 503)
    proxy.resume()
    rig.await_ledger("end", "waiting")
    wait_for(lambda: status(f"{url}/readyz") == 200)
    assert worker.stop() == 0
    assert not worker.logged("restart")


@both_servers
@either_way
def test_a_stop_signal_ends_the_wait(rig, proxy, flags):
    proxy.refuse()
    worker = rig.start(*flags, dsn=proxy.route(rig.dsn))
    wait_for(lambda: worker.logged("store_error") or not worker.alive)
    assert worker.stop() == 0


@on_stores("jobs-postgres")
@either_way
def test_a_burst_does_not_wait(rig, proxy, flags):
    proxy.refuse()
    assert rig.start("--burst", *flags, dsn=proxy.route(rig.dsn)).wait(20) == 3


@any_store
def test_what_waiting_cannot_mend_ends_the_worker(rig):
    (rig.folder / "file").touch()
    with Postgres(password="correct-horse") as postgres, Redis(password="correct-horse") as redis:
        for flags, reason in [
            (["--db", postgres.dsn.replace("correct", "wrong")], "password"),
            (["--db", postgres.dsn.replace("//postgres:", "//nobody:")], "nobody"),
            (["--db", postgres.dsn_for("missing"), "--processes", 1], "does not exist"),
            (["--backend", "redis", "--redis", redis.dsn.replace("correct", "wrong")], "password"),
            (["--db", "sqlite:///file/queue.db"], "Cannot create"),
        ]:
            worker = rig.start("-q", "q", "--exec", "true", *flags, app=False)
            assert worker.wait(20) == 3
            assert reason in worker.output


@any_store
def test_the_bearer_scheme_may_be_written_in_any_case(rig):
    worker = rig.start("--listen", "127.0.0.1:0", env={"SEQ_ADMIN_TOKEN": "Token-1"}).ready()
    url = worker.logged("listening")[0]["message"] + "/metrics"
    headers = ["bearer Token-1", "Bearer Token-1", "Bearer token-1", "Basic Token-1"]
    requests = [urllib.request.Request(url, headers={"Authorization": header}) for header in headers]
    assert [status(request) for request in requests] == [200, 200, 401, 401]
