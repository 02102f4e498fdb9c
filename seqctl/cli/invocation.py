"""What this run of the program was given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Given:
    arguments: Sequence[str] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    json: bool = False
    db_dsn: str | None = None  # the database that the settings came to, once a command has connected
    debug: bool = False
    exit_hard: bool = False  # skip Python's clean-up, which would wait for the threads of handlers
    before_exit: Callable[[], None] = lambda: None


given = Given()
