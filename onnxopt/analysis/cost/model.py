"""What a cost is, and what a target must supply to estimate and compare costs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from onnxopt.analysis.cost.processors import Processor
from onnxopt.analysis.cost.work import Work
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.graph import Node, Value

MOST_SIBLINGS = 4
"""A price may depend on the other readers of an operand only where it has no more than so many."""
KERNEL_SHARES = 60
"""Several nodes may share one kernel, and sums of costs must be exact."""
_SHUFFLE_CPU_NS, _SHUFFLE_GPU_NS = 3000, 60  # a penalty for each shuffle, since it may break a fusion unknown here
_NOISE = 0.04  # a rise by this share of what a rewrite touches is no harm
_PADDING = 0.12  # the share by which its arithmetic may rise, which leaves room to pad a matrix and for little else


class Cost(NamedTuple):
    cpu_ns: int = 0
    """Estimated time in ONNX Runtime on one core."""
    gpu_ns: int = 0
    """Kernels, traffic and arithmetic, weighed as time on a nominal GPU. It is no latency."""
    moved: int = 0
    """Bytes that shuffles copy."""
    shuffles: int = 0
    nodes: int = 0
    flops: int = 0
    other_cpu_ns: int = 0
    """The time on the cost model's `other_processor`."""
    kernel_shares: int = 0
    """The GPU's kernels, each of `KERNEL_SHARES`."""

    def __add__(self, other: Cost) -> Cost:  # type: ignore[override]
        return Cost._make(map(operator.add, self, other))

    def __sub__(self, other: Cost) -> Cost:
        return Cost._make(map(operator.sub, self, other))


class Launches(NamedTuple):
    """A GPU's time, and how many kernels it has. A plain number adds to the time alone."""

    ns: float = 0
    kernels: float = 0

    def __add__(self, other: Launches | float) -> Launches:  # type: ignore[override]
        if isinstance(other, Launches):
            return Launches(self.ns + other.ns, self.kernels + other.kernels)
        return Launches(self.ns + other, self.kernels)

    def __sub__(self, other: Launches) -> Launches:
        return Launches(self.ns - other.ns, self.kernels - other.kernels)

    def __mul__(self, count: float) -> Launches:  # type: ignore[override]
        return Launches(self.ns * count, self.kernels * count)


Price_co = TypeVar("Price_co", int, Launches, covariant=True)


class Pricer(Protocol[Price_co]):
    """One runtime's price for a node, given the *state* in which the runtime would hold each operand."""

    def price(self, node: Node, work: Work) -> tuple[Price_co, Any]:
        """A CPU's nanoseconds or a GPU's launches, and the state of the node's results."""

    def stored(self, value: Value) -> Any:
        """The state of an input or a constant."""


MakePricer: TypeAlias = Callable[[Processor, ExampleSizes, Callable[[Value], Any]], Pricer[Price_co]]
"""The last argument gives a value's state."""


@dataclass(frozen=True)
class CostModel:
    """A pricer for each kind of device that the target cares about."""

    cpu: MakePricer[int] | None = None
    gpu: MakePricer[Launches] | None = None
    gpu_weight: int = 1
    """How many of the CPU's nanoseconds one of the GPU's is worth."""
    other_processor: Processor | None = None
    """A second CPU, on which a rewrite must not be slower."""

    def objective(self, cost: Cost) -> tuple[int, ...]:
        """What is minimized: time, and then bytes moved, shuffles and nodes."""
        cpu_ns = cost.cpu_ns + cost.shuffles * _SHUFFLE_CPU_NS if self.cpu else 0
        gpu_ns = cost.gpu_ns + cost.shuffles * _SHUFFLE_GPU_NS if self.gpu else 0
        return cpu_ns + self.gpu_weight * gpu_ns, cost.moved, cost.shuffles, cost.nodes

    def is_harmless(self, change: Cost, touched: Callable[[], Cost]) -> bool:
        """Whether a change adds no GPU kernel and little arithmetic, and slows no device down to help another.

        `touched` gives the former cost of the nodes whose price changed.
        """
        if not self.gpu:
            return True
        before = touched()
        times = ((change.cpu_ns, before.cpu_ns), (change.other_cpu_ns, before.other_cpu_ns))
        spares_the_cpu = all(rise <= max(_NOISE * was, -change.shuffles * _SHUFFLE_CPU_NS) for rise, was in times)
        spares_the_gpu = change.gpu_ns <= max(0, -change.shuffles * _SHUFFLE_GPU_NS)
        adds_a_kernel = 2 * change.kernel_shares > KERNEL_SHARES
        return spares_the_cpu and spares_the_gpu and not adds_a_kernel and change.flops <= _PADDING * before.flops
