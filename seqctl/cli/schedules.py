"""seqctl schedules"""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from seqctl.cli import flags, output, views
from seqctl.cli.worker import load_app
from seqctl.cli.writes import report
from seqctl.errors import SeqctlError
from seqctl.policy.text import headline
from seqctl.schedules.store import ScheduleStore

commands = flags.new_app(no_args_is_help=True)


@flags.callback(commands)
def schedules() -> None:
    """See when schedules run, and run one now.

    Example:
      seqctl schedules list
    """


@flags.command(commands, "list")
def list_() -> None:
    """Show each schedule's last run, outcome and next run.

    Example:
      seqctl schedules list
    """
    app = flags.connect()
    records = ScheduleStore(app.stores.database("Schedules")).all()
    if flags.given.json:
        output.show_json_array(record.as_json() for record in records)
    elif records:
        output.show(views.schedules(records))
    else:
        output.say("No worker has declared a schedule.")
    if unknown := sorted(app.settings.schedules.keys() - {record.name for record in records}):
        output.hint(f"In seqctl.toml, but not yet started by any worker: {', '.join(unknown)}")


@flags.command(commands)
def run(name: Annotated[str, typer.Argument(metavar="NAME")], app: flags.AppFlag = None) -> None:
    """Run a schedule now, in this process.

    Example:
      seqctl schedules run reap
    """
    from seqctl.worker.log import Log

    flags.note(app=app)
    with redirect_stdout(sys.stderr if flags.given.json else sys.stdout):  # the app's prints are not JSON
        loaded, log = load_app(), Log()
        db = loaded.stores.database("Schedules")
        worker = loaded.worker(schedule=name, burst=True, log=log)
        try:
            worker.run()
        finally:
            flags.given.exit_hard = worker.left_code_running
    if log.totals().keys() <= {"released"}:
        raise SeqctlError(f"{name} did not run: a worker is running it now, or it was interrupted.")
    record = next(record for record in ScheduleStore(db).all() if record.name == name)
    detail = f": {headline(record.last_detail)}" if record.last_detail else "."
    report(f"{name} {'ran' if record.last_outcome == 'ok' else 'failed'}{detail}", **record.as_json())
    if record.last_outcome != "ok":
        raise typer.Exit(1)
