"""A message, as a consumer receives it."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from seqctl.policy import payloads
from seqctl.work import Work

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Any)
else:
    T = TypeVar("T")


class Message(Work, Generic[T]):
    """Annotate a consumer's parameter as `Message[SomeDataclass]` to have the payload checked."""

    was_lost: int = 0  # its previous read ended without an answer
    due_at: int = 0
    payload: T = None  # type: ignore[assignment]
    row: Any = None  # with a row check: the locked row, as a dict
    conn: Any = None  # with a row check: the connection whose transaction holds it

    @property
    def read_count(self) -> int:
        """Reads so far, this one included."""
        return self.attempt

    def as_json(self) -> dict[str, Any]:
        payload = payloads.readable(self.raw)
        return {"id": self.id, "queue": self.queue, "payload": payload, "read_count": self.attempt}
