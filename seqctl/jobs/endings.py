"""The statements that end jobs: they keep results, write receipts and delete."""

import json
import os
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from seqctl.db.batches import by_weight
from seqctl.db.queries import Queries, Statement
from seqctl.errors import InvalidInputError
from seqctl.jobs.declarations import JobTypes, record_for
from seqctl.policy import payloads
from seqctl.policy.outcomes import describe
from seqctl.policy.text import storable
from seqctl.work.attempt import Attempt


class _Keeping(NamedTuple):
    """What the jobs of a type leave."""

    receipts: bool = True
    result_ms: float | None = None


def _encoded(result: Any) -> tuple[str | None, str | None]:
    """A handler's result as JSON, or else why not. Both are ASCII, which a database of any encoding accepts."""
    try:
        raw = payloads.encode(result)
        return raw.decode() if raw.isascii() else json.dumps(json.loads(raw), separators=(",", ":")), None
    except InvalidInputError as error:
        reason = storable(str(error).replace(" payload", " result"))
    except (
        BaseException
    ) as error:  # encoding can run the user's code, which must not stop the job from ending
        reason = f"The result is not JSON: {describe(error)}"
    return None, reason.encode("ascii", "backslashreplace").decode()


def _kept(settlement: Any, keep_ms: float) -> tuple[str, dict[str, Any]]:
    """One job's id and fields for the statement `keep_results`."""
    result, result_error = _encoded(settlement.result)
    fields = {"token": settlement.row.token, "keep": int(keep_ms * 1000)}
    return settlement.row.id, fields | {"result": result, "result_error": result_error}


@cache
def _process_name(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}".encode("ascii", "replace").decode()


class Endings:
    def __init__(self, queries: Queries, types: JobTypes) -> None:
        self._queries = queries
        self._types = types

    def statements(self, settlements: Sequence[Any]) -> list[Statement]:
        """For settlements whose outcome deletes the job. The statements return the ids of the jobs that went."""
        first = settlements[0]
        process = _process_name(os.getpid()) if isinstance(first, Attempt) else None
        statements: list[Statement] = []
        deleting: dict[tuple[str, bool], dict[str, int]] = defaultdict(dict)
        groups = list(self._by_keeping(settlements))
        shared = {"process": process, "type": first.row.type if len(groups) == 1 else None}
        for keeping, alike in groups:
            outcome = alike[0].outcome.kind
            deleting[outcome, keeping.receipts].update({s.row.id: s.row.token for s in alike})
            if keeping.result_ms:
                kept = [_kept(settlement, keeping.result_ms) for settlement in alike]
                statements += [
                    self._queries(
                        "keep_results", ids=part.keys(), kept=part, outcome=outcome, process=process
                    )
                    for part in map(dict, by_weight(kept, lambda job: len(job[1]["result"] or ""), 1000))
                ]
        for (outcome, receipts), tokens in deleting.items():
            for name in ("write_receipts", "delete") if receipts else ("delete_without_receipts",):
                statements.append(
                    self._queries(name, ids=tokens.keys(), tokens=tokens, outcome=outcome, **shared)
                )
        return statements

    def _by_keeping(self, settlements: Sequence[Any]) -> Iterator[tuple[_Keeping, Sequence[Any]]]:
        """Groups of one type and outcome. A worker goes by its own handlers, and others by the stored declarations."""
        try:
            by_handler = defaultdict(list)
            for attempt in settlements:
                by_handler[attempt.handler].append(attempt)
        except AttributeError:
            yield from self._by_declaration(settlements)
            return
        for handler, attempts in by_handler.items():  # an attempt ends its job only by completing
            options = handler.options
            yield _Keeping(options.get("receipts", True), options.get("keep_result_ms")), attempts

    def _by_declaration(self, settlements: Sequence[Any]) -> Iterator[tuple[_Keeping, Sequence[Any]]]:
        groups = defaultdict(list)
        for settlement in settlements:
            groups[settlement.row.queue, settlement.row.type, settlement.outcome.kind].append(settlement)
        records = self._types.records()
        for (queue, type, _), alike in groups.items():
            record = record_for(records, queue, type)
            yield _Keeping(record.receipts, record.keep_result_ms) if record else _Keeping(), alike
