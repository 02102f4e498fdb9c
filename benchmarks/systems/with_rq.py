"""SimpleWorker, which does not fork for each job. With "fail" set, it fails every job and exits."""

import redis
import rq

from benchmarks.systems.workload import SPEC, handle, produce, run_peer

HANDLER = "benchmarks.systems.with_rq.noop"

queue = rq.Queue(connection=redis.Redis.from_url(SPEC["dsn"]))


def noop(payload):
    handle(payload["t"])
    if SPEC.get("fail"):
        raise RuntimeError("failed on purpose")


def one(payload):
    queue.enqueue(HANDLER, payload, result_ttl=0)


def many(payloads):
    queue.enqueue_many([queue.prepare_data(HANDLER, [payload], result_ttl=0) for payload in payloads])


def worker():
    rq.SimpleWorker([queue], connection=queue.connection).work(burst="fail" in SPEC, logging_level="ERROR")


if __name__ == "__main__":
    run_peer(lambda: produce(one, many), worker)
