"""seqctl health"""

from typing import Annotated

import typer

from seqctl.cli import flags, inputs, output
from seqctl.db.pauses import Pause
from seqctl.monitor import health as checks
from seqctl.monitor import remote
from seqctl.monitor.overview import read_overview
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
    """Check the queues against thresholds, for a probe or a cron job.

    Exits 1 when one is crossed, and 3 when the store cannot be reached. Unless --min-workers is given, it also
    fails when work has waited a minute and no live worker is seen to take it.
    --url uses SEQ_ADMIN_TOKEN, or else SEQ_ADMIN_KEY.

    Example:
      seqctl health --max-age 5m --max-dead 0 --min-workers 1
    """
    limits = checks.Thresholds(inputs.duration(max_age), max_depth, max_dead, min_workers)
    if url is None:
        document = checks.document(read_overview(flags.connect().stores))
    else:
        document = remote.fetch(url, flags.settings(), lambda label: output.hint(f"Store: {label}"))
    problems = checks.problems(document, limits)
    if flags.given.json:
        output.show_json(document | {"ok": not problems, "problems": problems})
    else:
        rows: list[list[output.Span]] = [
            [
                row["queue"],
                kind,
                f"{row['depth']:,}",
                "-" if row["oldestMs"] is None else format_age(row["oldestMs"]),
            ]
            for kind, key in (("messages", "queues"), ("jobs", "job_queues"))
            for row in document.get(key, ())
        ]
        headers, unseen = ["QUEUE", "KIND", "DEPTH", "OLDEST"], document.get("unseen", ())
        output.show(
            output.table(headers, rows, right=headers[2:])
            if rows
            else ["No queue shown has work." if unseen else "Every queue is empty."]
        )
        if runs := [[name, at or "never"] for name, at in document["jobs"].items()]:
            output.show(["", *output.table(["SCHEDULE", "LAST RUN"], runs)])
        paused = document.get("paused_queues", {}).items()
        output.show((Pause(reason).describe(queue), output.WARN) for queue, reason in paused)
        live = "unknown" if document.get("workers") is None else document["workers"]
        verdict = [(f"Unhealthy: {problem}", output.BAD) for problem in problems] or [
            ("No threshold is crossed.", "")
        ]
        output.show(["", (f"Live workers: {live}", output.BAD if live == 0 else ""), *verdict])
    if problems:
        raise typer.Exit(1)
