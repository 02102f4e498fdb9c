"""The options of queues, types, schedules and enqueue calls: one check each, wherever they are given."""

from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any
from uuid import UUID

from seqctl.errors import InvalidInputError, suggestion
from seqctl.options import ConsumerOptions, EnqueueOptions, JobOptions, Rate, RetryOptions, ScheduleOptions
from seqctl.policy.backoff import MAX_DELAY_MS, Backoff
from seqctl.policy.rate import RateLimit
from seqctl.policy.text import UNSTORABLE, printable, redact

Options = dict[str, Any]
Check = Callable[[Any], Any]  # returns the value to use, or raises ValueError saying what it must be

MAX_CONCURRENCY = 10_000
NO_TIMEOUT_MS = MAX_DELAY_MS
_INT32 = 2**31 - 1


def _whole(low: int, high: int = _INT32) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
            raise ValueError(f"a whole number from {low:,} to {high:,}")
        return int(value)

    return check


def _duration(low: int) -> Check:
    def check(value: Any) -> float:
        if isinstance(value, timedelta):
            value = value / timedelta(milliseconds=1)
        if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= MAX_DELAY_MS:
            raise ValueError(f"a number of milliseconds from {low} up to ten years")
        return value if isinstance(value, int) else float(value)

    return check


def _name(longest: int) -> Check:
    def check(value: Any) -> str:
        if not isinstance(value, str) or not 0 < len(value) <= longest or not value.isprintable():
            raise ValueError(f"printable text of 1 to {longest} characters")
        return str.__str__(value)  # plain text, even for a member of an Enum, whose str() is its name

    return check


def _key(value: Any) -> str:
    key = str(value) if isinstance(value, UUID) or (type(value) is int and abs(value) < 10**254) else value
    if not isinstance(key, str) or not 0 < len(key) <= 255 or UNSTORABLE.search(key):
        raise ValueError("text of 1 to 255 characters without NUL, a whole number or a UUID")
    return str.__str__(key)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or UNSTORABLE.search(value):
        raise ValueError("text that is not empty")
    return value.strip()


def _one_of(*words: str) -> Check:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in words:
            raise ValueError(" or ".join(f'"{word}"' for word in words))
        return value.lower()

    return check


def _delays(value: Any) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("a list of milliseconds, such as [5000, 60000]")
    return tuple(map(_duration(0), value))


def _rate(value: Any) -> RateLimit:
    try:
        rate = Rate(**value) if isinstance(value, dict) else value
        return RateLimit(_whole(1)(rate.max), _duration(1)(rate.per_ms))
    except (TypeError, ValueError, AttributeError):
        raise ValueError("a max and a per_ms above zero, such as Rate(max=10, per_ms=1000)") from None


CHECKS: dict[str, Check] = {
    **dict.fromkeys(("max_attempts", "max_reads"), _whole(1)),
    **dict.fromkeys(("base_delay_ms", "max_delay_ms", "delay_ms", "spread_ms", "grace_ms"), _duration(0)),
    **dict.fromkeys(("visibility_ms", "ttl_ms", "failed_ttl_ms", "every_ms", "keep_result_ms"), _duration(1)),
    **dict.fromkeys(("jitter", "requires_network", "idempotent", "isolate", "receipts"), _flag),
    **dict.fromkeys(("sequence_sweeps", "open_sequence", "notify"), _flag),
    **dict.fromkeys(("order_key", "dedupe_key", "external_id"), _key),
    **dict.fromkeys(("type", "job", "name"), _name(128)),
    **dict.fromkeys(("exec", "http", "token_command", "probe", "cron", "tz", "sql", "key", "call"), _text),
    **dict.fromkeys(("db_dsn", "redis_dsn", "backend", "app"), _text),
    "concurrency": _whole(1, MAX_CONCURRENCY),
    "conflict": _one_of("done", "retry"),
    "db_pool": _whole(1, 100),
    "delays_ms": _delays,
    "lease_ms": _duration(100),
    "limit": _whole(1, 100_000),
    "max_failed": _whole(0),
    "max_memory_mb": _whole(1),
    "payload": lambda value: value,
    "priority": _whole(-_INT32),
    "queue": _name(32),
    "rate": _rate,
    "timeout_ms": lambda value: NO_TIMEOUT_MS if value is None else _duration(1)(value),
}

DOUBLING = ("base_delay_ms", "max_delay_ms")
_EXTERNAL = ("exec", "http", "token_command", "idempotent", "conflict")
# For these, None is checked like any value: timeout_ms takes it, and the others refuse it.
_NONE_READS_AS_NO_LIMIT = frozenset(("timeout_ms", "max_attempts", "max_reads", "max_delay_ms"))

OVERRIDES = RetryOptions.__optional_keys__
ENQUEUE = EnqueueOptions.__optional_keys__
JOB = JobOptions.__optional_keys__
CONSUMER = ConsumerOptions.__optional_keys__
SCHEDULE = ScheduleOptions.__optional_keys__
TYPE_TABLE = (*JOB, *_EXTERNAL)
QUEUE_TABLE = (*CONSUMER, *_EXTERNAL, "max_attempts", "max_failed", "failed_ttl_ms")
SCHEDULE_TABLE = (*SCHEDULE, "call", "job", "payload", "queue", "sql", "key", "limit")


def check(name: str, value: Any, where: str = "") -> Any:
    try:
        return CHECKS[name](value)
    except ValueError as error:
        shown = "that" if name.endswith("_dsn") or name in ("http", "probe") else _shown(value)
        raise InvalidInputError(f"{name}{where} must be {error}, not {shown}.") from None


def _shown(value: Any) -> str:
    if isinstance(value, str):  # in quotes, or "8" would look like the number that was asked for
        return f"{len(value):,} characters" if len(value) > 32 else repr(redact(value)) if value else "empty"
    try:
        return printable(redact(str(value))[:40])
    except ValueError:  # too many digits to print
        return "that"


def check_all(given: Mapping[str, Any], allowed: Collection[str], where: str = "") -> Options:
    """The options that were set, checked. `None` means "not set", except where it reads as "no limit"."""
    options = {}
    for name, value in given.items():
        if name not in allowed:
            name = str(name)
            advice = suggestion(name, allowed) or f" Known: {', '.join(sorted(allowed))}."
            raise InvalidInputError(f"Unknown option {name[:40]!r}{where}.{advice}")
        if value is not None or name in _NONE_READS_AS_NO_LIMIT:
            options[name] = check(name, value, where)
    return options


def backoff_of(options: Mapping[str, Any], base: Backoff = Backoff()) -> Backoff:  # noqa: B008
    if base.delays_ms and options.keys() & DOUBLING:  # delays_ms would override the base and maximum delays
        base = base._replace(delays_ms=())
    # A cap that these options did not choose must not cut their first wait short.
    if "base_delay_ms" in options:
        base = base._replace(max_delay_ms=max(base.max_delay_ms, options["base_delay_ms"]))
    return base._replace(**{name: options[name] for name in Backoff._fields if name in options})
