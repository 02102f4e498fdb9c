"""The prefork pool, with a process for each CPU. By default it acknowledges a task before running it."""

import os

from celery import Celery

from benchmarks.systems.in_children import compute
from benchmarks.systems.workload import SPEC, produce, run_peer

app = Celery("bench", broker=SPEC["dsn"])
app.conf.update(
    task_ignore_result=True,
    worker_prefetch_multiplier=SPEC["prefetch"],
    worker_redirect_stdouts=False,
)
task = app.task(name="compute")(compute)


def many(payloads):
    with app.producer_or_acquire() as producer:
        for payload in payloads:
            task.apply_async((payload,), producer=producer)


def worker():
    quiet = ["--loglevel=ERROR", "--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["--quiet", "worker", "--pool=prefork", f"--concurrency={os.cpu_count()}", *quiet])


if __name__ == "__main__":
    run_peer(lambda: produce(task.delay, many), worker)
