"""Each system at the best setting found for it, and how to count the work it has not finished."""

import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parent / "systems"
BIN = Path(sys.executable).parent
SEQCTL = BIN / "seqctl"
APP = "benchmarks.systems.with_seqctl:app"

# (store, kind): where seqctl keeps its unfinished work
SEQCTL_WORK = {
    ("postgres", "jobs"): "seqctl.jobs",
    ("postgres", "messages"): "seq.queue_messages",
    ("redis", "messages"): lambda client: sum(map(client.zcard, _seqctl_queues(client))),
    ("sqlite", "jobs"): "seqctl_jobs",
    ("sqlite", "messages"): "seq_queue_messages",
}


def _seqctl_queues(client):
    return [f"oseq:q:{queue}" for queue in client.smembers("oseq:queues")]


def _taskiq_work(client):
    return sum(group["lag"] + group["pending"] for group in client.xinfo_groups("taskiq"))


def _bullmq_work(client):
    return sum(client.llen(f"bull:bench:{state}") for state in ("wait", "active"))


def _rq_work(client):
    return client.llen("rq:queue:default") + client.zcard("rq:wip:default")


@dataclass(frozen=True)
class System:
    name: str
    store: str
    n: int  # items per drain
    work: str | Callable  # a table, or a function of a Redis client
    best: dict = field(default_factory=dict)
    at_ten: dict = field(default_factory=dict)  # changes for "concurrency 10"
    kind: str | None = None  # seqctl only

    @property
    def in_node(self):
        return (PROGRAMS / f"with_{self.name}.mjs").exists()

    def command(self, role, spec):
        if self.in_node:
            return ["node", PROGRAMS / f"with_{self.name}.mjs", role]
        if self.name == "seqctl" and role == "work":
            return [
                SEQCTL,
                "worker",
                "--app",
                APP,
                "--concurrency",
                spec["concurrency"],
                *spec.get("flags", []),
            ]
        return [sys.executable, "-m", f"benchmarks.systems.with_{self.name}", role]

    def install(self):
        """Return whether the system can run here, saying why if not."""
        if not self.in_node:
            present, advice = importlib.util.find_spec(self.name), "pip install -e '.[bench]'"
        elif present := shutil.which("npm"):
            if not (PROGRAMS / "node_modules").exists():
                options = ["--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
                subprocess.run(["npm", "install", *options], cwd=PROGRAMS, stdout=sys.stderr, check=True)
        else:
            advice = "Node.js and npm"
        if not present:
            print(f"{self.name} is not measured. It needs: {advice}", file=sys.stderr)
        return bool(present)


def seqctl_on(store, kind):
    work = SEQCTL_WORK[store, kind]
    best = {"concurrency": 1000 if store == "redis" else 2000}
    return System("seqctl", store, 100_000, work, best, {"concurrency": 10}, kind)


PEERS = {
    peer.name: peer
    for peer in [
        System(
            "pgqueuer",
            "postgres",
            50_000,
            "pgqueuer",
            best={"connections": 4, "batch": 2000},
            at_ten={"connections": 1, "batch": 10},
        ),
        System(
            "graphile",
            "postgres",
            50_000,
            "graphile_worker._private_jobs",
            {"concurrency": 24, "batch": 5000},
        ),
        System("bullmq", "redis", 20_000, _bullmq_work, {"concurrency": 100}),
        System("taskiq", "redis", 20_000, _taskiq_work, {"concurrency": 100}),
        System("rq", "redis", 2000, _rq_work),
        System("huey", "sqlite", 10_000, "task"),
    ]
}
# Only the suite `isolate` measures it.
CELERY = System("celery", "redis", 10_000, lambda client: client.llen("celery"), {"prefetch": 128})
