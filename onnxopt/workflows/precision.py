"""Writes mixed precision into a model, and measures what that costs with every 16-bit value really rounded."""

from __future__ import annotations

import math
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxopt.analysis.blockers import label
from onnxopt.analysis.shapes import Shapes
from onnxopt.errors import InputError, OnnxoptError
from onnxopt.graph import Model, Node, Value, save
from onnxopt.passes.precision import policy, recast
from onnxopt.passes.precision.formats import FORMATS, Format
from onnxopt.passes.precision.ranges import probed
from onnxopt.runtime.comparison import Difference, compare
from onnxopt.runtime.isolation import Child, Progress
from onnxopt.runtime.recording import Recipe, Recording, ort_child, record, replay
from onnxopt.runtime.runner import Outputs, RunError

MAX_TRIALS = 64
_NEEDED = "the error would be too large otherwise"


@dataclass(frozen=True)
class Request:
    """The precision options of a command. "fp32" leaves a model as it is."""

    precision: str = "fp32"
    max_error: float | None = None
    convert_io: bool = False

    def __post_init__(self) -> None:
        if self.precision not in ("fp32", *FORMATS):
            raise InputError(f"There is no precision {self.precision!r}. Choose from fp32, {', '.join(FORMATS)}.")
        if not self and (self.max_error is not None or self.convert_io):
            raise InputError("--max-error and --convert-io need a --precision of fp16 or bf16. Add one.")
        if self.max_error is not None and not 0 <= self.max_error < math.inf:
            raise InputError(f"The greatest error is {self.max_error}. Give a finite number from 0 up.")

    def __bool__(self) -> bool:
        return self.precision != "fp32"


@dataclass(frozen=True)
class Kept:
    """A node that stays in fp32."""

    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Conversion:
    precision: str
    converted: int
    """The number of nodes that compute in 16 bits."""
    kept: Sequence[Kept]
    casts: int
    """The number of Cast nodes that were added."""
    error: float | None
    """The largest error over the largest magnitude of its output, against fp32. None if the model cannot be run."""
    cosine: float | None
    """The least cosine similarity of an output to its fp32 self."""


class _Bench:
    """Runs variants of one model in a child process, and holds them against the model as it came."""

    def __init__(self, model: Model, recipe: Recipe, child: Child, file: Path) -> None:
        self.model, self.libs, self.child, self.file = model, recipe.custom_op_libs, child, file
        save(model, file)
        self.reference: Recording = child.call(record, file, recipe)

    def run(self) -> list[Outputs]:
        save(self.model, self.file)
        return self.child.call(replay, self.file, [case.feed for case in self.reference.cases], False, self.libs)

    def ranges(self) -> dict[Value, policy.Range]:
        with probed(self.model) as values:
            runs = [ends.reshape(-1, 2) for outputs in self.run() for ends in outputs.values()]
        return {
            value: (min(0, *(float(run[i, 0]) for run in runs)), max(0, *(float(run[i, 1]) for run in runs)))
            for i, value in enumerate(values)
        }

    def differences(self, count_integers: bool) -> list[Difference]:
        return [
            compare(name, expected, outputs[name])
            for case, outputs in zip(self.reference.cases, self.run(), strict=True)
            for name, expected in case.outputs.items()
            if name not in self.reference.unstable
            and (count_integers or not hasattr(expected, "dtype") or expected.dtype.kind not in "iub")
        ]


def _summary(differences: Sequence[Difference]) -> tuple[float, float]:
    error = max((d.max_rel for d in differences), default=0.0)
    return error, min((d.cosine for d in differences if d.conclusive), default=1.0)


def _fewest(nodes: Sequence[Node], acceptable: Callable[[set[Node]], bool]) -> set[Node]:
    """Few nodes to hold back, given that holding back all is acceptable: release halves, then quarters, and so on."""
    held, runs = set(nodes), deque([nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]])
    for _ in range(MAX_TRIALS):
        if not runs:
            break
        run = runs.popleft()
        if acceptable(held.difference(run)):
            held.difference_update(run)
        elif len(run) > 1:
            runs += [run[: len(run) // 2], run[len(run) // 2 :]]
    return held


def _choose(
    bench: _Bench, rules: policy.Policy, to: Format, request: Request, report: Progress
) -> tuple[frozenset[Node], set[Node], tuple[float, float]]:
    """The nodes to convert, those held back for the error's sake, and the error and cosine that result."""
    trials: dict[frozenset[Node], tuple[float, float]] = {}

    def measured(low: frozenset[Node]) -> tuple[float, float]:
        if low not in trials:
            report(f"Measuring the error in {to.name}" + f", trial {len(trials) + 1}" * bool(trials))
            with recast.tentatively(bench.model):
                recast.convert(bench.model, low, rules.masks, to, interface=request.convert_io)
                recast.simulate(bench.model, to)
                try:
                    trials[low] = _summary(bench.differences(count_integers=request.max_error is not None))
                except RunError:  # a rounded value became an index or a size
                    trials[low] = math.inf, 0.0
        return trials[low]

    def acceptable(low: frozenset[Node]) -> bool:
        error, cosine = measured(low)
        if request.max_error is not None:
            return error <= request.max_error
        return math.isfinite(error) and cosine >= to.least_cosine

    if acceptable(most := policy.worthwhile(rules.candidates)):
        return most, set(), measured(most)
    if not acceptable(frozenset()):
        remedy = "Leave out --convert-io." if request.convert_io else "The model does not repeat its own results."
        raise OnnxoptError(f"Even with every node in fp32 the error is {measured(frozenset())[0]:.3g}. {remedy}")
    ordered = [node for node in rules.candidates if node in most]
    held = _fewest(ordered, lambda nodes: acceptable(most - nodes))
    tidy = policy.worthwhile([node for node in ordered if node not in held])
    low = tidy if acceptable(tidy) else most - held
    return low, held, measured(low)


def _count_casts(model: Model) -> int:
    return sum(node.op == "Cast" for node in model.graph.walk())


def convert(
    model: Model, request: Request, recipe: Recipe, warnings: list[str], progress: Progress | None = None
) -> Conversion:
    """Convert a model in place, judging by the recipe's feeds, and add any warnings to the list."""
    to, report = FORMATS[request.precision], progress or (lambda message: None)
    report(f"Finding the ranges of values for {to.name}")
    Shapes(model)
    measure: tuple[float, float] | tuple[None, None] = None, None
    with ort_child() as child, tempfile.TemporaryDirectory(prefix="onnxopt-") as scratch:
        try:
            bench = _Bench(model, recipe, child, Path(scratch, "model.onnx"))
            rules = policy.assess(model, to, bench.ranges())
            is_random = bench.reference.cases[0].outputs.keys() <= set(bench.reference.unstable)
            problem = "every output differs from run to run" if is_random else ""
        except RunError as error:
            rules, problem = policy.assess(model, to, {}), f"ONNX Runtime cannot run the model ({error})"
        if not problem:
            low, held, measure = _choose(bench, rules, to, request, report)
        elif request.max_error is None:
            low, held = policy.worthwhile(rules.candidates), set()
            warnings.append(f"The error in {to.name} was not measured: {problem}.")
        else:
            raise InputError(f"--max-error cannot be met, because {problem}. Give --inputs that it runs on.")
    reasons = {**rules.kept, **dict.fromkeys(held, _NEEDED)}
    kept = [Kept(label(node), node.op, reasons[node]) for node in model.graph.walk() if node in reasons]
    if not recipe.given and not problem:
        warnings.append(f"The ranges for {to.name} come from generated inputs. Real --inputs are safer.")
    if not low:
        warnings.append(f"No node computes in {to.name}" + (f": {kept[0].reason}." if kept else "."))
    casts = _count_casts(model)
    recast.convert(model, low, rules.masks, to, interface=request.convert_io)
    if request.convert_io:
        recast.expose(model, to)
    model.graph.journal.edits.clear()
    return Conversion(to.name, len(low), kept, max(0, _count_casts(model) - casts), *measure)
