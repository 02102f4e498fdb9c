"""How much a claim reads when it merges several types. It does no I/O."""

import math
from collections import Counter
from statistics import median_high
from typing import NamedTuple

_LEAST_SPARE, _MOST_SPARE = 1.25, 8.0


class Reach(NamedTuple):
    breadth: int  # how many ranges to read, of those whose heads come first
    depth: int  # how many jobs to read from each
    depths: dict[str, int]  # the types that need more


class Depths:
    """For one queue. Postgres cannot merge any number of ranges as it reads, so a claim reads some of each and sorts.

    Types may take turns job by job, or come in long runs, so each claim is shaped like the last. Reading too much
    wastes time, and reading too little ends the claim early. Neither can spoil the order.
    """

    def __init__(self) -> None:
        self._spare = _LEAST_SPARE  # what to read, as a multiple of what will probably be taken
        self._run = 0.0  # how many jobs a type usually gives to one claim; 0 until that is known
        self._taken: Counter[str] = Counter()

    def plan(self, wanted: int, types: int) -> Reach:
        def depth_for(jobs: float) -> int:
            return math.ceil(min(wanted, jobs + math.sqrt(jobs)) * self._spare)

        run = min(wanted, max(self._run, wanted / types, 1))
        depths = {type: depth_for(jobs) for type, jobs in self._taken.items() if jobs > run}
        return Reach(math.ceil(wanted / run * self._spare) + 2, depth_for(run), depths)

    def claimed(self, wanted: int, reach: Reach, taken: Counter[str]) -> bool:
        """Learn from a claim. Returns whether it ended early because it had read too little."""
        self._taken = taken
        is_short = taken.total() < wanted
        used_up = [t for t, jobs in taken.items() if is_short and jobs >= reach.depths.get(t, reach.depth)]
        for type in used_up:
            taken[type] *= 4
        if taken:
            self._run = median_high(taken.values())
        # A short claim may have other causes, such as that other workers have locked the jobs that it read.
        self._spare = min(_MOST_SPARE, max(_LEAST_SPARE, self._spare * (1.5 if is_short else 0.95)))
        return bool(used_up) or (is_short and len(taken) * 2 >= reach.breadth)
