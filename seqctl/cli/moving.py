"""seqctl queues move"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing

import typer

from seqctl.admin.move import Move
from seqctl.cli import flags, output
from seqctl.cli.advice import on_store
from seqctl.cli.progress import run_batches
from seqctl.cli.writes import Write, report
from seqctl.errors import MissingTablesError
from seqctl.monitor import names
from seqctl.policy.text import plural
from seqctl.stores import Stores


def move(queues: Sequence[str], to: str, write: Write, *, wait_ms: float, force: bool) -> None:
    app = flags.connect(messages=True)
    with closing(Stores.for_messages_at(to, app.settings)) as target:
        try:
            target.layout()
            target.driver.dead.ledger.require("Moves")
        except MissingTablesError as error:  # the `init` that it suggests is for the target
            raise MissingTablesError(
                on_store(str(error), {"db_dsn": to, "backend": target.backend})
            ) from None
        moving = Move(app.stores, target, queues, force=force)
        for queue in queues:
            names.require(app.stores, app.settings, queue=queue)
        _move(moving, target.driver.label, write, wait_ms)


def _move(moving: Move, label: str, write: Write, wait_ms: float) -> None:
    counts, unfinished = moving.counts(), sum(batch.size for batch in moving.unfinished())
    live, dead = sum(c.depth for c in counts.values()), sum(c.dead for c in counts.values())
    total = live + dead + unfinished
    what = f"{plural(live, 'message')} and {plural(dead, 'dead letter')}"
    what += f", with {unfinished:,} from an unfinished move," * bool(unfinished) + f" to {label}"
    rows = ([queue, output.count(count.depth), output.count(count.dead)] for queue, count in counts.items())
    preview = output.table(["QUEUE", "DEPTH", "DEAD"], rows, right=["DEPTH", "DEAD"]) if counts else []
    moved = left = 0
    if total and write.confirm(f"move {what}", preview):
        rest = "Run it again for the rest: until then, one batch may wait where no worker sees it."
        moved = run_batches("Move", total, moving.run(wait_ms), rest)
        left = sum(count.depth + count.dead for count in moving.counts().values())
    elsewhere: Counter[str] = Counter()
    for batch in moving.bound_elsewhere():
        elsewhere[batch.target.label] += batch.size

    if write.dry_run:
        text = f"Would move {what}. Nothing changed."
    elif moved == total:
        text = f"Moved {what}."
    else:
        text = f"Moved {moved:,} to {label}."
        if moved + left != total:
            text += f" There were {total:,}, but workers, producers or another move were busy too."
    if left:
        text += f" Left {left:,}: in flight, or sent meanwhile."
    report(
        text, matched=total, changed=moved, moved=moved, left=left + elsewhere.total(), dry_run=write.dry_run
    )
    if left:
        output.hint("Run it again for those. If no worker is running them, add --force.")
    for other, count in elsewhere.items():
        output.hint(
            f"Another move took {count:,} for {other}, and has not finished. Run that one again. "
            "If that store is gone for good, add --force to this one."
        )
    if (left or elsewhere) and not write.dry_run:
        raise typer.Exit(1)
