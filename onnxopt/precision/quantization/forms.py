"""The quantized forms that a target offers for each site, and how the chosen ones are written into the model."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from onnxopt.analysis.cost.processors import Processor
from onnxopt.graph import Array, Builder, Graph, Model, Node, Value
from onnxopt.ops.table import is_removable
from onnxopt.precision.quantization.padding import padded_values
from onnxopt.precision.quantization.sites import Site, find_sites
from onnxopt.precision.quantization.statistics import Probe, Statistics

Observations = Mapping[Probe, Statistics]
_MOST_COPIES = 2  # of one tensor of weights


class Writer(Builder):
    """Builds new values beside the old ones, which it replaces only at the end."""

    def __init__(self, graph: Graph, opset: int, chosen: Mapping[Site, Form], is_alone: bool = False) -> None:
        super().__init__(graph, opset)
        self.chosen = chosen
        self.is_alone = is_alone
        """Whether a form stands by itself in a branch, and so may change no node outside its site."""
        self.replacements: dict[Value, Value] = {}
        self.codes: dict[Value, Value] = {}
        """The old values that are there in eight bits too."""
        self.root: Node | None = None
        self._shared: dict[int, Value] = {}

    def added(self, node: Node) -> None:
        if self.root:
            node.place, node.name = self.root.place, self.root.name

    def once(self, source: Array, build: Callable[[Array], Value]) -> Value:
        """Build a value from these weights on the first call, and reuse it on later ones."""
        if id(source) not in self._shared:
            self._shared[id(source)] = build(source)
        return self._shared[id(source)]

    def floats(self, array: Array | float, dtype: int = TensorProto.FLOAT) -> Value:
        return self.constant(np.asarray(array, helper.tensor_dtype_to_np_dtype(dtype)))

    def contrib(self, op: str, /, *inputs: Value, **attrs: Any) -> Value:
        """One of ONNX Runtime's own operators."""
        return self.op(f"com.microsoft::{op}", *inputs, **attrs)


class Form(abc.ABC):
    """One way to compute a site in fewer bits. Its weights are rounded when it is first written."""

    name: str
    ns: float
    """Its estimated time."""
    bytes: int
    """Of its weights."""
    noise: float = 1.0
    """The predicted squared error of its results, which means something only beside the site's other forms."""

    @abc.abstractmethod
    def write(self, writer: Writer) -> Sequence[Value]:
        """The site's results."""

    def rows(self, writer: Writer, indices: Value) -> Value | None:
        """Gather these filters of its first product from its own quantized weights, if it can."""
        return None


@dataclass(frozen=True)
class Offer:
    site: Site
    forms: Sequence[Form]
    """From the fastest to the most accurate."""
    float_ns: float
    """The estimated time of the site as it is."""
    operations: float = 0
    group: int | None = None
    """Offers with the same one have equally many forms, and are taken or left together."""


class Border(NamedTuple):
    """What it costs if one of two sites is quantized, and the other is not."""

    first: Site
    second: Site
    ns: float


class Quantizer(abc.ABC):
    """A target's forms for one typed model. No site has a node that is `kept`."""

    opsets: ClassVar[Mapping[str, int]]
    """The precisions that it has forms for, each with the least opset that can express them."""
    around: ClassVar[str] = "fp32"
    """The precision of the rest, which the model has been converted to."""

    def __init__(self, model: Model, processor: Processor, precision: str, kept: Collection[Node]) -> None:
        self.model, self.processor, self.precision, self.kept = model, processor, precision, kept
        self.dtype = TensorProto.FLOAT if self.around == "fp32" else TensorProto.FLOAT16
        self.sites: list[Site] = []
        self.shared: list[Site] = []
        """Those whose weights many others read too. Each would round a copy for itself."""
        for site in find_sites(model.graph, self.dtype):
            if any(len(each.node.inputs[1].uses) > _MOST_COPIES for each in site.projections):
                self.shared.append(site)
            elif not any(node in kept for node in site.nodes):
                self.sites.append(site)
        self.padded = padded_values(model.graph)
        """The activations whose padded rows may hold anything. Such a row must not affect another row's step."""

    def statistics(self, site: Site, seen: Observations) -> Statistics:
        """Those of the activation of a site of products, without what padded rows may have added."""
        statistics = seen[Probe(site.x, site.axis)]
        return statistics.without_padding() if site.x in self.padded else statistics

    @abc.abstractmethod
    def probes(self) -> Iterable[Probe]:
        """The activations that calibration is to watch."""

    @abc.abstractmethod
    def offers(self, seen: Observations) -> Iterable[Offer]:
        """A site may have none."""

    def borders(self, seen: Observations) -> Iterable[Border]:
        return ()

    def carry(self, writer: Writer, node: Node) -> None:  # noqa: B027 - optional
        """Keep a node that belongs to no chosen site in eight bits, if that spares its neighbours a conversion."""

    def write(self, chosen: Mapping[Site, Form], report: Callable[[float], None] = lambda done: None) -> None:
        """Edit the model, which `recast.tentatively` can take back. `report` is told the share that is done."""
        graph = self.model.graph
        writer, order = Writer(graph, self.model.opset, chosen), graph.sorted()
        owners = {node: site for site in chosen for node in site.nodes}
        for position, node in enumerate(order):
            writer.root = node
            if (site := owners.get(node)) is None:
                self.carry(writer, node)
            elif node is site.heads[0]:
                report(position / len(order))
                writer.replacements.update(zip(site.results, chosen[site].write(writer), strict=True))
        for old, new in writer.replacements.items():
            new.name = old.name
            graph.replace(old, new)
        sweep(self.model)


def sweep(model: Model) -> None:
    """Drop what nothing reads any more, and declare the runtime's domain if a node is from there."""
    graph = model.graph
    for node in reversed(graph.sorted()):
        if is_removable(node, model.opset) or (node.origin is None and not any(v.uses for v in node.outputs)):
            graph.remove(node)
    graph.initializers = {value: None for value in graph.initializers if value.uses or not value.const}
    if "com.microsoft" not in model.opsets and any(node.op.startswith("com.microsoft::") for node in graph.walk()):
        model.shell.opset_import.add(domain="com.microsoft", version=1)
