"""seqctl types"""

from collections.abc import Iterator, Sequence

from seqctl.cli import flags, output
from seqctl.cli.output import DIM, WARN
from seqctl.monitor.types import TypeStatus, describe_limits, read_types
from seqctl.policy.units import format_duration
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


def _table(found: Sequence[TypeStatus]) -> Iterator[output.Line]:
    has_names = any(type.record.app != UNNAMED for type in found)

    def cells(type: TypeStatus) -> list[output.Span]:
        record, rate = type.record, type.record.rate
        return [
            record.type,
            *[record.app] * has_names,
            ", ".join(type.queues) + " (paused)" * type.paused,
            f"{record.concurrency:,}" if record.concurrency else ("-", DIM),
            f"{rate.max:,}/{format_duration(rate.per_ms)}" if rate else ("-", DIM),
            (type.source, WARN if type.disagree else "" if type.versions else DIM),
        ]

    headers = ["TYPE", *["APP"] * has_names, "QUEUES", "AT ONCE", "RATE", "SOURCE"]
    return output.table(
        headers, map(cells, found), right=["AT ONCE", "RATE"], cut=["TYPE", "QUEUES", "SOURCE"]
    )


def _disagreement(type: TypeStatus) -> Iterator[output.Line]:
    if type.disagree:
        yield ""
        yield (f"The workers of {type.record.type} disagree:", WARN)
        for version in type.versions:
            limits = describe_limits(version.concurrency, version.rate)
            yield from output.wrapped(f"  queue {version.queue}, {limits}: {version.who}")
