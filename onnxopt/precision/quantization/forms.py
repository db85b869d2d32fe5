"""The quantized forms that a target offers for each site, and how the chosen ones are written into the model."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from onnxopt.analysis.cost.processors import Processor
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.graph import Array, Builder, Graph, Model, Node, Value
from onnxopt.ops.table import is_removable
from onnxopt.precision.expose import exposable_graphs
from onnxopt.precision.half.recast import graphs_of
from onnxopt.precision.quantization.padding import padded_values
from onnxopt.precision.quantization.sites import Site, find_sites, sharing_weights
from onnxopt.precision.quantization.statistics import Probe, Statistics

Observations = Mapping[Probe, Statistics]


class Writer(Builder):
    """Builds new values beside the old ones, which it replaces only at the end."""

    def __init__(self, model: Model, chosen: Mapping[Site, Form], is_alone: bool = False) -> None:
        super().__init__(model.graph, model.opset)
        self.chosen = chosen
        self.is_alone = is_alone
        """Whether each form stands by itself in a branch, and so may change no node outside its site."""
        self.replacements: dict[Value, Value] = {}
        self.codes: ChainMap[Hashable, Value] = ChainMap()
        """The old values that are there in eight bits too, as far as the current graph can see them."""
        self._model = model
        self._root: Node | None = None
        self._shared: dict[int, Value] = {}
        self._floats: dict[Hashable, Value] = {}

    @contextlib.contextmanager
    def at(self, node: Node) -> Iterator[None]:
        """Within the block, new nodes get this one's graph, place and name."""
        before = self.graph, self._root
        self.graph, self._root = node.graph, node
        yield
        self.graph, self._root = before

    @contextlib.contextmanager
    def inside(self, graph: Graph) -> Iterator[None]:
        """Within the block, new nodes go into this graph, and no other graph will read their codes."""
        before = self.graph, self.codes
        self.graph, self.codes = graph, self.codes.new_child()
        yield
        self.graph, self.codes = before

    def added(self, node: Node) -> None:
        if self._root:
            node.place, node.name = self._root.place, self._root.name

    def once(self, source: Array, build: Callable[[Array], Value]) -> Value:
        """Build a value from these weights on the first call, where all graphs see it, and reuse it on later ones."""
        if id(source) not in self._shared:
            with self.inside(self._model.graph):
                self._shared[id(source)] = build(source)
        return self._shared[id(source)]

    def floats(self, numbers: Array | float, dtype: int = TensorProto.FLOAT) -> Value:
        """A constant. Equal ones, such as the steps of a shared weight, are stored once."""
        array = np.asarray(numbers, helper.tensor_dtype_to_np_dtype(dtype))
        if (key := (dtype, array.shape, array.tobytes())) not in self._floats:
            self._floats[key] = self.constant(array)
        return self._floats[key]

    def finish(self) -> None:
        """Put the new values in the place of the old, and drop what nothing reads any more."""
        model = self._model
        for old, new in self.replacements.items():
            new.name = old.name
            model.graph.replace(old, new)
        nodes = list(model.graph.walk())
        for node in reversed(nodes):
            if is_removable(node, model.opset) or (node.origin is None and not any(v.uses for v in node.outputs)):
                node.graph.remove(node)
        for graph in graphs_of(model):
            graph.initializers = {value: None for value in graph.initializers if value.uses or not value.const}
        needs_domain = any(node.alive and node.op.startswith("com.microsoft::") for node in nodes)
        if needs_domain and "com.microsoft" not in model.opsets:
            model.shell.opset_import.add(domain="com.microsoft", version=1)

    def contrib(self, op: str, /, *inputs: Value, **attrs: Any) -> Value:
        """One of ONNX Runtime's own operators."""
        return self.op(f"com.microsoft::{op}", *inputs, **attrs)


class Form(abc.ABC):
    """One way to compute a site in fewer bits. Its weights are rounded when it is first written."""

    name: str
    ns: float
    """Its estimated time, in the mean over the application's calls."""
    bytes: float
    """Of its share of the weights."""
    noise: float = 1.0
    """The predicted squared error of its results. For products it is a share of a typical row's square."""
    is_optional = False
    """Whether it gets only what the other forms leave of the bound, so that it never pushes a site to a slower one."""

    @abc.abstractmethod
    def write(self, writer: Writer) -> Sequence[Value]:
        """The site's results."""

    def rows(self, writer: Writer, indices: Value, factors: Array) -> Value | None:
        """Gather these filters of its first product from its quantized weights, times a factor for each input."""
        return None


@dataclass(frozen=True)
class Offer:
    site: Site
    forms: Sequence[Form]
    """From the fastest to the most accurate."""
    float_ns: float
    """The estimated time of the site as it is."""
    operations: float = 0
    group: Hashable = None
    """Offers with the same one, or with a weight in common, have equally many forms, and take the same of them."""


class Border(NamedTuple):
    """What it costs if one of two sites is quantized, and the other is not."""

    first: Site
    second: Site
    ns: float


class Quantizer(abc.ABC):
    """A target's forms for one typed model. No site has a node that is `kept`, each for its reason."""

    opsets: ClassVar[Mapping[str, int]]
    """The precisions that it has forms for, each with the least opset that can express them."""
    around: ClassVar[str] = "fp32"
    """The precision of the rest, which the model has been converted to."""
    enters_subgraphs: ClassVar[bool] = False
    """Whether its forms may stand in the branches of an If and in the body of a Loop."""
    splits_outliers: ClassVar[bool] = False
    """Whether it pays to compute a block's outlier neurons apart, in a few more nodes."""

    def __init__(
        self, model: Model, processor: Processor, precision: str, kept: Mapping[Node, str], sizes: Mapping[str, int]
    ) -> None:
        self.model, self.processor, self.precision, self.kept = model, processor, precision, kept
        self.sizes = sizes
        """The example sizes that the user plans for, which may be larger than those of the samples."""
        self.dtype = TensorProto.FLOAT if self.around == "fp32" else TensorProto.FLOAT16
        self.graphs = list(exposable_graphs(model.graph)) if self.enters_subgraphs else [model.graph]
        found = find_sites(self.graphs, self.dtype, kept)
        self.sites = [site for site in found if not any(node in kept for node in site.nodes)]
        self.padded = padded_values(model.graph)
        """The activations whose padded rows may hold anything. Such a row must not affect another row's step."""

    @functools.cached_property
    def example(self) -> ExampleSizes:
        return ExampleSizes(self.model, self.sizes)

    @property
    def size_worth(self) -> float:
        """The worth of all the weights' bytes, as a share of all the sites' time."""
        return 0.25

    @property
    def may_gain_nothing(self) -> bool:
        """Whether the model is of a kind whose estimates promise a gain that a run often does not show."""
        return False

    def product_groups(self, seen: Observations) -> list[dict[Site, Statistics]]:
        """The sites of products that have usable statistics, in groups that share weights."""
        statistics = {site: self.statistics(site, seen) for site in self.sites if site.is_product}
        usable = [site for site, found in statistics.items() if found.is_usable]
        return [{site: statistics[site] for site in group} for group in sharing_weights(usable)]

    def statistics(self, site: Site, seen: Observations) -> Statistics:
        """Those of its activation, without what padded rows may have added."""
        statistics = seen[site.probe]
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
        writer, written = Writer(self.model, chosen), itertools.count()
        owners = {node: site for site in chosen for node in site.nodes}

        def write_graph(graph: Graph) -> None:
            for node in graph.sorted():
                with writer.at(node):
                    if (site := owners.get(node)) is None:
                        self.carry(writer, node)
                    elif node is site.heads[0]:
                        report(next(written) / len(chosen))
                        writer.replacements.update(zip(site.results, chosen[site].write(writer), strict=True))
                for subgraph in node.subgraphs:
                    with writer.inside(subgraph):
                        write_graph(subgraph)

        write_graph(self.model.graph)
        writer.finish()
