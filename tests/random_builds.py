"""Random graphs in TensorRT's builder: what builds as given must build once it is optimized, with the same shapes."""

import argparse
import contextlib
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import onnx

from onnxopt.errors import InputError
from onnxopt.runtime.isolation import Child
from onnxopt.runtime.runner import RunError
from onnxopt.runtime.settings import EngineOptions
from onnxopt.targets.tensorrt.runtime import builder
from onnxopt.targets.tensorrt.runtime.edition import find_edition
from onnxopt.targets.tensorrt.runtime.engines import DEFAULT_CAPABILITY
from onnxopt.targets.tensorrt.runtime.profiles import covering
from onnxopt.targets.tensorrt.verification import wrong_shapes
from tests.random_graphs.cases import generate
from tests.random_graphs.sandbox import Sandbox, run_original
from tests.random_graphs.shrink import shrunk
from tests.random_graphs.trial import Examination, Unrunnable
from tests.support import optimized

TARGETS = ("tensorrt", "portable")


class Builds:
    """One builder process for many small models."""

    def __init__(self, child, folder, sandbox):
        self.child, self.folder, self.sandbox, self.edition = child, folder, sandbox, find_edition()
        self.variant = builder.Variant(DEFAULT_CAPABILITY if self.edition.rtx else None, detailed=False)

    def problem(self, model, feeds, expected):
        onnx.save(model, path := self.folder / "model.onnx")
        shapes = [{name: array.shape for name, array in feed.items()} for feed in feeds]
        order = builder.BuildRequest(
            self.edition, path, [covering(feeds)], EngineOptions(), self.variant, self.variant, shapes
        )
        try:
            built = self.child.call(builder.build, order, self.folder / "engine")
        except (RunError, InputError) as error:
            return str(error)
        names = [output.name for output in model.graph.output]
        for outputs, inferred in zip(expected, built.output_shapes, strict=True):
            for _, problem in wrong_shapes(dict(zip(names, outputs, strict=True)), inferred):
                return problem
        return None

    def fault(self, case, target, is_ranged):
        """What is wrong after optimizing, "" if nothing is, and None if the original does not build either."""
        examination = Examination(case)
        case, expected = examination.case, examination.expected
        filled = [i for i, feed in enumerate(case.feeds) if all(array.size for array in feed.values())]
        chosen = filled if is_ranged else filled[:1]
        feeds, expected = [case.feeds[i] for i in chosen], [expected[i] for i in chosen]
        if not feeds or self.problem(case.model, feeds, expected):
            return None
        return self.problem(optimized(case.model, target=target), feeds, expected) or ""


@contextlib.contextmanager
def builds():
    with (
        tempfile.TemporaryDirectory() as folder,
        Child("TensorRT's builder", timeout=20) as child,
        Sandbox() as sandbox,
    ):
        yield Builds(child, Path(folder), sandbox)


def settings(seed):
    """Every other graph is built for the range of its feeds, and every fourth pair is for the default target."""
    return TARGETS[seed // 2 % 4 == 3], bool(seed % 2)


def outcomes(judge, seeds):
    """Each seed whose graph builds as given, with its fault."""
    for seed in seeds:
        with contextlib.suppress(Unrunnable, BrokenProcessPool):
            judge.sandbox.call(run_original, seed)  # first there, since a few graphs abort ONNX Runtime
            if (fault := judge.fault(generate(seed), *settings(seed))) is not None:
                yield seed, fault


def explain(judge, seed):
    def fails(case):
        with contextlib.suppress(Unrunnable):
            return bool(judge.fault(case, *settings(seed)))

    case = shrunk(generate(seed), fails)
    print([{name: array.shape for name, array in feed.items()} for feed in case.feeds], settings(seed))
    for model in (case.model, optimized(case.model, target=settings(seed)[0])):
        print(*(line[:300] for line in onnx.printer.to_text(model).splitlines()), sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_builds", description=__doc__)
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--shrink", action="store_true", help="print the smallest graph that shows each fault")
    arguments = parser.parse_args()
    built = faults = 0
    with builds() as judge:
        for seed, fault in outcomes(judge, range(arguments.start, arguments.start + arguments.count)):
            built, faults = built + 1, faults + bool(fault)
            if fault:
                print(f"seed {seed}: {fault[:250]}", flush=True)
                if arguments.shrink:
                    explain(judge, seed)
    print(f"{built} of {arguments.count} graphs build as given, and {faults} of those do not once they are optimized.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
