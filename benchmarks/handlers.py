"""Handlers without Python against the bare tools that they wrap, and the health endpoint."""

import http.client
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from benchmarks import measures
from benchmarks.catalog import SEQCTL
from benchmarks.report import against
from benchmarks.trial import Trial
from tests.support.servers.base import HOST, reserve_port

AIOHTTP = [sys.executable, "-m", "benchmarks.systems.with_aiohttp"]
ADMIN_KEY = "benchmark-admin-key"
SCRAPE_S, SCRAPE_EVERY_S = 10, 0.1


def _worker(trial, concurrency, *handler):
    job_type = ["--type", "t0"] if trial.system.kind == "jobs" else []
    return [SEQCTL, "worker", "-q", "q0", *job_type, *handler, "--concurrency", concurrency, "--drain"]


def over_http(trial, n, concurrency):
    """Both rates are as the receiver sees them."""
    n, concurrency = n or 20_000, concurrency or 50

    def received_per_s(send):
        trial.clear_marks()
        trial.start(*AIOHTTP, "work", expect=n)
        [receiver] = trial.wait_for_marks("listening")
        send(f"http://{HOST}:{receiver['port']}/").wait()
        if not trial.marks("last"):
            raise RuntimeError(f"the receiver got fewer than {n:,} requests")
        return measures.handled_per_s(trial, n)

    alone = received_per_s(lambda url: trial.start(*AIOHTTP, "send", url=url, n=n, concurrency=concurrency))
    measures.enqueue(trial, "bulk", n)
    ours = received_per_s(lambda url: trial.start(*_worker(trial, concurrency, "--http", url)))
    trial.expect_stored(0)
    return {"ours": ours, "alone": alone}


def by_exec(trial, n, concurrency):
    """The worker's start and stop, timed on an empty store, are left out."""
    n, concurrency, program = n or 5000, concurrency or 8, shutil.which("true")
    lines = measures.write_lines(trial, range(n))
    xargs = trial.start(
        "sh", "-c", 'xargs -P "$1" -n 1 "$2" < "$3"', "sh", concurrency, program, lines
    ).wait()
    worker = _worker(trial, concurrency, "--exec", program)
    idle_s = measures.command_ms(trial, *worker, times=1) / 1000
    measures.enqueue(trial, "bulk", n)
    busy_s = trial.start(*worker).wait().seconds
    trial.expect_stored(0)
    return {"ours": n / (busy_s - idle_s), "alone": n / xargs.seconds}


def _ask_health(port):
    began = time.monotonic()
    with closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request("GET", "/v1/engine/health", headers={"Authorization": f"Bearer {ADMIN_KEY}"})
        reply = connection.getresponse()
        body = reply.read()
    if reply.status != 200:
        raise RuntimeError(f"health answered {reply.status}: {body[:200]!r}")
    return (time.monotonic() - began) * 1000


def health(trial, n):
    measures.enqueue(trial, "bulk", n)
    trial.analyze()
    holder, port = reserve_port()
    trial.enter_context(holder)
    trial.env["SEQ_ADMIN_KEY"] = ADMIN_KEY
    server = trial.start(SEQCTL, "serve", "--listen", f"{HOST}:{port}")

    def answers():
        with suppress(ConnectionRefusedError):
            return _ask_health(port)

    def scrape(end):
        times = []
        while time.monotonic() < end:
            times.append(_ask_health(port))
            time.sleep(SCRAPE_EVERY_S)
        return times

    def cpu():  # SQLite's work is done in the server's own process
        return trial.store_cpu() if trial.server else sum(server.process.cpu_times()[:2])

    trial.wait_until(answers, "seqctl serve")
    found = {}
    for scrapers in 1, 16:
        before = cpu()
        with ThreadPoolExecutor(scrapers) as pool:
            times = [ms for each in pool.map(scrape, [time.monotonic() + SCRAPE_S] * scrapers) for ms in each]
        found[f"Store CPU %, {scrapers} scraping"] = (cpu() - before) / SCRAPE_S * 100
        if scrapers == 1:
            found |= {"Median ms": statistics.median(times), "Slowest ms": max(times)}
    return found


CASES = {"http": (over_http, "aiohttp alone"), "exec": (by_exec, "xargs -P"), "health": (health, None)}


def run(args, report):
    def once(system, measure, *arguments):
        with Trial(system) as trial:
            return measure(trial, *arguments)

    for case in args.cases:
        measure, rival = CASES[case]
        for system in args.ours:
            label, place = (
                f"{case} {system.store} {system.kind}",
                {"Store": system.store, "Kind": system.kind},
            )
            if rival:
                found = report.median(label, once, system, measure, args.n, args.concurrency)
                row = {"Handler": f"--{case}", **place, "Items/s": found["ours"], "Against": rival}
                row |= {"Theirs": found["alone"], **against(found["ours"] / found["alone"], 0.7)}
                report.add("Handlers without Python", row)
            elif system.kind == "messages":
                for n in [args.n] if args.n else [10_000, 1_000_000]:
                    found = report.median(f"{label} {n}", once, system, measure, n)
                    report.add(
                        "Health (target: under 50 ms at 10,000)", {"Store": system.store, "n": n, **found}
                    )
