"""Workers that disagree, and work that a deploy left behind."""

from collections.abc import Iterator

from seqctl.monitor.finding import Finding
from seqctl.monitor.overview import Overview
from seqctl.stores import Stores


def findings(stores: Stores, overview: Overview) -> Iterator[Finding]:
    yield from ()
