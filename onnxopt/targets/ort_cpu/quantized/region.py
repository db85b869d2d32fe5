"""Convolutions in eight bits, and the region of the graph that stays in eight bits between them.

The integer kernels work channels-last and the float ones in blocks, so each change of type is a change of layout too.
A convolution is therefore cheap only beside others that are quantized, which `borders` tells the search.

Each tensor of the region has a fixed step, and a scale for each channel that the weights on both sides take up.
Tensors that an Add, a pool or a gate connects, or that meet the same kernel, are one *family*, and share those scales.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxopt.analysis import walks
from onnxopt.graph import Array, Graph, Node, Value
from onnxopt.precision.quantization.convolutions import Kernels, Range, best_range, window_probe
from onnxopt.precision.quantization.forms import Border, Form, Observations, Offer, Writer
from onnxopt.precision.quantization.products import Layer, Size
from onnxopt.precision.quantization.sites import Site
from onnxopt.precision.quantization.smoothing import balance
from onnxopt.precision.quantization.statistics import Probe, Statistics
from onnxopt.precision.quantization.weights import Grid
from onnxopt.targets.ort_cpu.quantized import carriers, transposed
from onnxopt.targets.ort_cpu.quantized.carriers import LARGEST_BIAS, Coded, clamp_after, parameters
from onnxopt.targets.ort_cpu.quantized.rates import Rates
from onnxopt.targets.ort_cpu.quantized.spare_channels import spare_channels

_CONVERSION_PASSES = 2.5  # a change of type, of layout and of the channels' scales
_DEPTHWISE_EFFORT = 3  # of a dense kernel's time for the same arithmetic, in either type
_STRENGTH = 0.6  # of the smoothing before a dense convolution
_STRENGTH_ON_LARGE_MAPS, _LARGE_MAP = 1.25, 3000
"""A channel's peak over so many positions is seldom exceeded by much, so its range can end there."""
_POOL_HEADROOM = 2  # a sample gives a global pool only one row, so new inputs often exceed its peaks
_LEAST_GAIN = 0.5  # of a depthwise filter, relative to the median
_LONGEST_BLOCK = 5


class Region:
    def __init__(
        self, graphs: Sequence[Graph], convolutions: Sequence[Site], kept: Collection[Node], rates: Rates
    ) -> None:
        """`graphs` are the main graph and then the subgraphs that the region may enter."""
        self._rates, self._kept = rates, kept
        self._sites = {site.heads[0]: self._with_clamp(site) for site in convolutions}
        self._operands: dict[Node, Sequence[Value]] = {}
        """The activations that each convolution and carrier reads, in the graph's order."""
        self._results: dict[Node, Value] = {}
        """What each gives, after the Relu or Clip that its range stands in for."""
        self._makers: dict[Value, Node] = {}
        for node in (node for node in graphs[0].walk() if node.graph in graphs):
            operands = () if node in kept else carriers.operands_of(node)
            if site := self._sites.get(node):
                self._join(node, [site.x], site.results[0])
            elif any(value in self._makers for value in operands):
                self._join(node, operands, self._clamped(node.output) if node.op == "Add" else node.output)
        self._drop_dead_ends()
        self._values = dict.fromkeys([*self._makers, *itertools.chain(*self._operands.values())])
        tensors = {node: [*operands, self._results[node]] for node, operands in self._operands.items()}
        self._spare = dict(spare_channels(tensors, self._sites))
        self.ranges: dict[Value, Range] = {}
        self.kernels = Kernels()

    def _join(self, node: Node, operands: Sequence[Value], result: Value) -> None:
        self._operands[node], self._results[node], self._makers[result] = operands, result, node

    def _drop_dead_ends(self) -> None:
        """Drop the carriers that lead to no convolution. They would round their results and save no conversion.

        A global pool does save one if its operand has another reader in the region.
        """
        for node, operands in reversed(list(self._operands.items())):
            readers = self._results[node].consumers
            if carriers.is_global_pool(node):
                readers = [*readers, *(other for other in operands[0].consumers if other is not node)]
            if node not in self._sites and not any(reader in self._operands for reader in readers):
                del self._operands[node], self._makers[self._results.pop(node)]

    def _clamped(self, value: Value) -> Value:
        clamp = clamp_after(value)
        return clamp.output if clamp and clamp not in self._kept else value

    def _with_clamp(self, site: Site) -> Site:
        result = self._clamped(site.results[0])
        nodes = dict.fromkeys(filter(None, (*site.nodes, result.producer)))
        return dataclasses.replace(site, nodes=tuple(nodes), results=(result,))

    def probes(self) -> list[Probe]:
        return [*(Probe(value, 1) for value in self._values), *map(_window_probe, self._sites.values())]

    def offers(self, seen: Observations) -> Iterator[Offer]:
        """Those of an earlier call become void."""
        self.ranges, self.kernels = {}, Kernels()
        statistics = {value: seen[Probe(value, 1)] for value in self._values}
        for family in self._families([value for value in self._values if statistics[value].runs]):
            if all(statistics[value].is_usable for value in family):
                scale = self._scale(family, statistics)
                for value in family:
                    self.ranges[value] = self._range(value, scale, statistics)
        for node, result in self._results.items():
            if node.op in carriers.KEEPS_CODES and result in self.ranges:
                self.ranges[result] = self.ranges[node.inputs[0]]
        for group, sites in enumerate(self._blocks()):
            for site in sites:
                if site.x in self.ranges and site.results[0] in self.ranges:
                    self.kernels.add(site, seen[_window_probe(site)], self.ranges[site.x])
                    yield dataclasses.replace(self._offer(site, statistics), group=group)

    def _range(self, value: Value, scale: Array, statistics: Mapping[Value, Statistics]) -> Range:
        step, zero, *_ = best_range(statistics[value], scale, floor=self._floor(value, statistics))
        if value in self._makers and carriers.is_global_pool(self._makers[value]):
            step *= _POOL_HEADROOM
        return Range(step, zero, scale, self._spare[value])

    def _blocks(self) -> Iterator[list[Site]]:
        """Runs of convolutions that end where the fewest tensors are live, such as a network's residual blocks.

        One fp32 convolution between two int8 ones would gain little, since its operand and result are still rounded.
        """
        order = list(self._operands)
        last_read = {value: at for at, node in enumerate(order) for value in self._operands[node]}
        starts = [at for at, node in enumerate(order) if node in self._sites]
        live = [sum(last_read.get(self._results[node], 0) >= at for node in order[:at]) for at in starts] + [0]
        first = 0
        while first < len(starts):
            ends = range(first + 1, min(first + _LONGEST_BLOCK, len(starts)) + 1)
            end = min(ends, key=lambda end: max(live[end], 1))
            yield [self._sites[order[at]] for at in starts[first:end]]
            first = end

    def _addend(self, value: Value) -> Value | None:
        """The y of relu(value + y), if that is the value's only use."""
        node = value.sole_consumer
        if node and node.op == "Add" and self._results.get(node, node.output) is not node.output:
            other = node.inputs[node.inputs[0] is value]
            return other if other.type.shape == value.type.shape else None
        return None

    def _floor(self, value: Value, statistics: Mapping[Value, Statistics]) -> Array | None:
        """The value below which nothing needs to be represented: where a gate is 0, or −y before relu(value + y).

        Values of equal shape are sampled at the same positions.
        """
        if (shut := carriers.shut_below(value)) is not None:
            return np.array(shut, np.float32)
        other = self._addend(value)
        if other is None or not statistics[other].is_sampled_like(statistics[value]):
            return None
        return np.minimum(-statistics[other].sample(), 0)

    def _families(self, values: Sequence[Value]) -> list[list[Value]]:
        links: dict[Value, list[Hashable]] = {value: [] for value in self._values}
        for node, result in self._results.items():
            if site := self._sites.get(node):
                links[site.x].append(site.weights[0])
            elif operands := carriers.scaled_like_result(node):
                for value in (*operands, result):
                    links[value].append(node)
        return walks.connected(values, links.__getitem__)

    def _takes_scales(self, family: Sequence[Value]) -> bool:
        """Whether every node that makes or reads the family in eight bits can take a scale for each channel.

        A gate needs a slower kernel for that, which pays beside a depthwise convolution, where channels differ most.
        """
        makers = [self._makers.get(value) for value in family]
        if any(value.made_by("Clip") for value in family):
            return False
        if not all(node and (node in self._sites or carriers.scaled_like_result(node)) for node in makers):
            return False
        readers = [(node, value) for value in family for node in value.consumers if node in self._operands]
        neighbours = [*makers, *(node for node, _ in readers)]
        is_beside_depthwise = any(site.is_depthwise for node in neighbours if node and (site := self._sites.get(node)))
        return all(
            is_beside_depthwise
            if carriers.computes_hard_gate(node)
            else node in self._sites or value in carriers.scaled_like_result(node)
            for node, value in readers
        )

    def _reach(self, value: Value, seen: Statistics) -> Array:
        """Each channel's greatest magnitude, without the negative values that have no effect."""
        low = 0 if self._addend(value) else carriers.shut_below(value)
        depth = -seen.low if low is None else np.minimum(-seen.low, -low)
        return np.asarray(np.maximum(seen.high, depth).max(0).clip(0))

    def _scale(self, family: Sequence[Value], statistics: Mapping[Value, Statistics]) -> Array:
        if not self._takes_scales(family):
            return np.ones(len(statistics[family[0]].mean), np.float32)
        readers = [self._sites[node] for value in family for node in value.consumers if node in self._sites]
        reaches = [self._reach(value, statistics[value]) for value in family]
        trust = min(statistics[value].steadiness for value in family)
        reach = np.max([each / max(each.max(), 1e-30) for each in reaches], 0)
        dense = [site.projections[0] for site in readers if site.projections[0].groups == 1]
        if not dense:  # a depthwise filter takes its channel's scale into its own step
            gains = _gains(readers)
            scale = balance(reach * gains, np.ones_like(reach), trust) / gains
            return np.asarray(scale / np.median(scale), np.float32)
        magnitudes = (abs(projection.matrices(projection.weight.array())).max(2) for projection in dense)
        relative = [(each / (each.max(1, keepdims=True) + 1e-30)).max(0) for each in magnitudes]
        is_large = min(statistics[value].rows for value in family) >= _LARGE_MAP
        strength = _STRENGTH_ON_LARGE_MAPS if is_large else _STRENGTH
        return balance(reach, np.max(relative, 0), min(strength * trust, 1))

    def _offer(self, site: Site, statistics: Mapping[Value, Statistics]) -> Offer:
        projection, x, y = site.projections[0], site.x, site.results[0]
        rows = statistics[x if site.is_transposed else y].rows
        size = Size(rows, projection.weight.size // projection.filters, projection.filters)
        effort = _DEPTHWISE_EFFORT if projection.channels == 1 else 1
        ns = self._rates.product(size, 8, effort) + self._rates.passes(0.5, statistics[y].elements)
        if x not in self._makers:
            ns += self._conversion(statistics[x]) / len(x.uses)
        if any(reader not in self._operands for reader in y.consumers):
            ns += self._conversion(statistics[y])
        float_ns = self._rates.product(size, 32, effort) + self._rates.passes(1, statistics[y].elements)
        runs = statistics[y].runs
        return Offer(site, [_Convolution(self, site, runs * ns)], runs * float_ns, runs * size.operations)

    def _conversion(self, seen: Statistics) -> float:
        return self._rates.passes(_CONVERSION_PASSES, seen.elements)

    def borders(self, seen: Observations) -> Iterator[Border]:
        """Between each convolution and those whose results reach it, which share the cost of one conversion."""
        sources: dict[Value, dict[Site, None]] = {}
        for node, operands in self._operands.items():
            before = {source: None for value in operands for source in sources.get(value, ())}
            site = self._sites.get(node)
            sources[self._results[node]] = {site: None} if site else before
            if site and before:
                ns = seen[Probe(site.results[0], 1)].runs * self._conversion(seen[Probe(site.x, 1)])
                yield from (Border(source, site, ns / len(before)) for source in before)

    def carry(self, writer: Writer, node: Node) -> None:
        """A carrier takes eight bits if all its operands have them, or one has and a convolution wants them."""
        if node in self._sites or node not in self._operands:
            return
        operands, result = self._operands[node], self._results[node]
        if not all(value in self.ranges for value in (*operands, result)):
            return
        have = [value in writer.codes for value in operands]
        is_wanted = any(self._sites.get(reader) in writer.chosen for reader in result.consumers)
        if all(have) or (any(have) and is_wanted):
            coded = [Coded(self.codes(writer, value), self.ranges[value]) for value in operands]
            codes = carriers.write(writer, node, coded, self.ranges[result])
            writer.replacements[result] = self.floats(writer, result, codes)

    def codes(self, writer: Writer, value: Value) -> Value:
        if value not in writer.codes:
            scaled = _by_channel(writer, value, 1 / self.ranges[value].scale, value.rank)
            codes = writer.op("QuantizeLinear", scaled, *parameters(writer, self.ranges[value]))
            if spare := self.ranges[value].spare:
                pads = [0] * (2 * value.rank)
                pads[value.rank + 1] = spare
                codes = writer.op("Pad", codes, pads=pads)
            writer.codes[value] = codes
        return writer.codes[value]

    def floats(self, writer: Writer, value: Value, codes: Value) -> Value:
        """What takes the place of a value that now comes in eight bits. It is dropped if nothing reads it."""
        writer.codes[value] = codes
        if spare := self.ranges[value].spare:
            codes = writer.op("Slice", codes, starts=[0], ends=[-spare], axes=[1])
        factor = 2 if any(self._is_lone_float(writer, reader) for reader in value.consumers) else 1
        restored = writer.op("DequantizeLinear", codes, *parameters(writer, self.ranges[value], 1 / factor))
        return _by_channel(writer, restored, factor * self.ranges[value].scale, value.rank)

    def _is_lone_float(self, writer: Writer, node: Node) -> bool:
        """Whether it is a convolution that stays in fp32, and whose result may be quantized at once.

        ONNX Runtime would round its weights too, with one step for all filters, unless a Mul stands before it.
        """
        if not node.op.startswith("Conv") or self._sites.get(node) in writer.chosen:
            return False
        clamp = node.output.sole_consumer
        result = clamp.output if clamp and clamp.op in ("Relu", "Clip") else node.output
        readers = (reader for reader in result.consumers if reader in self._operands)
        return any(reader not in self._sites or self._sites[reader] in writer.chosen for reader in readers)


def _window_probe(site: Site) -> Probe:
    return site.probe._replace(window=transposed.window(site.heads[0])) if site.is_transposed else window_probe(site)


def _gains(readers: Sequence[Site]) -> Array:
    """By how much the depthwise filters amplify each channel's rounding error.

    A channel that hardly varies may look negligible, but the normalization that was folded into its filter enlarges it.
    """
    kernels = [site.projections[0].weight.array() for site in readers if site.is_depthwise]
    if not kernels:
        return np.ones(1)
    norms = np.max([np.linalg.norm(kernel.reshape(len(kernel), -1), axis=1) for kernel in kernels], 0)
    return np.asarray(np.maximum(norms, _LEAST_GAIN * np.median(norms) + 1e-3 * norms.max() + 1e-12))


def _by_channel(writer: Writer, x: Value, factors: Array, rank: int) -> Value:
    return writer.op("Mul", x, writer.floats(factors.reshape(-1, *[1] * (rank - 2)))) if (factors != 1).any() else x


class _Convolution(Form):
    name = "int8 with fixed steps"

    def __init__(self, region: Region, site: Site, ns: float) -> None:
        self._region, self._site = region, site
        self.ns, self.bytes = ns, site.weight_bytes(8)

    @functools.cached_property
    def _layer(self) -> Layer:
        """The result's scales go into the filters' steps. The depthwise kernel widens before it adds."""
        x, y = (self._region.ranges[value] for value in (self._site.x, *self._site.results))
        grid = Grid(TensorProto.INT8, 0, not self._site.is_depthwise)
        codes, steps, bias = self._region.kernels.layer(self._site, grid)
        # A filter of zeros has next to no step, and its bias would not fit.
        steps = np.where(codes.reshape(len(codes), -1).any(1), steps, abs(bias) / x.step / LARGEST_BIAS + steps)
        units = np.clip(np.rint(bias.astype(np.float64) / (steps * x.step)), -LARGEST_BIAS, LARGEST_BIAS)
        steps = steps / np.resize(y.scale, len(steps))  # for each phase of a transposed convolution
        if not y.spare:
            return Layer(codes, steps, units.astype(np.int32))
        filters = (0, y.spare)
        codes = np.pad(codes, [filters, *[(0, 0)] * (codes.ndim - 1)])
        return Layer(codes, np.pad(steps, filters, "edge"), np.pad(units, filters).astype(np.int32))

    def write(self, writer: Writer) -> Sequence[Value]:
        region, x, (y,) = self._region, self._site.x, self._site.results
        codes, steps, bias = self._layer
        operand = region.codes(writer, x), *parameters(writer, region.ranges[x])
        kernel = writer.once(codes, writer.constant), writer.floats(steps), writer.constant(np.zeros((), np.int8))
        result = *parameters(writer, region.ranges[y]), writer.constant(bias)
        result_codes = writer.op("QLinearConv", *operand, *kernel, *result, **self._attributes())
        if self._site.is_transposed:
            result_codes = transposed.interleaved(writer, self._site, result_codes)
        return [region.floats(writer, y, result_codes)]

    def _attributes(self) -> dict[str, Any]:
        node = self._site.heads[0]
        if self._site.is_transposed:
            return {"pads": transposed.window(node).pads}
        return {**node.attrs, "group": len(self._layer.codes)} if self._site.is_depthwise else dict(node.attrs)
