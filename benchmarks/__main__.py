"""Measure seqctl beside other queues, or run one of the suites that measure it against itself.

python -m benchmarks
python -m benchmarks drain --only seqctl --store postgres --kind jobs -n 100000 --concurrency 1000 --runs 1
python -m benchmarks wide order-keys hot-key --store sqlite -n 1000000
"""

import argparse
import os
import signal
import sys
from pathlib import Path

from benchmarks import (
    backlog,
    compare,
    endurance,
    handlers,
    isolate,
    oncall,
    parts,
    receipts,
    transactions,
    wide,
)
from benchmarks.catalog import PEERS, SEQCTL_WORK, seqctl_on
from benchmarks.report import Report
from benchmarks.trial import ROOT, servers
from tests.support.environment import forget_settings

SUITES = {
    "compare": compare,
    "wide": wide,
    "backlog": backlog,
    "handlers": handlers,
    "isolate": isolate,
    "oncall": oncall,
    "transactions": transactions,
    "receipts": receipts,
    "parts": parts,
    "endurance": endurance,
}


def parse():
    cases = "\n".join(f"{name}: {' '.join(suite.CASES)}\n" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=cases,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option = parser.add_argument
    option("cases", nargs="*", metavar="[SUITE] CASE", help="default: all cases of compare")
    option("--only", action="append", choices=["seqctl", *PEERS], help="just this system; may be repeated")
    option("--store", choices=["postgres", "redis", "sqlite"])
    option("--kind", choices=["jobs", "messages"])
    option("-n", type=int, help="items, in place of each case's own size")
    option("--concurrency", type=int, help="seqctl's, in place of each case's own")
    option("--seconds", type=float, help="length of each timed stretch of endurance")
    option("--runs", type=int, help="take the median of this many; default 3, and 1 for oncall and endurance")
    option("--json", type=Path, help="default: benchmarks/results/SUITE.json")
    args = parser.parse_intermixed_args()

    args.suite = args.cases.pop(0) if args.cases and args.cases[0] in SUITES else "compare"
    known = list(SUITES[args.suite].CASES)
    if unknown := [case for case in args.cases if case not in known]:
        parser.error(f"{args.suite} has no case {unknown[0]!r}. It has: {' '.join(known)}")
    args.cases = args.cases or known
    args.runs = args.runs or (1 if args.suite in ("oncall", "endurance") else 3)
    args.tuning = {"concurrency": args.concurrency} if args.concurrency else {}
    args.ours = [
        seqctl_on(store, kind)
        for store, kind in SEQCTL_WORK
        if args.store in (None, store) and args.kind in (None, kind)
    ]
    args.wants = lambda system: (not args.only or system.name in args.only) and system.install()
    return args


def main():
    args = parse()
    forget_settings()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # users' programs start from bytecode
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = Report(args.runs)
    try:
        with servers:
            SUITES[args.suite].run(args, report)
    finally:  # what was measured is kept, even if a later case fails
        if report.tables:
            print(report.markdown())
            report.save(path := args.json or ROOT / "benchmarks/results" / f"{args.suite}.json")
            print(f"Saved {path}", file=sys.stderr)
    if not report.tables:
        sys.exit("Nothing matches these options.")


main()
