"""seqctl backoff"""

from collections.abc import Iterator
from itertools import count
from typing import Annotated, NamedTuple

import typer

from seqctl.cli import flags, output
from seqctl.cli.output import DIM, Span
from seqctl.errors import suggestion
from seqctl.policy import consumers, options
from seqctl.policy.backoff import Backoff
from seqctl.policy.units import format_duration, parse_duration

commands = flags.new_app()

_MAX_ATTEMPTS = 10_000
_BAR = 24


class Wait(NamedTuple):
    failure: int
    min_ms: float
    max_ms: float
    total_min_ms: float
    total_max_ms: float


def _waits(policy: Backoff) -> Iterator[Wait]:
    least = most = 0.0
    for failure in count(1):
        low, high = policy.bounds(failure)
        least, most = least + low, most + high
        yield Wait(failure, *(int(ms) if ms == int(ms) else ms for ms in (low, high, least, most)))


@flags.command(commands)
def backoff(
    base: Annotated[str | None, typer.Option(metavar="MS", help="The first wait. Default: 1000.")] = None,
    cap: Annotated[
        str | None, typer.Option("--max", metavar="MS", help="The longest wait. Default: 60000.")
    ] = None,
    attempts: Annotated[
        int | None,
        typer.Option(min=1, max=_MAX_ATTEMPTS, metavar="N", help="Counting the first. Default: 5."),
    ] = None,
    jitter: Annotated[
        bool | None,
        typer.Option("--jitter/--no-jitter", help="Wait 50% to 100% of each delay.", show_default=False),
    ] = None,
    retry_after: Annotated[
        str | None, typer.Option(metavar="VALUE", help="Explain a Retry-After header.")
    ] = None,
    queue: Annotated[
        str | None, typer.Option("--queue", "-q", metavar="Q", help="Start from this queue's policy.")
    ] = None,
) -> None:
    """Show how long work waits between attempts. Touches no store.

    A bare number is milliseconds; 90s and 1h work too.

    Example:
      seqctl backoff --base 1000 --max 60000 --attempts 8
    """
    if retry_after is not None:
        _explain_retry_after(retry_after)
        return
    delays = {"base_delay_ms": base, "max_delay_ms": cap}
    given = {name: parse_duration(text, bare_ms=True) for name, text in delays.items() if text is not None}
    given |= {} if jitter is None else {"jitter": jitter}
    policy = _policy_of(queue, given) if queue is not None else options.backoff_of(given)
    policy = policy._replace(max_attempts=attempts or policy.max_attempts)
    waits = _waits(policy)
    real = [next(waits) for _ in range(min(policy.max_attempts, _MAX_ATTEMPTS) - 1)]
    if flags.given.json:
        output.show_json_array(wait._asdict() for wait in real)
        return
    longest = policy.bounds(1000)[1]
    beyond: list[Wait] = []
    while (
        len(beyond) < 20 and policy.bounds(len(real) + len(beyond) or 1)[1] < longest and not policy.delays_ms
    ):
        beyond.append(next(waits))
    output.show(_screen(policy, real, beyond))


def _policy_of(queue: str, given: options.Options) -> Backoff:
    tables = flags.settings().queues
    known = [*consumers.BUILT_IN_QUEUES, *tables]
    if queue not in known:
        output.hint(
            f"{queue} has no policy in seqctl.toml, so this is the default.{suggestion(queue, known)}"
        )
    return options.backoff_of(consumers.consumer_options(queue, tables.get(queue, {}) | given))


def _between(low: float, high: float) -> str:
    return format_duration(low) if low == high else f"{format_duration(low)} to {format_duration(high)}"


def _screen(policy: Backoff, real: list[Wait], beyond: list[Wait]) -> Iterator[output.Line]:
    longest = max((wait.max_ms for wait in (*real, *beyond)), default=0) or 1

    def cells(wait: Wait, style: str) -> list[Span]:
        sure, most = (round(_BAR * ms / longest) for ms in (wait.min_ms, wait.max_ms))
        bar = "█" * sure + "░" * (most - sure) or "▏"
        texts = (f"#{wait.failure}", _between(wait.min_ms, wait.max_ms), _between(*wait[3:]))
        return [*((text, style) for text in texts), (bar, style or output.COMMAND)]

    rows = [*(cells(wait, "") for wait in real), *(cells(wait, DIM) for wait in beyond)]
    lines = list(output.table(["FAILURE", "WAITS", "TOTAL SO FAR", ""], rows))
    total = f", after {_between(*real[-1][3:])} of waiting" if real else ""
    yield from lines[: len(real) + 1]
    yield (f"{f'#{policy.max_attempts}':<9}Gives up{total}.", output.BAD)
    if beyond:
        yield ""
        yield (f"With more attempts, up to the cap of {format_duration(policy.max_delay_ms)}:", DIM)
        yield from lines[len(real) + 1 :]


def _explain_retry_after(value: str) -> None:
    from seqctl.policy.http import parse_retry_after

    delay_ms = parse_retry_after(value)
    if flags.given.json:
        output.show_json({"retry_after": value, "delay_ms": delay_ms})
    elif delay_ms is None:
        output.show([f"{value[:60]!r} is neither seconds nor an HTTP date, so the usual backoff applies."])
    else:
        meaning = f"Waits {format_duration(delay_ms)} ({delay_ms} ms)."
        output.show([meaning, "It uses an attempt, has no jitter, and is not capped by the maximum delay."])
