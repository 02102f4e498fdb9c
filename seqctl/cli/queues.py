"""seqctl queues"""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

import typer

from seqctl.cli import flags, inputs, message_changes, message_views, output, views
from seqctl.cli.message_views import Queue, Queues
from seqctl.cli.watch import Watch, watch
from seqctl.cli.writes import report
from seqctl.errors import InvalidInputError
from seqctl.monitor import names
from seqctl.monitor.overview import Overview, read_overview
from seqctl.monitor.trends import Trends
from seqctl.policy import consumers
from seqctl.policy.text import storable
from seqctl.policy.units import format_duration
from seqctl.worker.registry import WorkerRegistry

commands = flags.new_app(no_args_is_help=True)


@flags.callback(commands)
def queues() -> None:
    """Watch and pause queues, and work with messages by hand.

    Example:
      seqctl queues stats
    """


@flags.command(commands)
def stats(queues: Queues = None, live: Watch = False) -> None:
    """Show the depth and the oldest item of each queue.

    Depth counts what is ready, delayed or active. Oldest is how long the first ready item has been ready.

    Example:
      seqctl queues stats seq_email --watch
    """
    app = flags.connect()
    for why in app.stores.unseen():
        output.hint(why)
    for batch in app.driver.moves.outbox():
        output.hint(
            f"Not shown: {batch.size:,} that a move took for {batch.target.label}. If it has stopped, run it again."
        )
    for queue in queues or ():
        names.require(app.stores, app.settings, queue=queue)

    def as_json(overview: Overview, trends: Trends | None) -> list[dict[str, Any]]:
        return [row.as_json() | (trends[row.key].as_json() if trends else {}) for row in overview.queues]

    def as_lines(overview: Overview, trends: Trends | None) -> Iterator[output.Line]:
        return chain(views.queues(overview.queues, trends), views.pauses(overview.queues, overview.now))

    if live:
        watch(lambda: read_overview(app.stores, queues), as_lines, as_json, app.stores.label)
    elif flags.given.json:
        output.show_json_array(as_json(read_overview(app.stores, queues), None))
    else:
        output.show(as_lines(read_overview(app.stores, queues), None))


@flags.command(commands)
def workers() -> None:
    """Show the workers, and what each is running.

    One that has been silent for 5 seconds shows as lost, for an hour.

    Example:
      seqctl queues workers
    """
    records = WorkerRegistry(flags.connect().stores.database("Workers' records")).all()
    if flags.given.json:
        output.show_json_array(worker.as_json() for worker in records)
    elif records:
        output.show(views.workers(records))
    else:
        output.say("No worker is running. Start one with: seqctl worker")


@flags.command(commands)
def pause(
    queue: Queue,
    length: Annotated[str | None, typer.Option("--for", metavar="D", help="Resume after this long.")] = None,
    reason: Annotated[str | None, typer.Option(metavar="R", help="Shown wherever the queue is.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Pause it even if nothing has used it yet.")] = False,
) -> None:
    """Stop all seqctl workers claiming from a queue.

    What is running finishes, and producers carry on.

    Example:
      seqctl queues pause seq_webhooks --for 30m --reason 'receiver is down'
    """
    for_ms = inputs.duration(length)
    app = flags.connect()
    names.refuse_type_or_schedule(app.stores, app.settings, queue)
    if not force:
        names.require(
            app.stores, app.settings, queue=queue, advice=" To pause it ahead of its first use, add --force."
        )
    only_jobs = app.stores.messages_are_private
    of_messages = queue in consumers.BUILT_IN_QUEUES or queue in app.settings.queues or not force
    if only_jobs and of_messages and not names.has_jobs(app.stores, queue):
        raise InvalidInputError(
            f"{queue} has no jobs, and with SEQ_QUEUE=memory no command can pause messages."
        )
    app.stores.pause(queue, for_ms, reason and storable(reason, 200))
    until = f"for {format_duration(for_ms)}" if for_ms is not None else f"until: seqctl queues resume {queue}"
    what = f"the jobs of {queue}, and none of its messages," if only_jobs else queue
    report(
        f"Paused {what} {until}", queue=queue, paused=True, for_ms=for_ms, reason=reason, only_jobs=only_jobs
    )


@flags.command(commands)
def resume(queue: Queue) -> None:
    """Let workers claim from a paused queue again.

    Example:
      seqctl queues resume seq_webhooks
    """
    app = flags.connect()
    if not (resumed := app.stores.resume(queue)):
        names.require(app.stores, app.settings, queue=queue)
    report(f"Resumed {queue}." if resumed else f"{queue} was not paused.", queue=queue, resumed=resumed)


for command in (
    message_changes.send,
    message_views.peek,
    message_views.show,
    message_views.why,
    message_changes.read,
    message_changes.release,
    message_changes.delete,
    message_changes.archive,
    message_changes.purge,
    message_changes.move,
):
    flags.command(commands)(command)
