"""seqctl types"""

from collections.abc import Iterator, Sequence
from shlex import quote
from typing import Annotated

import typer

from seqctl.cli import flags, output
from seqctl.cli.output import DIM, WARN
from seqctl.cli.writes import report
from seqctl.errors import InvalidInputError, NotFoundError, SeqctlError, suggestion
from seqctl.monitor.types import TypeStatus, describe_limits, format_window, read_types
from seqctl.settings import UNNAMED

commands = flags.new_app(no_args_is_help=True)


@flags.callback(commands)
def types() -> None:
    """See each job type's queue and limits, and who set them.

    Example:
      seqctl types list
    """


@flags.command(commands, "list")
def list_() -> None:
    """Show what is in force for each job type, and which workers say so.

    A type's first queue is the one that new jobs go to. While live workers disagree, the strictest limits hold.

    Example:
      seqctl types list
    """
    found = read_types(flags.connect().stores)
    if flags.given.json:
        output.show_json_array(type.as_json() for type in found)
    elif found:
        output.show([*_table(found), *(line for type in found for line in _disagreement(type))])
    else:
        output.say("No worker has declared a job type.")


@flags.command(commands)
def remove(
    name: Annotated[str, typer.Argument(metavar="TYPE")],
    of: flags.OfAppFlag = None,
) -> None:
    """Forget the queue and limits of a type that no live worker declares.

    Use it when an app is gone, or has handed the type to another, so that new jobs no longer go to its queue. It
    removes no job.

    Example:
      seqctl types remove mail --of shop
    """
    stores = flags.connect().stores
    everything = read_types(stores)
    if not (of_type := [each for each in everything if each.record.type == name]):
        close = suggestion(name, (each.record.type for each in everything))
        raise NotFoundError(f"No worker has declared the type {name!r}.{close}")
    chosen = [each for each in of_type if of in (None, each.record.app)]
    if len(chosen) != 1:
        apps = " or ".join(f"--of {quote(each.record.app)}" for each in of_type)
        raise InvalidInputError(f"Say whose type {name!r} to remove: {apps}.")
    (type,) = chosen
    if type.versions or not stores.job_store().types.remove(type.record):
        raise SeqctlError(
            f"A live worker declares {name}, and would add it again. Take it out of the code first."
        )
    report(f"Removed the type {name} of {type.record.app}.", **type.as_json())


def _table(found: Sequence[TypeStatus]) -> Iterator[output.Line]:
    has_names = any(type.record.app != UNNAMED for type in found)

    def cells(type: TypeStatus) -> list[output.Span]:
        record, rate = type.record, type.record.rate
        return [
            record.type,
            *[record.app] * has_names,
            ", ".join(type.queues) + " (paused)" * type.paused,
            f"{record.concurrency:,}" if record.concurrency else ("-", DIM),
            f"{rate.max:,}/{format_window(rate)}" if rate else ("-", DIM),
            (type.source, WARN if type.disagree else "" if type.versions else DIM),
        ]

    headers = ["TYPE", *["APP"] * has_names, "QUEUES", "AT ONCE", "RATE", "SOURCE"]
    return output.table(
        headers, map(cells, found), right=["AT ONCE", "RATE"], cut=["TYPE", "QUEUES", "SOURCE"]
    )


def _disagreement(type: TypeStatus) -> Iterator[output.Line]:
    if len(type.versions) == 1 and (wanted := type.versions[0].queue) in type.queues[1:]:
        yield ""
        yield from output.wrapped(
            f"New jobs of {type.record.type} go to {wanted} once none in {type.record.queue} has an order key or a "
            "dedupe key."
        )
    if type.disagree:
        yield ""
        yield (f"The workers of {type.record.type} disagree:", WARN)
        for version in type.versions:
            limits = describe_limits(version.concurrency, version.rate)
            yield from output.wrapped(f"  queue {version.queue}, {limits}: {version.who}")
