"""Optimize many random graphs, and say which failed and how often each pass fired."""

import argparse
import re
import sys
import traceback
from collections import Counter

import onnx

from onnxopt.passes.catalog import PASSES
from tests.random_graphs.cases import generate
from tests.random_graphs.shrink import shrunk
from tests.random_graphs.trial import Examination, Fault, Unrunnable, optimize, trials


def fault_of(examination, trial):
    try:
        examination.examine(trial)
    except Fault as fault:
        return fault
    except Exception as cause:
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        return Fault("crash", f"{cause!r} in {frame.name}, line {frame.lineno}")
    return None


def text(proto):
    """In the syntax of the example-based tests."""
    return re.sub(r"((?:float|double|float16)\[[\d,]+\] \w+ =) +\{[^}]{20,}\}", r"\1 ?", onnx.printer.to_text(proto))


def explain(case, trial, kind):
    def fails(candidate):
        try:
            fault = fault_of(Examination(candidate), trial)
        except Unrunnable:
            return False
        return fault and fault.kind == kind

    case = case if kind == "hang" else shrunk(case, fails)
    print(trial, fault_of(Examination(case), trial), text(case.model), sep="\n")
    if kind not in ("hang", "crash"):
        print(text(optimize(case.model, trial)[0].graph))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_graphs", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=1000, help="how many graphs")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--shrink", action="store_true", help="print the smallest graph that shows each fault")
    arguments = parser.parse_args()
    fired, faults, done, seed = Counter(), Counter(), 0, arguments.start - 1
    while done < arguments.count:
        try:
            examination = Examination(case := generate(seed := seed + 1))
        except Unrunnable:
            continue
        for trial in trials(seed):
            if fault := fault_of(examination, trial):
                faults[fault.kind] += 1
                print(f"seed {seed}, {trial.plan.target}: {str(fault)[:200]}", flush=True)
                if arguments.shrink:
                    explain(case, trial, fault.kind)
        fired.update(examination.fired.keys())
        done += 1
    print(*(f"{name:16}{fired[name]:7}" for name in PASSES), sep="\n")
    print(f"{done} graphs, from seeds {arguments.start} to {seed}. Faults: {dict(faults) or 'none'}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
