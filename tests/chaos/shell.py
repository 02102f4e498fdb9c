"""Running a `seqctl` command to its end: plainly, after killing it once, or twice at once."""

import itertools
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from typing import NamedTuple

from tests.chaos import shape
from tests.support.waiting import wait_for
from tests.support.workers import ROOT

FLAGS = {"db_dsn": "--db", "backend": "--backend", "redis_dsn": "--redis"}


class Ending(NamedTuple):
    code: int
    report: dict | None  # None unless the command got to its end
    stderr: str


class Shell:
    """A `command` is a function that returns the arguments, because some need a new file name for each run."""

    def __init__(self, folder, chance, sabotage):
        self._folder, self._chance, self._sabotage = folder, chance, sabotage
        self._pairs = itertools.count()
        self.failures = 0  # runs that another fault stopped

    def finish(self, route, command):
        """Run it again for as long as other faults stop it, as its messages advise."""

        def attempt():
            [ending] = self._run(route, command, {})
            return ending.report and ending

        return wait_for(attempt, 180, what=f"{command()} to finish", interval=0.2)

    def kill(self, route, command):
        """Returns whether SIGKILL ended it."""
        moment = {
            "after": self._chance.randrange(shape.BATCH, shape.LOT // 2),
            "write": self._chance.randint(1, 3),  # a batch of a move takes three
            "share": self._chance.choice([None, self._chance.random()]),
        }
        [ending] = self._run(route, command, {"kill": moment})
        return ending.code == -signal.SIGKILL

    def double(self, route, command):
        """Returns whether both were in their batches at once, and how each ended."""
        (folder := self._folder / f"pair-{next(self._pairs)}").mkdir()
        endings = self._run(route, command, *({"pair": [str(folder), number]} for number in range(2)))
        return len(list(folder.glob("began-*"))) == 2, endings

    def _run(self, route, command, *plans):
        flags = ["--json", *(word for name, value in route.items() for word in (FLAGS[name], value))]
        with ExitStack() as stack:
            processes = []
            for plan in plans:
                program = ["-m", "tests.chaos.command", json.dumps(plan | {"sabotage": self._sabotage})]
                process = subprocess.Popen(
                    [sys.executable, *program, *map(str, command()), *flags],
                    cwd=self._folder,
                    env=os.environ | {"PYTHONPATH": str(ROOT)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                )
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            return list(map(self._await, processes))

    def _await(self, process):
        stdout, stderr = process.communicate(timeout=180)
        code = process.returncode
        with (self._folder / "commands.log").open("a") as log:
            print(*process.args[3:], f"\n{stdout}{stderr}exit {code}\n", file=log)
        # Of two exports to one name, the second is refused.
        assert code in (0, 1, 3, -signal.SIGKILL) or "overwrites nothing" in stderr, (process.args, stderr)
        assert "Unexpected" not in stderr, (process.args, stderr)
        assert "Traceback" not in stderr, (process.args, stderr)
        self.failures += code in (1, 3) and not stdout
        return Ending(code, json.loads(stdout) if stdout else None, stderr)
