"""The options of a message queue: the defaults, and the policies of open-sequence's own queues."""

from seqctl.policy.options import DOUBLING, Options

_SLOW_HANDLER_S = 0.05
_FEW_SLOTS = 64
_STEP = {
    "visibility_ms": 120_000,
    "base_delay_ms": 60_000,
    "max_delay_ms": 1_800_000,
    "jitter": False,
    "spread_ms": 14_999,
}
BUILT_IN_QUEUES: dict[str, Options] = {
    "seq_email": _STEP,
    "seq_signals": {
        "visibility_ms": 60_000,
        "max_reads": 10,
        "jitter": False,
        "delays_ms": tuple(60_000 * reads for reads in range(1, 11)),
    },
    "seq_sms": _STEP,
    "seq_webhooks": {
        "max_reads": 9,
        "jitter": False,
        "delays_ms": (5000, 300_000, 1_800_000, 7_200_000, 18_000_000, 36_000_000),
    },
}


def consumer_options(queue: str, given: Options) -> Options:
    """A message queue's options: those given, over its built-in policy, over the defaults."""
    options = {"visibility_ms": 30_000, "max_reads": 5, "timeout_ms": 900_000}
    options |= BUILT_IN_QUEUES.get(queue, {})
    if given.keys() & {*DOUBLING, "delays_ms"}:
        # Delays of one's own replace the built-in table and its spread, which would hide them.
        options.pop("delays_ms", None)
        options.pop("spread_ms", None)
    # A built-in cap must not cut a longer base delay short, as `backoff_of` ensures for the default one.
    if given.get("base_delay_ms", 0) > options.get("max_delay_ms", 0):
        options.pop("max_delay_ms", None)
    options |= {"max_reads": given["max_attempts"]} if "max_attempts" in given else {}
    options |= given
    return options | {"max_attempts": options["max_reads"]}


def notes_first_reads(max_reads: int, slots: int, handler_s: float) -> bool:
    """Whether a worker notes even a message's first read, so that a crash during it does not use it up.

    That takes one more round trip. It is made where there are no reads to spare, or where it is too rare to matter.
    """
    return max_reads <= 2 or (handler_s >= _SLOW_HANDLER_S and slots <= _FEW_SLOTS)
