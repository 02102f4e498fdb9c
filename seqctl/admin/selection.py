"""Choosing records by id or by filter, and grouping them by cause."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from seqctl.db.parameters import to_json
from seqctl.errors import InvalidInputError
from seqctl.policy import payloads
from seqctl.policy.causes import ID_LENGTH, cause_of
from seqctl.policy.ids import number_of
from seqctl.policy.text import redact
from seqctl.policy.units import format_time, parse_moment
from seqctl.records import AdminStore, Record, Scope

Test = Callable[[Record], bool]

MAX_CAUSES = 10_000
_SAMPLE = 5
_MISSING = object()
_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Selection:
    """Every condition that is set must hold."""

    ids: Sequence[str] | None = None
    queue: str | None = None
    type: str | None = None
    state: str | None = None
    cause: str | None = None
    error: str | None = None
    where: Sequence[str] = ()
    since: str | None = None
    until: str | None = None
    limit: int | None = None
    has_error: bool = False

    def __post_init__(self) -> None:
        filters = {name: getattr(self, name) for name in ("queue", "type", "state", "cause", "error")}
        filters |= {"since": self.since, "until": self.until}
        for name, value in filters.items():
            if value is not None and not value.strip():
                raise InvalidInputError(f"--{name} is empty. Is a shell variable unset?")
        if any(not id.strip() for id in self.ids or ()):
            raise InvalidInputError("An id is empty. Is a shell variable unset?")
        for condition in self.where:
            parse_where(condition)

    @property
    def filtered(self) -> bool:
        return any(
            (self.queue, self.type, self.state, self.cause, self.error, self.where, self.since, self.until)
        )

    @property
    def narrowed(self) -> bool:
        """Whether an id that exists may still be left out."""
        return self.filtered or self.limit is not None

    @property
    def scope(self) -> Scope:
        numbers = None if self.ids is None else array("q", sorted({number_of(id) for id in self.ids}))
        return Scope(numbers, self.queue, self.type, self.state)

    def records(self, store: AdminStore) -> Iterator[Record]:
        now = store.now() if self.since or self.until else 0
        since = parse_moment(self.since, now) if self.since else 0
        until = parse_moment(self.until, now) + 999 if self.until else 2**63  # times are shown in ms
        scope = self.scope._replace(
            since=since, needs_content=bool(self.where or self.error or self.has_error)
        )
        found: Iterator[Record] = chain.from_iterable(store.scan(scope))
        for test in self._tests(store, since, until):
            found = filter(test, found)
        return islice(found, self.limit)

    def _tests(self, store: AdminStore, since: int, until: int) -> Iterator[Test]:
        # "7" and "0000000000000007" have one number, but are ids of different stores.
        if self.ids is not None:
            ids = {id.strip() for id in self.ids}
            yield lambda record: record.id in ids
        if self.since or self.until:
            yield lambda record: (at := record.last_event_at) is not None and since <= at <= until
        if self.has_error:
            yield lambda record: record.error is not None
        if self.error:
            text = self.error.casefold()
            yield lambda record: text in (record.error or "").casefold()
        if self.cause:
            cause = self._whole_cause(store, self.cause.strip().lower())
            yield lambda record: cause_of(record.error).id == cause
        yield from map(parse_where, self.where)

    def _whole_cause(self, store: AdminStore, prefix: str) -> str:
        """The id of the one cause that begins so, among the records that the other conditions leave."""
        if len(prefix) >= ID_LENGTH:
            return prefix
        ids = (cause_of(record.error).id for record in replace(self, cause=None, limit=None).records(store))
        found = sorted({id for id in ids if id.startswith(prefix)})
        if len(found) > 1:
            listed = ", ".join(found[:_SAMPLE]) + ", ..." * (len(found) > _SAMPLE)
            raise InvalidInputError(
                f"{len(found):,} causes begin with {prefix}: {listed}. Give more of the id."
            )
        return found[0] if found else prefix


def _steps(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path.strip().removeprefix("$"))


def _value_at(raw: bytes, steps: Sequence[str]) -> Any:
    value: Any = payloads.readable(raw)
    if steps[0] == "payload" and not (isinstance(value, dict) and "payload" in value):
        value = {"payload": value}  # the path as it reads in --json output
    for step in steps:
        try:
            value = value[int(step) if isinstance(value, list) else step]
        except (LookupError, TypeError, ValueError):
            return _MISSING
    return value


def parse_path(path: str) -> Callable[[Record], Any]:
    """A function that gives the value at a path in a payload, or None."""
    if not (steps := _steps(path)) or "=" in path:
        raise InvalidInputError(f"--by takes a path in the payload, such as user.id, not {path[:40]!r}.")
    return lambda record: None if (value := _value_at(record.raw, steps)) is _MISSING else value


def parse_where(condition: str) -> Test:
    """A test of the payload for `PATH=VALUE`, such as `user.id=7` or `items[0].sku=A1`."""
    path, _, text = condition.partition("=")
    steps = _steps(path)
    if not steps or not text:
        raise InvalidInputError(f"--where takes PATH=VALUE, such as user.id=7, not {condition[:40]!r}.")
    if path.rstrip().endswith(("!", "<", ">", "~")) or text.startswith("="):
        raise InvalidInputError(
            '--where tests only equality, with one =. Put a value that starts with = in "quotes".'
        )
    wanted = payloads.readable(text.encode(errors="replace"))

    def test(record: Record) -> bool:
        value = _value_at(record.raw, steps)
        return bool(
            value == text or (value == wanted and isinstance(value, bool) == isinstance(wanted, bool))
        )

    return test


@dataclass
class Preview:
    """What a selection matched. A write acts on these numbers and no others."""

    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    sample: list[Record] = field(default_factory=list)
    queues: dict[str, int] = field(default_factory=dict)

    def scope(self, state: str | None) -> Scope:
        """Naming the queue, if there is only one, saves Redis a pass over the others."""
        return Scope(self.numbers, next(iter(self.queues)) if len(self.queues) == 1 else None, None, state)


def preview(records: Iterator[Record]) -> Preview:
    chosen = Preview()
    for record in records:
        chosen.numbers.append(record.number)
        chosen.queues[record.queue] = chosen.queues.get(record.queue, 0) + 1
        if len(chosen.sample) < _SAMPLE:
            chosen.sample.append(record)
    return chosen


def unmatched(store: AdminStore, selection: Selection, matched: int) -> tuple[int, list[str]]:
    """Of the ids in a selection: how many exist but do not match it, and which do not exist."""
    asked = dict.fromkeys(id.strip() for id in selection.ids or ())
    if matched >= len(asked):
        return 0, []
    present = {record.id for record in Selection(selection.ids).records(store)}
    return len(present) - matched, [id for id in asked if id not in present]


@dataclass
class Group:
    cause: str
    pattern: str
    sample: str | None
    first_at: int
    last_at: int
    count: int = 0
    queues: set[str] = field(default_factory=set)
    value: Any = None  # where causes are split by a part of the payload

    def as_json(self) -> dict[str, Any]:
        times = {"first_at": format_time(self.first_at), "last_at": format_time(self.last_at)}
        return vars(self) | times | {"queues": sorted(self.queues)}


def group_by_cause(records: Iterator[Record], by: Callable[[Record], Any] | None = None) -> list[Group]:
    """The commonest first. With `by`, each of its values has a group of its own.

    Groups past the first 10,000 are counted together, as `other`.
    """
    groups: dict[tuple[str, bytes], Group] = {}
    for record in records:
        cause, pattern = cause_of(record.error)
        at = record.last_event_at or record.created_at
        value = by(record) if by else None
        if len(spelt := to_json(value)) > _LONGEST_VALUE:
            spelt = spelt[:_LONGEST_VALUE]
            value = spelt.decode(errors="ignore") + "..."
        if (cause, spelt) not in groups and len(groups) >= MAX_CAUSES:
            cause, pattern, value, spelt = "other", "(too many causes to tell apart)", None, b""
        if (group := groups.get((cause, spelt))) is None:
            sample = record.error and redact(record.error)
            group = groups[cause, spelt] = Group(cause, pattern, sample, at, at, value=value)
        group.count += 1
        group.queues.add(record.queue)
        if at > group.last_at:
            group.last_at = at
        elif at < group.first_at:
            group.first_at = at
    return sorted(groups.values(), key=lambda group: (-group.count, group.cause))
