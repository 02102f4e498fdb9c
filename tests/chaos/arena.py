"""A store with its workers, and the faults that every store gets. Each fault heals before it returns."""

import itertools
import signal
import time
from contextlib import ExitStack

from seqctl import App
from seqctl.settings import VARIABLES
from tests.chaos import shape
from tests.support.waiting import wait_for
from tests.support.workers import WorkerProcess

WORKERS = 3


class Arena(ExitStack):
    """A subclass starts its store in `open`, and lists in `routes` the settings that reach it."""

    faults = ("kill_worker", "freeze_worker")
    takeover_s = shape.LEASE_S + 3  # nobody takes over while the frozen worker holds a lock that they need

    def __init__(self, folder, chance, sabotage=""):
        super().__init__()
        self.folder, self.chance, self._sabotage = folder, chance, sabotage
        self.routes, self.workers, self.producers = [], [], None
        self.billing = []  # the worker of the second app, where there is a database
        self.loosened = []  # the spans of time in which only the new version was up
        self._versions = [shape.OLD] * WORKERS
        self._logs = itertools.count()

    def start(self):
        self.open()
        self.app = self.new_app(0)
        self.app.stores.prepare()
        self.callback(lambda: [worker.discard() for worker in self.workers + self.billing])
        self.workers += map(self._new_worker, range(WORKERS))
        for worker in self.workers:
            worker.ready()
        if self.app.stores.db:
            self.billing.append(self._new_worker(0, shape.BILLING).ready())

    def new_app(self, number, name=shape.SHOP):
        app = App(**self.routes[number % len(self.routes)], name=name)
        self.callback(app.close)
        return app

    def _new_worker(self, number, app=shape.SHOP):
        env = {VARIABLES[name]: value for name, value in self.routes[number % len(self.routes)].items()}
        flags = [
            "--app",
            "tests.chaos.tasks:app",
            "--lease",
            f"{shape.LEASE_S}s",
            "--concurrency",
            50,
            "--json",
        ]
        log = self.folder / f"worker-{next(self._logs)}.log"
        env |= {"SABOTAGE": self._sabotage, "CHAOS_APP": app, "CHAOS_VERSION": self._versions[number]}
        return WorkerProcess(flags, log, env)

    def _restart(self, place):
        while not self.workers[place].alive:  # a new one exits if the last fault still hides the store
            worker = self.workers[place] = self._new_worker(place)
            assert worker.started() or worker.wait() == 3, worker.output

    def linger(self):
        """Mostly for less than a lease, and sometimes for more."""
        time.sleep(self.chance.uniform(0.1, 0.8) if self.chance.random() < 0.8 else shape.LEASE_S * 1.2)

    def await_refusal(self, *words):
        seen = len(self.producers.errors)
        wait_for(
            lambda: any(word in error for error in self.producers.errors[seen:] for word in words),
            what=f"a producer to be told {words}",
        )

    def _holders(self, serial):
        return [int(path.name.rpartition("-")[2]) for path in self.folder.glob(f"bait-{serial}-in-*")]

    def _busy_worker(self):
        """A worker that is in the middle of a handler, the bait that it holds, and all the bait."""
        bait = wait_for(self.producers.push_bait)
        serial = self.chance.choice(bait)
        pid = wait_for(lambda: self._holders(serial), 120, what="a worker to take the bait")[0]
        return next(worker for worker in self.workers if worker.pid == pid), serial, bait

    def _free(self, bait, suffix=""):
        for serial in bait:
            (self.folder / f"bait-{serial}-free{suffix}").touch()

    def kill_worker(self):
        worker, _, bait = self._busy_worker()
        worker.discard()
        self._free(bait)
        self._restart(self.workers.index(worker))
        return worker.pid

    def deploy(self):
        """Roll the new version in, and back until one canary is left, which meets the faults that follow."""
        for place in range(WORKERS):
            if place == WORKERS - 1:
                only_new_from = time.monotonic()
            self._replace(place, shape.NEW)
        self.linger()
        for place in reversed(range(1, WORKERS)):
            self._replace(place, shape.OLD)
            if place == WORKERS - 1:
                self.loosened.append((only_new_from, time.monotonic()))

    def _replace(self, place, version):
        if self._versions[place] != version:
            assert self.workers[place].stop() == 0, self.workers[place].output
            self._versions[place] = version
            self._restart(place)
        if len(set(self._versions)) > 1:
            self.producers.push_during_deploy()

    def freeze_worker(self):
        """Until another has taken its work over. It then answers first.

        It may hold a lock that the others need, so this counts as a fault of the whole store.
        """
        worker, serial, bait = self._busy_worker()
        worker.send(signal.SIGSTOP)
        until = time.monotonic() + self.takeover_s
        wait_for(lambda: len(self._holders(serial)) > 1 or time.monotonic() > until, self.takeover_s + 5)
        self._free(bait, f"-{worker.pid}")
        worker.send(signal.SIGCONT)
        time.sleep(0.3)
        self._free(bait)


class ServedArena(Arena):
    """A subclass sets `server`, and `proxy` in front of it."""

    faults = (
        *Arena.faults,
        "restart",
        "crash",
        "cut",
        "delay",
        "silence",
        "half_open",
        "lose_replies",
        "fail_over",
    )

    def restart(self):
        self.server.restart()

    def crash(self):
        self.server.crash()
        self.linger()
        self.server.start()

    def cut(self):
        for _ in range(3):
            self.proxy.cut()
            time.sleep(0.1)

    def delay(self):
        self.proxy.delay_ms = self.chance.randrange(20, 200)
        self.linger()
        self.proxy.delay_ms = 0

    def silence(self):
        self.proxy.silence()
        self.linger()
        self.proxy.resume()

    def half_open(self):
        self.proxy.half_open()

    def lose_replies(self):
        """Between a commit and its reply: those of a producer, and of whoever writes next."""
        traps = [
            self.proxy.drop_reply(words, cut=self.chance.random() < 0.8)
            for words in [b'"kind"'] + [b'{"'] * 4
        ]
        wait_for(lambda: all(trap.is_set() for trap in traps), 60, what="the replies to be lost")
