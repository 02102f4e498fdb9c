"""Threads that push mixed work, and the outside system that finishes detached jobs."""

import itertools
import random
import threading
import time
from collections import Counter
from contextlib import suppress

from seqctl import StoreError
from seqctl.records import Scope
from tests.chaos import shape
from tests.chaos.checker import Item

# (is a job, kind): share of the work
MIX = {
    (True, "awaited"): 200,
    (True, "plain"): 100,
    (True, "keyed"): 60,
    (True, "delayed"): 10,
    (True, "limited"): 3,
    (True, "rated"): 3,
    (True, "detached"): 2,
    (True, "doomed"): 2,
    (True, "far"): 1,
    (True, "billing"): 10,
    (True, "slow"): 1,
    (True, "slow and failing"): 1,
    (False, "awaited"): 200,
    (False, "plain"): 150,
    (False, "delayed"): 10,
    (False, "doomed"): 2,
    (False, "far"): 1,
    (False, "slow"): 1,
    (False, "slow and failing"): 1,
}
DELAYS_S = {"delayed": shape.DELAY_S, "far": shape.FAR_S}
# The type or queue of each kind that is not `plain`.
NAMES = {kind: kind for kind in ("awaited", "limited", "rated", "moving", "slow")} | {
    "slow and failing": "slow"
}
ROUND_S = 0.02
THREADS = 3


class Producers:
    """They push `batch` items a round until `quota` have been acknowledged, and then go on at a trickle."""

    def __init__(self, new_app, seed, batch):
        self.items = {}  # serial -> Item
        self.finished_outside = set()
        self.quota = 0
        self.errors = []
        self._apps = apps = [new_app(number) for number in range(THREADS)]
        self._billing = new_app(0, shape.BILLING)
        self._versions = [
            new_app(0),
            new_app(0),
        ]  # producers that have the code of the old and of the new version
        for app, version in zip(self._versions, (shape.OLD, shape.NEW), strict=True):
            app.job("moving", queue=version)(lambda job: None)
        self._batch = batch
        self._counts = Counter()  # by thread
        self._serials = itertools.count(1)
        self._jobs = apps[0].stores.db is not None
        self._stop, self._stop_outside = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=self._produce, args=[app, number, random.Random(f"{seed} {number}")])
            for number, app in enumerate(apps)
        ]
        self._outside = threading.Thread(target=self._finish_detached)

    def __enter__(self):
        for thread in (*self._threads, self._outside):
            thread.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._stop_outside.set()
        self._outside.join()

    def stop(self):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    @property
    def acknowledged(self):
        return sum(self._counts.copy().values())

    def register(self, kind, keys):
        """New items by serial, one for each of `keys`, that the caller is about to store."""
        due = time.monotonic() + DELAYS_S.get(kind, 0)
        items = {next(self._serials): Item(kind, key, due) for key in keys}
        self.items.update(items)
        return items

    def push(self, app, job, kind, keys, **fields):
        """One call, with an item for each of `keys`. Returns their serials if the store acknowledged it."""
        delay_s, items = DELAYS_S.get(kind, 0), self.register(kind, keys)
        payloads = [{"n": serial, "kind": kind, **fields} for serial in items]
        app, name = self._billing if kind == "billing" else app, NAMES.get(kind, "plain")
        keyed = {"order_key": lambda payload: items[payload["n"]].key} if keys[0] else {}
        try:
            (app.enqueue_many if job else app.send_many)(name, payloads, delay_ms=delay_s * 1000, **keyed)
        except StoreError as error:
            self.errors.append(str(error))
            return []
        for item in items.values():
            item.acknowledged = True
        self._counts[threading.get_ident()] += len(items)
        return list(items)

    def push_bait(self):
        """A job and a message that keep their worker busy."""
        calls = [(True, [f"bait {next(self._serials)}"])] * self._jobs + [(False, [None])]
        return [serial for job, keys in calls for serial in self.push(self._apps[0], job, "bait", keys)]

    def push_during_deploy(self):
        """Enough to reach every limit, and the jobs of one order key from both versions in turn."""
        key = f"moving {next(self._serials)}"
        for app in self._versions * 2:
            self.push(app, True, "moving", [key] * 5)
        for kind in ("limited", "rated", "slow", "slow and failing"):
            self.push(self._apps[0], True, kind, [None] * 2 * shape.RATE_MAX)

    def _produce(self, app, number, chance):
        mix = {what: share for what, share in MIX.items() if self._jobs or not what[0]}
        for round in itertools.count():
            if self._stop.wait(ROUND_S):
                return
            size = self._batch if self.acknowledged < self.quota else 4
            for (job, kind), count in Counter(chance.choices(list(mix), list(mix.values()), k=size)).items():
                keys = [None] * count
                if kind == "keyed":  # some keys live for the whole run, and most for a few rounds
                    lives = (chance.choice(["always", *[round // 3] * 9]) for _ in keys)
                    keys = [f"{number} {life} {chance.randrange(1 + self._batch // 20)}" for life in lives]
                if not self.push(app, job, kind, keys):
                    break

    def _finish_detached(self):
        app = self._apps[-1]
        while self._jobs and not self._stop_outside.wait(0.3):
            with suppress(StoreError):
                for job in [job for page in app.stores.jobs.scan(Scope(state="detached")) for job in page]:
                    self.finished_outside.add(int(job.external_id.removeprefix("outside-")))
                    app.complete(job.id)
