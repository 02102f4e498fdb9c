"""Push mixed work through faults on Postgres, Redis and SQLite in turn, and check that every promise held."""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

from tests.chaos.drills import DRILLS
from tests.chaos.run import run
from tests.chaos.stores import ARENAS
from tests.support.environment import forget_settings


def shares(total, weights):
    edges = [total * sum(weights[:end]) // sum(weights) for end in range(len(weights) + 1)]
    return [high - low for low, high in pairwise(edges)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument(
        "--long", action="store_true", help="1,000,000 items, 200 faults and 6 rounds of drills"
    )
    parser.add_argument(
        "--seed", type=int, default=1, help="chooses the work and the faults, not their timing"
    )
    parser.add_argument("--items", type=int, help="at least this many, over all stores")
    parser.add_argument("--faults", type=int, help="over all stores; by default one of each kind")
    parser.add_argument("--rounds", type=int, help="of killed and doubled commands, on each store; default 1")
    parser.add_argument("--store", action="append", choices=ARENAS, help="only this one")
    given = parser.parse_args()
    stores = list(dict.fromkeys(given.store or ARENAS))
    kinds = [len(ARENAS[store].faults) for store in stores]
    items = given.items or (1_000_000 if given.long else 15_000)
    faults = given.faults if given.faults is not None else 200 if given.long else sum(kinds)
    rounds = given.rounds if given.rounds is not None else 6 if given.long else 1

    forget_settings()
    os.chdir(root := Path(tempfile.mkdtemp(prefix="seqctl-chaos-")))
    results = {}
    for store, own_items, own_faults in zip(stores, shares(items, kinds), shares(faults, kinds), strict=True):
        (root / store).mkdir()
        size = {"seed": given.seed, "items": own_items, "faults": own_faults, "drills": DRILLS * rounds}
        results[store] = run(store, root / store, **size, say=lambda text: print(text, file=sys.stderr))

    print(f"{f'seed {given.seed}':<20}" + "".join(f"{name:>12}" for name in (*stores, "all")))
    for name in results[stores[0]].figures:
        numbers = [result.figures[name] for result in results.values()]
        print(f"{name:<20}" + "".join(f"{number:>12,}" for number in (*numbers, sum(numbers))))
    for store, result in results.items():
        tallies = {"faults": result.faults, "commands": result.commands, "moves with": result.partners}
        for title, counts in tallies.items():
            print(f"{store} {title}:", ", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
        for promise, count in Counter(violation.promise for violation in result.violations).items():
            first = next(violation for violation in result.violations if violation.promise == promise)
            print(f"BROKEN on {store}: {promise}, {count} times. The first: {first.detail}")
    if any(result.violations for result in results.values()):
        sys.exit(f"The ledgers and the workers' logs are in {root}")
    shutil.rmtree(root)


main()
