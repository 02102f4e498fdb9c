"""seqctl schedules"""

import sys
from contextlib import redirect_stdout
from shlex import quote
from typing import Annotated

import typer

from seqctl.cli import flags, output
from seqctl.cli.schedule_table import disagreements, schedule_table
from seqctl.cli.worker import load_app
from seqctl.cli.writes import report
from seqctl.errors import InvalidInputError, NotFoundError, SeqctlError, suggestion
from seqctl.policy.text import headline
from seqctl.schedules.record import ScheduleRecord
from seqctl.schedules.registrar import declaration_of
from seqctl.schedules.roster import record_of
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

    Where live workers disagree on one, it says who declares what.

    Example:
      seqctl schedules list
    """
    app = flags.connect()
    records = ScheduleStore(app.stores.database("Schedules")).all()
    if flags.given.json:
        output.show_json_array(record.as_json() for record in records)
    elif records:
        output.show([*schedule_table(records), *disagreements(records)])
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
    (handler,) = worker.pollers[0].source.handlers
    record = record_of(declaration_of(handler, loaded.settings.app_name), _named(ScheduleStore(db), name))
    assert record is not None
    detail = f": {headline(record.last_detail)}" if record.last_detail else "."
    report(f"{name} {'ran' if record.last_outcome == 'ok' else 'failed'}{detail}", **record.as_json())
    if record.last_outcome != "ok":
        raise typer.Exit(1)


@flags.command(commands)
def remove(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    of: flags.OfAppFlag = None,
) -> None:
    """Forget a schedule that no live worker declares.

    Use it for a retired schedule, or one whose app is gone. If a worker declares it again, it starts as new.

    Example:
      seqctl schedules remove nightly --of shop
    """
    store = ScheduleStore(flags.connect().stores.database("Schedules"))
    namesakes = _named(store, name)
    records = [record for record in namesakes if of in (None, record.app)]
    if len(records) != 1:
        apps = " or ".join(f"--of {quote(record.app)}" for record in namesakes)
        raise InvalidInputError(f"Say whose schedule {name!r} to remove: {apps}.")
    (record,) = records
    if record.declarers:
        raise SeqctlError(
            f"A live worker declares {record.label}, and would add it again. Take it out of the code first."
        )
    store.remove(record)
    report(f"Removed the schedule {record.label}.", **record.as_json())


def _named(store: ScheduleStore, name: str) -> list[ScheduleRecord]:
    records = store.all()
    if found := [record for record in records if record.name == name]:
        return found
    raise NotFoundError(f"There is no schedule {name!r}.{suggestion(name, (r.name for r in records))}")
