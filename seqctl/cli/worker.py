"""seqctl worker"""

import atexit
import gc
import os
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seqctl.app import App
from seqctl.cli import flags
from seqctl.cli.app_store import is_another_store, name_in_source, refuse_mismatch
from seqctl.cli.output import hint
from seqctl.errors import InvalidInputError, StoreError
from seqctl.handlers.loading import load_attribute
from seqctl.monitor.leftovers import left_waiting
from seqctl.monitor.probes import has_pending_jobs, has_pending_work
from seqctl.policy.units import parse_duration
from seqctl.settings import SET_BY_FLAGS, VARIABLES, load_settings, settings_path
from seqctl.worker.error_reports import mask_error_reports
from seqctl.worker.log import Log
from seqctl.worker.options import WorkerOptions
from seqctl.worker.output import ProcessOutput
from seqctl.worker.process import refuse_green_threads, taking_signals
from seqctl.worker.reaper import adopts_orphans, fork_under_reaper
from seqctl.worker.startup import build_when_store_is_up
from seqctl.worker.supervised import WAITING, SupervisorLink
from seqctl.worker.supervisor import Supervisor

if TYPE_CHECKING:
    from seqctl.worker.worker import Worker

commands = flags.new_app()

_SILENT_LEASES = 2  # a child that is silent for this long has lost its work anyway
# Tells children, who write to a pipe, that a terminal is behind it.
_COLOUR_VARIABLE = "SEQCTL_SUPERVISOR_COLOUR"


def load_app(*, imported: bool = True) -> App:
    """The user's app with the flags applied, or an empty one when none is set."""
    given = flags.given.settings
    settings = load_settings(**given)
    # Other apps in this process, and the commands that it runs, must find the same store.
    exported = {VARIABLES.get(name, "SEQ_CONFIG"): str(value) for name, value in given.items()}
    inherited = os.environ.get(SET_BY_FLAGS, "").split()
    os.environ.update(exported | {SET_BY_FLAGS: " ".join(sorted({*inherited, *exported}))})
    try:
        folder = settings.path and settings.path.parent
        app = load_attribute(settings.app, folder) if settings.app and imported else App()
    finally:  # patching can also make the import itself fail, with an error that does not say why
        refuse_green_threads()
    if not isinstance(app, App):
        raise InvalidInputError(f"{settings.app} is a {type(app).__name__}, not a seqctl.App.")
    if given:
        app.configure(**given)
    if not imported:
        app.configure(name=name_in_source(settings))
    if settings_path(given.get("config")) and settings.store_name() and "db_dsn" not in settings.overridden:
        refuse_mismatch(settings, app.settings)  # whoever names a file means its store
    flags.announce(app.stores)
    if settings.store_name() and is_another_store(settings, app.settings):
        hint(f"App(...) overrides the settings, which name {settings.store_name()}.")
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
    if adopts_orphans():
        fork_under_reaper()
    flags.note(app=app, concurrency=concurrency)
    supervisor = SupervisorLink.from_environment()
    supervised = supervisor is not None
    log, stdout = _open_log(supervised)
    with taking_signals(_exit_before_work):
        options = WorkerOptions(
            queues=queue or (),
            drain=drain,
            burst=burst,
            lease_ms=parse_duration(lease),
            grace_ms=parse_duration(grace),
            exec=exec,
            http=http,
            type=type,
            log=log,
            supervisor=supervisor,
        )
        if processes and not supervised:
            raise typer.Exit(_supervise(processes, options, listen, stdout))
        loaded, running = _build(options, None if supervised else listen)
        if running is None:
            return
        _tune_interpreter()
        flags.given.exit_hard = True
        running.run()
    flags.given.exit_hard = running.left_code_running
    if running.drained and not supervised:
        _report_leftovers(loaded, running)


def _open_log(supervised: bool) -> tuple[Log, int | None]:
    """Make this process's output non-blocking. Returns the log, and the stdout to give to child workers."""
    as_json = flags.given.json
    if not supervised:
        os.environ[_COLOUR_VARIABLE] = "1" if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else ""
    colour = bool(os.environ.get(_COLOUR_VARIABLE))
    if sys.stderr is not sys.__stderr__:  # a program is running this command, and captures its output
        return Log(sys.stdout if as_json else sys.stderr, as_json=as_json), None
    output = ProcessOutput(as_json=as_json, relayed=supervised)
    mask_error_reports()
    flags.given.before_exit = output.close
    atexit.register(output.close)  # before the app is imported, so that it runs after the app's own
    return Log(output.log, as_json=as_json, colour=colour), output.stdout


def _exit_before_work() -> None:
    """Exit at once on a stop signal during start-up. The app that is being imported could swallow an exception."""
    flags.given.before_exit()
    os._exit(0)


def _supervise(processes: int, options: WorkerOptions, listen: str | None, stdout: int | None) -> int:
    supervisor = Supervisor(
        [sys.executable, "-m", "seqctl", *flags.given.arguments],
        processes,
        options.log,
        stdout=stdout,
        silent_s=_SILENT_LEASES * options.lease_ms / 1000 + 1,
        grace_s=options.grace_ms / 1000,
        draining=options.drain or options.burst,
    )
    if listen:
        _serve(listen, load_app(imported=not options.external), options.log, supervisor.last_error, None)
    return supervisor.run()


def _build(options: WorkerOptions, listen: str | None) -> tuple[App, "Worker | None"]:
    """Import the app, serve its health, and make its worker. There is none if it was stopped before that."""
    app, log = load_app(imported=not options.external), options.log
    worker: Worker | None = None
    if app.stores.messages_are_private:
        log.note("warning", "SEQ_QUEUE=memory: only this process can send to it or see it.", level="warning")
    if listen:
        _serve(
            listen,
            app,
            log,
            lambda: worker.unready() if worker else "It is starting.",
            lambda: {worker.id: worker.report()} if worker else {},
        )
    worker = build_when_store_is_up(
        lambda: app.worker(**vars(options)),
        app.stores,
        log,
        wait=not (options.drain or options.burst),
        stopped=lambda: options.supervisor is not None and not options.supervisor.send(WAITING),
    )
    if worker and options.external and not options.type:
        with suppress(StoreError):  # a warning is no reason to fail
            for name in filter(partial(has_pending_jobs, app.stores), options.queues):
                log.note(
                    "warning",
                    f"{name} has jobs, but without --type this takes only messages",
                    level="warning",
                )
    return app, worker


def _report_leftovers(app: App, worker: "Worker") -> None:
    """A worker that ends by itself must not leave the impression that nothing is waiting."""
    queues = {queue for poller in worker.pollers for queue in poller.source.slots}
    with suppress(StoreError):  # the work is done, so this is no reason to fail
        worked = bool(worker.log.totals())  # if not, it may have been given the wrong queue, so look at all
        if worked and not has_pending_work(app.stores, queues):
            return  # without counting every queue in the store
        if left := left_waiting(app.stores, queues if worked else None):
            worker.log.note("waiting", f"{left}. For the reason, run: seqctl status", level="warning")


def _tune_interpreter() -> None:
    """Process-wide settings, which `app.run()` must not change in a program that is not ours."""
    gc.freeze()  # what is loaded stays, so full collections need not walk it
    # A poller needs the GIL several times a round trip, and by default would wait 5 ms for each.
    sys.setswitchinterval(0.0005)


def _serve(listen: str, app: App, log: Log, last_error: Any, reports: Any) -> None:
    from seqctl.monitor.server import Server

    log.note("listening", Server(app.stores, app.settings, last_error, reports).start(listen))
