"""The statements that end jobs: they keep results, write receipts and delete."""

import os
import socket
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from seqctl.db.batches import by_weight
from seqctl.db.queries import Queries, Statement
from seqctl.jobs.declarations import JobTypes, record_for
from seqctl.work.attempt import Attempt
from seqctl.work.handler import Handler

_HANDLER = attrgetter("handler")


class _Keeping(NamedTuple):
    """What the jobs of a type leave."""

    receipts: bool = True
    result_ms: float | None = None


_Group = tuple[_Keeping, Sequence[Any]]  # settlements of one type and outcome


def _kept(settlement: Any, keep_ms: float) -> tuple[str, dict[str, Any]]:
    """One job's id and fields for the statement `keep_results`."""
    result, result_error = settlement.kept_result
    fields = {"token": settlement.row.token, "keep": int(keep_ms * 1000)}
    return settlement.row.id, fields | {"result": result, "result_error": result_error}


@cache
def _process_name(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}".encode("ascii", "replace").decode()


class Endings:
    def __init__(self, queries: Queries, types: JobTypes) -> None:
        self._queries = queries
        self._types = types
        with_receipts = [name for name in ("write_receipts", "delete") if queries.text(name)]
        self._deletes = {True: with_receipts, False: ["delete_without_receipts"]}

    def statements(self, settlements: Sequence[Any]) -> list[Statement]:
        """For settlements whose outcome deletes the job. The statements return the ids of the jobs that went.

        Either all are a worker's attempts, whose handlers say what to keep, or none is, and the stored types do.
        """
        first = settlements[0]
        if isinstance(first, Attempt):
            groups, process = _by_handler(settlements), _process_name(os.getpid())
        else:
            groups, process = self._by_declaration(settlements), None
        statements: list[Statement] = []
        deleting: dict[tuple[str, bool], dict[str, int]] = {}
        for keeping, alike in groups:
            outcome, tokens = alike[0].outcome.kind, {s.row.id: s.row.token for s in alike}
            if (earlier := deleting.setdefault((outcome, keeping.receipts), tokens)) is not tokens:
                earlier |= tokens
            if keeping.result_ms:
                statements += self._keep_results(alike, keeping.result_ms, outcome=outcome, process=process)
        type = first.row.type if len(groups) == 1 else None
        for (outcome, receipts), tokens in deleting.items():
            for name in self._deletes[receipts]:
                statements.append(
                    self._queries(
                        name, ids=tokens.keys(), tokens=tokens, outcome=outcome, process=process, type=type
                    )
                )
        return statements

    def _keep_results(self, alike: Sequence[Any], keep_ms: float, **shared: Any) -> list[Statement]:
        kept = [_kept(settlement, keep_ms) for settlement in alike]
        parts = map(dict, by_weight(kept, lambda job: len(job[1]["result"] or ""), 1000))
        return [self._queries("keep_results", ids=part.keys(), kept=part, **shared) for part in parts]

    def _by_declaration(self, settlements: Sequence[Any]) -> list[_Group]:
        by_kind = defaultdict(list)
        for settlement in settlements:
            by_kind[settlement.row.queue, settlement.row.type, settlement.outcome.kind].append(settlement)
        records, groups = self._types.records(), list[_Group]()
        for (queue, type, _), alike in by_kind.items():
            record = record_for(records, queue, type)
            groups.append((_Keeping(record.receipts, record.keep_result_ms) if record else _Keeping(), alike))
        return groups


def _by_handler(attempts: Sequence[Attempt]) -> list[_Group]:
    """An attempt ends its job only by completing, so they all have one outcome."""
    if len(handlers := set(map(_HANDLER, attempts))) == 1:  # the usual case, with no loop in Python
        return [(_keeping_of(handlers.pop()), attempts)]
    by_handler = defaultdict(list)
    for attempt in attempts:
        by_handler[attempt.handler].append(attempt)
    return [(_keeping_of(handler), alike) for handler, alike in by_handler.items()]


def _keeping_of(handler: Handler) -> _Keeping:
    return _Keeping(handler.options.get("receipts", True), handler.options.get("keep_result_ms"))
