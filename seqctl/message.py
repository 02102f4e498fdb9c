"""A message, as a consumer receives it."""

from typing import Any

from seqctl.work.context import Payload, Work


class Message(Work[Payload]):
    """Annotate a consumer's parameter as `Message[SomeDataclass]` to have the payload checked."""

    row: Any = None  # with a row check: the locked row, as a dict
    conn: Any = None  # with a row check: the connection whose transaction holds it

    @property
    def read_count(self) -> int:
        """Reads so far, this one included."""
        return int(self._attempt.row.attempt)
