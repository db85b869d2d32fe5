"""Optimize many random graphs, and say which failed and how often each pass fired."""

import argparse
import contextlib
import os
import sys
from collections import Counter

from onnxopt.pipeline.catalog import PASSES
from tests.random_graphs.sandbox import reports

FULL_RUN = 5000
"""In so many graphs every pass must fire, or the generator no longer reaches it."""

PROGRESS_EVERY = 250


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_graphs", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=1000, help="how many graphs")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--shrink", action="store_true", help="print the smallest graph that shows each fault")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use, or 0 for one on each core")
    arguments = parser.parse_args()
    fired, faults, done, seed = Counter(), Counter(), 0, arguments.start - 1
    with contextlib.closing(reports(arguments.start, arguments.jobs or os.cpu_count(), arguments.shrink)) as stream:
        while done < arguments.count:
            seed, report = next(stream)
            if report:
                for kind, description in report.faults:
                    faults[kind] += 1
                    print(f"seed {seed}, {description}", flush=True)
                fired.update(report.fired)
                done += 1
                if done % PROGRESS_EVERY == 0:
                    print(f"{done} graphs, up to seed {seed}: {faults.total()} faults", file=sys.stderr)
    print(*(f"{name:16}{fired[name]:7}" for name in PASSES), sep="\n")
    print(f"{done} graphs, from seeds {arguments.start} to {seed}. Faults: {dict(faults) or 'none'}")
    idle = [name for name in PASSES if not fired[name] and done >= FULL_RUN]
    if idle:
        print(f"Never fired: {', '.join(idle)}. Add a motif for each.")
    return bool(faults or idle)


if __name__ == "__main__":
    sys.exit(main())
