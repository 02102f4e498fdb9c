"""Killing a child together with every process that it started."""

import os
from contextlib import suppress
from glob import glob
from pathlib import Path

from seqctl.handlers.guardian import kill_group


def kill_family(leader: int) -> None:
    """Kill its process group and, on Linux, the groups of its descendants that have left it."""
    groups, unvisited = set(), [leader]
    while unvisited:
        pid = unvisited.pop()
        with suppress(OSError):
            groups.add(os.getpgid(pid))
        for listing in glob(f"/proc/{pid}/task/*/children"):
            with suppress(OSError):
                unvisited += map(int, Path(listing).read_text().split())
    # The leader goes last, because it may be the caller.
    for group in (*groups - {leader, os.getpgrp()}, leader):
        kill_group(group)
