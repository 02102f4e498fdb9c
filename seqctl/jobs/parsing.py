"""Reading a job back from a line of an export."""

from collections.abc import Mapping
from typing import Any

from seqctl.db.parameters import to_json
from seqctl.errors import InvalidInputError
from seqctl.jobs.history import Failure, write_history
from seqctl.jobs.record import STATES, JobRecord
from seqctl.policy import options
from seqctl.policy.text import MAX_TRACEBACK_CHARS, storable
from seqctl.policy.units import parse_time
from seqctl.records import common_fields, count_field


def parse_job(document: dict[str, Any]) -> JobRecord:
    common = common_fields(document, "last_error", "failed_at", allow_nul=True)
    if "type" not in document:
        raise InvalidInputError("The key 'type' is missing. For dead letters, use `seqctl dead import`.")
    names = ("type", "priority", "requires_network", "order_key", "dedupe_key", "external_id")
    given = options.check_all({name: document.get(name) for name in names}, names)
    if (state := str(document.get("state")).lower()) not in STATES:
        raise InvalidInputError(f"state must be one of {', '.join(STATES)}.")
    if state == "failed":
        stored_state = "failed"
    elif state in ("active", "detached") and "external_id" in given:
        stored_state = "detached"
    else:
        stored_state = "new" if "order_key" in given else "ready"
    run_at = parse_time(str(document.get("run_at") or document["created_at"]))
    try:
        overrides = options.check_all(document.get("overrides") or {}, options.OVERRIDES)
        history = write_history([_failure(entry) for entry in document.get("history") or ()])
    except (AttributeError, KeyError, TypeError):
        raise InvalidInputError("overrides or history is not as export writes it. Leave it out.") from None
    return JobRecord(
        *common[:-1],
        (common[-1] or run_at) if stored_state == "failed" else None,
        type=options.check("type", document["type"]),
        stored_state=stored_state,
        attempts=count_field(document, "attempts"),
        run_at=run_at,
        priority=given.get("priority", 0),
        requires_network=int(given.get("requires_network", True)),
        order_key=given.get("order_key"),
        dedupe_key=given.get("dedupe_key"),
        external_id=given["external_id"] if stored_state == "detached" else None,
        expires_at=parse_time(str(document["expires_at"])) if document.get("expires_at") else None,
        progress=None,
        overrides=to_json(overrides).decode() if overrides else None,
        history=history,
        started_at=parse_time(str(document["started_at"])) if document.get("started_at") else None,
        worker=storable(str(document["worker"]), 200) if document.get("worker") else None,
        imported_at=parse_time(str(document["imported_at"])) if document.get("imported_at") else None,
    )


def _failure(entry: Mapping[str, Any]) -> Failure:
    error, trace = (
        entry.get(key) and storable(str(entry[key]), MAX_TRACEBACK_CHARS) for key in Failure._fields[2:]
    )
    return Failure(parse_time(str(entry["at"])), count_field(entry, "attempt"), error, trace)
