"""The work that one poller has claimed and not yet settled, and the slots that it takes up."""

from collections.abc import Mapping, Sequence

from seqctl.work.attempt import Attempt


class HeldWork:
    """Only the poller's thread changes it. Other threads read it."""

    def __init__(self, slots: Mapping[str, int]) -> None:
        self.slots = slots
        self.free = dict(slots)
        self.attempts: dict[str, Attempt] = {}  # by id
        self.unsettled: list[Attempt] = []  # ended, with an outcome that the store has not taken yet
        self.claiming = False  # a claim may be under way, so `attempts` may be about to grow
        self._superseded: set[Attempt] = set()

    def end(self, ended: Sequence[Attempt]) -> Sequence[Attempt]:
        """Free these attempts' slots, and queue their outcomes. Returns those whose outcome is dropped instead."""
        free = self.free
        for attempt in ended:
            free[attempt.row.queue] += 1
        if not self._superseded:
            self.unsettled += ended
            return ()
        dropped = self._superseded.intersection(ended)
        self._superseded -= dropped
        self.unsettled += [attempt for attempt in ended if attempt not in dropped]
        return list(dropped)

    def free_slot(self, attempt: Attempt) -> None:
        """For an attempt that overruns. It stays held, so that its lease is renewed, until `let_go`."""
        self.free[attempt.row.queue] += 1

    def holds(self, attempt: Attempt) -> bool:
        return self.attempts.get(attempt.row.id) is attempt

    def let_go(self, attempt: Attempt) -> None:
        self._superseded.discard(attempt)
        if self.holds(attempt):
            del self.attempts[attempt.row.id]

    def replace_settled(self, claimed: Sequence[Attempt], claimed_at: float) -> list[Attempt]:
        """Let go of the unsettled attempts, which the store has now taken, and hold the claimed ones.

        Returns the attempts that these supersede: their lease ended, and this poller has claimed the work again.
        Stores take outcomes by id, so such an attempt's outcome is dropped, or it could be taken for the new one's.
        """
        attempts, free, superseded = self.attempts, self.free, []
        for attempt in self.unsettled:
            del attempts[attempt.row.id]
        self.unsettled = []
        for attempt in claimed:
            row, attempt.renewed_at = attempt.row, claimed_at
            free[row.queue] -= 1
            if (old := attempts.setdefault(row.id, attempt)) is not attempt:
                attempts[row.id] = attempt
                superseded.append(old)
                self._superseded.add(old)
        return superseded
