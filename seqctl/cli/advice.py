"""Keeping a command that we suggest on the store that this run was pointed at.

Without the flags that chose the store, it would act on whichever one the environment names.
"""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from seqctl.cli.invocation import given
from seqctl.policy.text import redact

_FLAGS = {"db_dsn": "--db", "config": "--config", "backend": "--backend", "redis_dsn": "--redis"}
# A command's name, unless the text names a database for it already.
_COMMAND = re.compile(
    r"\bseqctl (?:(?:queues|dead|jobs|schedules|types) [a-z]+|init|worker|status|health|serve|history|running|tail)\b"
    r"(?! --db)"
)


def on_store(text: str, settings: Mapping[str, Any] | None = None) -> str:
    """`text` with the flags for these settings, or else this run's, in each of its commands. A password is masked."""
    # Messages in memory are in no store that another command could reach.
    settings = {name: value for name, value in (settings or given.settings).items() if value != "memory"}
    words = [
        word
        for name, flag in _FLAGS.items()
        if name in settings
        for word in (flag, redact(str(settings[name])))
    ]
    if given.db_dsn and given.db_dsn != os.environ.get("SEQ_DB_DSN"):  # for psql
        text = text.replace('"$SEQ_DB_DSN"', shlex.quote(redact(given.db_dsn)))
    return _COMMAND.sub(lambda name: f"{name[0]} {shlex.join(words)}", text) if words else text
