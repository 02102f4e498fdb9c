"""The flags with which `history` and `tail` choose queues and types."""

from typing import Annotated

import typer

from seqctl.cli.selecting import Once, once
from seqctl.monitor.history import Only


def series_flags(
    queue: Annotated[Once, typer.Option("--queue", "-q", metavar="Q", help="Only this queue.")] = None,
    type: Annotated[Once, typer.Option(metavar="T", help="Only this job type or schedule.")] = None,
) -> Only:
    return Only(**once(queue=queue, type=type))
