"""Runs seeds of the simulation on every core, prints each that fails, and then exits 1."""

import argparse
import collections
import gc
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

from tests.faults.simulation.seeds import simulate


def attempt(seed):
    try:
        return simulate(seed)
    except AssertionError as failure:
        return str(failure)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.simulation", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="one shows its traceback")
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    options = parser.parse_args()
    gc.set_threshold(50_000, 20, 20)
    seeds = range(options.first, options.first + options.count)
    total, failures = collections.Counter(), 0
    with ProcessPoolExecutor(options.processes) as pool:
        running = as_completed(pool.submit(attempt, each) for each in seeds if len(seeds) > 1)
        for result in (r.result() for r in running) if len(seeds) > 1 else map(simulate, seeds):
            if isinstance(result, str):
                failures += 1
                print(result, flush=True)
            else:
                total += result
    print(f"{len(seeds) - failures} seeds held and {failures} failed:", dict(sorted(total.items())))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
