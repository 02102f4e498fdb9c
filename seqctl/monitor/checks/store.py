"""Trouble with the stores themselves, and with our view of them."""

from collections.abc import Iterator

from seqctl.monitor.finding import Finding
from seqctl.monitor.overview import Overview
from seqctl.policy.text import plural
from seqctl.policy.units import format_age
from seqctl.stores import Stores

OLD_TRANSACTION_MS = 300_000
OLD_TRANSACTION_WRITES = 100_000  # transactions since it began
UNFINISHED_MOVE_MS = 60_000


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    # A check that cannot see the work must not pass for a healthy one.
    for why in overview.unseen:
        yield Finding("unseen", f"The queues cannot be checked in full. {why}", severity="critical")
    for text, command, critical in stores.driver.warnings():
        yield Finding(stores.backend, text, command, "critical" if critical else "warning")
    yield from _old_transaction(stores, overview)
    yield from _unfinished_moves(stores)


def _old_transaction(stores: Stores, overview: Overview) -> Iterator[Finding]:
    db = stores.db
    for pid, age_ms, writes, name in db.rows(db.queries("db")("oldest_transaction")) if db else ():
        if (age_ms or 0) > OLD_TRANSACTION_MS or writes > OLD_TRANSACTION_WRITES:
            age = f"for {format_age(age_ms)}" if age_ms else f"through {writes:,} others"
            who = f"pid {pid}, {name}" if name else f"pid {pid}"
            yield Finding(
                "old_transaction",
                f"A transaction ({who}) has been open {age}. It holds back vacuum, which slows every claim.",
                f"psql \"$SEQ_DB_DSN\" -c 'select pg_terminate_backend({pid})'",
                since=age_ms and overview.ago(age_ms),
            )


def _unfinished_moves(stores: Stores) -> Iterator[Finding]:
    """A move that was killed can leave a batch in the outbox, where no worker sees it."""
    batches = stores.driver.moves.outbox()
    now = stores.driver.dead.now() if batches else 0
    left = [batch for batch in batches if now - batch.taken_at >= UNFINISHED_MOVE_MS * 1000]
    for target in dict.fromkeys(batch.target.label for batch in left):
        alike = [batch for batch in left if batch.target.label == target]
        yield Finding(
            "unfinished_move",
            f"A move to {target} stopped halfway, and no worker sees "
            f"{plural(sum(batch.size for batch in alike), 'item')} that it took. "
            "Run that `seqctl queues move` again.",
            severity="critical",
            since=min(batch.taken_at for batch in alike),
        )
