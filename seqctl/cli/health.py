"""seqctl health"""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from seqctl.cli import flags, inputs, output, views
from seqctl.monitor import health as checks
from seqctl.monitor import remote
from seqctl.monitor.findings import Examiner
from seqctl.monitor.overview import read_overview
from seqctl.policy.text import plural
from seqctl.policy.units import format_age

commands = flags.new_app()


@flags.command(commands)
def health(
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Ask a running seqctl or open-sequence.")
    ] = None,
    max_age: Annotated[
        str | None, typer.Option(metavar="D", help="Fail if a queue's oldest is older.")
    ] = None,
    max_depth: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Fail if a queue is deeper.")
    ] = None,
    max_dead: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Fail on more dead letters and failed jobs.")
    ] = None,
    min_workers: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Fail on fewer live workers.")
    ] = None,
) -> None:
    """Exit 1 if work is not getting done, for a probe or a cron job.

    That is when `seqctl status` has a critical finding, or when a threshold given here is crossed. Exits 3 when the
    store cannot be reached. With --min-workers 0, work may wait for a worker.
    --url uses SEQ_ADMIN_TOKEN, or else SEQ_ADMIN_KEY.

    Example:
      seqctl health --max-age 5m --max-dead 0 --min-workers 1
    """
    limits = checks.Thresholds(inputs.duration(max_age), max_depth, max_dead, min_workers)
    if url is None:
        stores = flags.connect().stores
        overview = read_overview(stores)
        document = checks.document(overview, Examiner(stores).examine(overview).findings)
    else:
        document = remote.fetch(url, flags.settings(), lambda label: output.hint(f"Store: {label}"))
    problems = checks.problems(document, limits)
    if flags.given.json:
        output.show_json(document | {"ok": not problems, "problems": problems})
    else:
        output.show([*_verdict(document, limits), "", *_tables(document)])
    if problems:
        raise typer.Exit(1)


def _verdict(document: dict[str, Any], limits: checks.Thresholds) -> Iterator[output.Line]:
    replaced, crossed = limits.replaced(), checks.crossed(document, limits)
    yield from views.findings(f for f in checks.findings_of(document) if f.code not in replaced)
    if critical := checks.critical(document, limits):
        crossed.insert(0, f"{plural(len(critical), 'critical finding')}.")
    yield from ((f"Unhealthy: {problem}", output.BAD) for problem in crossed)
    if not crossed:
        yield ("Healthy: nothing is critical, and no threshold is crossed.", output.GOOD)


def _tables(document: dict[str, Any]) -> Iterator[output.Line]:
    rows = [
        [
            row["queue"],
            kind,
            f"{row['depth']:,}",
            "-" if row["oldestMs"] is None else format_age(row["oldestMs"]),
        ]
        for kind, key in (("messages", "queues"), ("jobs", "job_queues"))
        for row in document.get(key, ())
    ]
    if rows:
        yield from output.table(["QUEUE", "KIND", "DEPTH", "OLDEST"], rows, right=["DEPTH", "OLDEST"])
    else:
        yield "No queue shown has work." if document.get("unseen") else "Every queue is empty."
    if runs := [[name, at or "never"] for name, at in document["jobs"].items()]:
        yield from ["", *output.table(["SCHEDULE", "LAST RUN"], runs)]
    live = "?" if document.get("workers") is None else document["workers"]
    yield ""
    yield f"Live workers: {live}", output.BAD if live == 0 else ""
