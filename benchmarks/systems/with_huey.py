"""One thread that polls every millisecond, with synchronous=FULL."""

from huey import SqliteHuey

from benchmarks.systems.workload import SPEC, handle, produce, run_peer

huey = SqliteHuey(filename=SPEC["dsn"].removeprefix("sqlite:///"), fsync=True, results=False)


@huey.task(name="noop")
def noop(payload):
    handle(payload["t"])


def worker():
    huey.create_consumer(workers=1, periodic=False, initial_delay=0.001, max_delay=0.001).run()


run_peer(lambda: produce(noop, lambda payloads: [noop(payload) for payload in payloads]), worker)
