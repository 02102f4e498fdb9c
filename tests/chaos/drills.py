"""Someone who moves, exports, imports and loads files beside the workers and the other faults.

Each drill takes a lot of new items through one or two commands, which are either killed and run again, or run twice
at once. Whatever leaves the store comes back, so the checker accounts for it like any other item. These faults
excuse nothing.
"""

import itertools
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain

from seqctl import App, StoreError
from seqctl.records import Scope
from tests.chaos import shape
from tests.chaos.checker import check_copies
from tests.chaos.shell import Shell
from tests.support.servers import Postgres, Redis
from tests.support.waiting import wait_for

DRILLS = [(name, how) for name in ("file", "move", "export", "remove") for how in ("kill", "double")]
BACKENDS = ("postgres", "redis", "sqlite")
TRIES = 5  # another fault may stop a command before its own fault does


class Operator(ExitStack):
    def __init__(self, arena, chance, sabotage=""):
        super().__init__()
        self.landed, self.missed = Counter(), Counter()  # by fault; "landed" means in mid-command
        self.partners = Counter()  # the backends that moves went to and came from
        self.violations = []
        self.shell = Shell(arena.folder, chance, sabotage)
        self._arena, self._chance, self._route = arena, chance, arena.routes[0]
        self._app = arena.new_app(0)
        self._tries = 1 if sabotage else TRIES
        self._numbers, self._turns, self._others = itertools.count(1), {}, {}

    @contextmanager
    def in_background(self):
        """Yields a function that queues a drill and returns its future. Drills run one at a time."""
        pool = ThreadPoolExecutor(1)
        try:
            yield lambda drill: pool.submit(self._drill, *drill)
        finally:
            pool.shutdown(cancel_futures=True)

    def _drill(self, name, how):
        for _ in range(self._tries):
            missed = self.missed.total()
            getattr(self, f"_{name}")(how)
            if self.missed.total() == missed:
                return

    def _file(self, how):
        job = self._takes_jobs("file", how)
        items = self._arena.producers.register("from a file", [None] * shape.LOT)
        path = self._new_path()
        path.write_text("".join(json.dumps({"n": serial, "kind": "plain"}) + "\n" for serial in items))
        words = ["jobs", "add", "-q", "default"] if job else ["queues", "send"]

        def was_midway(ending):
            earlier = re.search(r"(\d+) of them by another run", ending.stderr)
            return earlier and int(earlier[1]) < shape.LOT

        # Once one run has finished, another would rightly store the file anew.
        self._disturb(how, "file", self._route, lambda: [*words, "plain", "--file", path], was_midway, any)
        for item in items.values():
            item.acknowledged = True

    def _move(self, how):
        """Take a queue from under its workers and producers, with its dead letters, and bring it back."""
        backend = self._next("move", BACKENDS)
        route, other = self._other(backend)
        self._push(False, "far")  # the workers leave these, so there are always many batches

        def move(source, target, *queue):
            dsn = target.get("db_dsn") or target["redis_dsn"]
            command = ["queues", "move", *queue, "--to", dsn, "--wait", "0s", "--yes"]
            before, after_kill = other.driver.counts(), []
            self._disturb(
                how,
                "move",
                source,
                lambda: command,
                lambda ending: after_kill != [before] and ending.report["moved"],
                on_kill=lambda: after_kill.append(other.driver.counts()),
            )

        move(self._route, route, "plain")
        move(route, self._route)
        self.partners[backend] += 1

    def _export(self, how):
        """Copy what has given up to another store."""
        job = self._takes_jobs("export", how)
        route, other = self._other(
            self._next(("export", how, job), ("postgres", "sqlite") if job else BACKENDS)
        )
        group, chosen, serials = self._given_up(job)
        path = self._new_path()
        self._disturb(
            how,
            "export",
            self._route,
            lambda: [group, "export", *chosen, "-o", path],
            lambda _: any(path.parent.glob(f".{path.name}.*.partial")),
            any,
        )
        self._import(how, route, group, path)
        copies = list(chain.from_iterable(_admin_store(other, job).scan(Scope())))
        found = Counter(json.loads(copy.raw)["n"] for copy in copies)
        self.violations += check_copies(serials, found, f"{how}_export, then {how}_import")
        sum(_admin_store(other, job).remove(Scope([copy.number for copy in copies])))

    def _remove(self, how):
        """Take what has given up out to files, and import every one of them."""
        group, chosen, _ = self._given_up(self._takes_jobs("remove", how))
        paths = []

        def command():
            paths.append(self._new_path())
            return [group, "remove", *chosen, "--export", paths[-1], "--yes"]

        self._disturb(how, "remove", self._route, command, lambda end: 0 < end.report["removed"] < shape.LOT)
        largest, *rest = sorted((p for p in paths if p.exists()), key=lambda p: -p.stat().st_size)
        self._import(how, self._route, group, largest)
        for path in rest:
            self.shell.finish(self._route, lambda path=path: [group, "import", path])

    def _import(self, how, route, group, path):
        def was_midway(ending):
            return ending.report["added"] and ending.report["skipped"]

        self._disturb(how, "import", route, lambda: [group, "import", path], was_midway)

    def _disturb(self, how, name, route, command, was_midway, enough=all, on_kill=lambda: None):
        """`was_midway` says, from the run that follows a kill, whether the work was begun and not finished.

        Of two at once, `enough` (`all` or `any`) must finish, or the command is run once more.
        """
        if how == "kill":
            killed = self.shell.kill(route, command)
            on_kill()
            landed = was_midway(self.shell.finish(route, command)) and killed
        else:
            landed, endings = self.shell.double(route, command)
            if not enough(ending.report for ending in endings):
                self.shell.finish(route, command)
        (self.landed if landed else self.missed)[f"{how}_{name}"] += 1

    def _push(self, job, kind):
        """Returns the number of the lot, and its serials."""

        def push():
            lot = next(self._numbers)
            serials = self._arena.producers.push(self._app, job, kind, [None] * shape.LOT, lot=lot)
            return serials and (lot, serials)

        return wait_for(push, 180, what="the store to take a lot", interval=0.2)

    def _given_up(self, job):
        """Have the workers give up on a lot. Returns its command group, the flags that choose it, and its serials."""
        lot, serials = self._push(job, "doomed")

        def all_gave_up():
            with suppress(StoreError):
                pages = _admin_store(self._app, job).scan(Scope(state="failed" if job else None))
                return {json.loads(record.raw)["n"] for page in pages for record in page} >= {*serials}

        wait_for(all_gave_up, 180, interval=0.1)
        return "jobs" if job else "dead", ["--where", f"lot={lot}"], serials

    def _takes_jobs(self, *drill):
        return self._app.stores.db is not None and self._next(drill, (True, False))

    def _next(self, purpose, choices):
        """Each choice in turn, in a seeded order."""
        if purpose not in self._turns:
            self._turns[purpose] = itertools.cycle(self._chance.sample(choices, len(choices)))
        return next(self._turns[purpose])

    def _new_path(self):
        return self._arena.folder / f"lot-{next(self._numbers)}.jsonl"

    def _other(self, backend):
        """The route to a second store, which has no workers, and an App on it. It starts when first needed."""
        if backend not in self._others:
            if backend == "redis":
                route = {"backend": "redis", "redis_dsn": self.enter_context(Redis()).dsn}
            elif backend == "postgres":
                route = {"db_dsn": self.enter_context(Postgres(settings={"fsync": "off"})).dsn}
            else:
                route = {"db_dsn": f"sqlite:///{self._arena.folder / 'other.db'}"}
            app = App(**route)
            self.callback(app.close)
            app.stores.prepare()
            self._others[backend] = route, app
        return self._others[backend]


def _admin_store(app, job):
    return app.stores.jobs if job else app.driver.dead
