"""seqctl worker"""

import gc
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seqctl.app import App
from seqctl.cli import flags
from seqctl.errors import InvalidInputError, StoreError
from seqctl.handlers.loading import load_attribute
from seqctl.monitor import names
from seqctl.monitor.findings import left_waiting
from seqctl.policy.units import parse_duration
from seqctl.settings import VARIABLES, load_settings

if TYPE_CHECKING:
    from seqctl.worker.worker import Worker

commands = flags.new_app()

_SILENT_LEASES = 2  # a child that is silent for this long has lost its work anyway


def load_app(*, imported: bool = True) -> App:
    """The user's app with the flags applied, or an empty one when none is set."""
    given = flags.given.settings
    settings = load_settings(**given)
    # Other apps in this process, and the commands that it runs, must find the same store.
    os.environ.update({VARIABLES.get(name, "SEQ_CONFIG"): str(value) for name, value in given.items()})
    app = (
        load_attribute(settings.app, settings.path and settings.path.parent)
        if settings.app and imported
        else App()
    )
    if not isinstance(app, App):
        raise InvalidInputError(f"{settings.app} is a {type(app).__name__}, not a seqctl.App.")
    if given:
        app.configure(**given)
    flags.announce(app.stores)
    return app


@flags.command(commands)
def worker(
    app: flags.AppFlag = None,
    queue: Annotated[
        list[str] | None, typer.Option("--queue", "-q", metavar="Q", help="Only this queue; repeatable.")
    ] = None,
    concurrency: flags.ConcurrencyFlag = None,
    processes: Annotated[
        int | None, typer.Option(min=1, max=256, metavar="N", help="Supervise this many workers.")
    ] = None,
    lease: Annotated[
        str, typer.Option(metavar="D", help="How long a lost worker's jobs stay claimed.")
    ] = "30s",
    grace: Annotated[str, typer.Option(metavar="D", help="How long SIGTERM waits for running work.")] = "30s",
    drain: Annotated[
        bool,
        typer.Option("--drain", help="Exit when no work is left, now or later, unless paused or offline."),
    ] = False,
    burst: Annotated[bool, typer.Option("--burst", help="Exit when nothing is due now.")] = False,
    exec: Annotated[
        str | None,
        typer.Option(
            metavar="CMD", help="Run this, payload on stdin. Exit 0 is done, 65 gives up, others retry."
        ),
    ] = None,
    http: Annotated[str | None, typer.Option(metavar="URL", help="POST each payload here.")] = None,
    type: Annotated[
        str | None, typer.Option(metavar="T", help="The job type to handle; else the messages of -q.")
    ] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve health and metrics.")] = None,
) -> None:
    """Run a worker in the foreground.

    SIGTERM or Ctrl-C lets running work finish within the grace and hands the rest back. A second one exits at
    once.

    Example:
      seqctl worker --app tasks:app --concurrency 20
      seqctl worker -q thumbnails --exec ./resize.sh
    """
    from seqctl.worker.assemble import WorkerOptions
    from seqctl.worker.log import Log
    from seqctl.worker.supervised import LINE_VARIABLE, report_to_supervisor
    from seqctl.worker.supervisor import Supervisor

    as_json = flags.given.json
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    log = Log(sys.stdout if as_json else sys.stderr, as_json=as_json, colour=colour)
    choices = WorkerOptions(
        queues=queue or (),
        drain=drain,
        burst=burst,
        lease_ms=parse_duration(lease),
        grace_ms=parse_duration(grace),
        exec=exec,
        http=http,
        type=type,
        log=log,
        exec_stdout=2 if as_json else None,
    )
    supervised = LINE_VARIABLE in os.environ
    flags.note(app=app, concurrency=concurrency)
    if processes and not supervised:
        supervisor = Supervisor(
            [sys.executable, "-m", "seqctl", *flags.given.arguments],
            processes,
            log,
            silent_s=_SILENT_LEASES * choices.lease_ms / 1000 + 1,
            grace_s=choices.grace_ms / 1000,
            draining=drain or burst,
        )
        if listen:
            _serve(listen, load_app(imported=not choices.external), log, supervisor.trouble, None)
        raise typer.Exit(supervisor.run())
    loaded = load_app(imported=not choices.external)
    if loaded.stores.backend == "memory":
        log.note("warning", "SEQ_QUEUE=memory: only this process can send to it or see it.", level="warning")
    running = loaded.worker(**vars(choices))
    for name in choices.queues if choices.external and not type and loaded.stores.db else ():
        if names.has_jobs(loaded.stores, name):
            log.note(
                "warning", f"{name} has jobs, but without --type this takes only messages", level="warning"
            )
    report_to_supervisor(running)
    if listen and not supervised:
        _serve(listen, loaded, log, running.unready, lambda: {running.id: running.report()})
    _tune_interpreter()
    flags.given.exit_hard = True
    running.run()
    flags.given.exit_hard = running.left_code_running
    if running.drained and not supervised:
        _report_leftovers(loaded, running)


def _report_leftovers(app: App, worker: "Worker") -> None:
    """A worker that ends by itself must not leave the impression that nothing is waiting."""
    queues = {queue for poller in worker.pollers for queue in poller.source.slots}
    with suppress(StoreError):  # the work is done, so this is no reason to fail
        if left := left_waiting(app.stores, queues if worker.log.totals() else None):
            worker.log.note("waiting", f"{left}. For the reason, run: seqctl status", level="warning")


def _tune_interpreter() -> None:
    """The process is ours here, which it is not in `app.run()`."""
    gc.freeze()  # what is loaded stays, so full collections need not walk it
    sys.setswitchinterval(
        0.0005
    )  # a poller needs the GIL several times a round trip, and would wait 5 ms for each


def _serve(listen: str, app: App, log: Any, trouble: Any, reports: Any) -> None:
    from seqctl.monitor.server import Server

    log.note("listening", Server(app.stores, app.settings, trouble, reports).start(listen))
