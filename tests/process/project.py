"""A user's project in the current folder, run with whatever streams and parent a test chooses."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import psutil

from seqctl import App
from seqctl.records import Scope
from seqctl.worker.registry import WorkerRegistry
from tests.support.workers import ROOT, SEQCTL


class Project:
    def __init__(self, dsn):
        self.app = App(dsn)
        self.app.stores.prepare()
        self.processes = []
        self._environment = os.environ | {"SEQ_DB_DSN": dsn, "PYTHONPATH": str(ROOT)}
        self._environment.pop("PYTHONUNBUFFERED", None)

    def handler(self, body, *, first=""):
        """Write tasks.py, whose job type `t` runs `body` and has one attempt."""
        lines = "".join(f"    {line}\n" for line in dedent(body).strip().splitlines())
        Path("tasks.py").write_text(
            f"{first}\nimport os, subprocess, sys, time\nfrom seqctl import App\napp = App()\n"
            f"@app.job('t', max_attempts=1)\ndef t(job):\n{lines}"
        )

    def start(self, *command, **options):
        options = {"stdin": subprocess.DEVNULL, "text": True, "env": self._environment} | options
        self.processes.append(subprocess.Popen([*map(str, command)], **options))
        return self.processes[-1]

    def worker(self, *flags, under=(), **options):
        app = [] if "--exec" in flags else ["--app", "tasks:app"]
        return self.start(*under, *SEQCTL, "worker", *app, *flags, **options)

    def python(self, code, **options):
        return self.start(sys.executable, "-c", dedent(code), **options)

    def states(self):
        return [job.state for page in self.app.stores.jobs.scan(Scope()) for job in page]

    def draining(self):
        return any(worker.draining for worker in WorkerRegistry(self.app.stores.db).all())

    def close(self):
        for process in self.processes:
            with process:
                family = psutil.Process(process.pid).children(True) if process.poll() is None else []
                process.kill()
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
        self.app.close()
