"""The forms that this target offers for a model's products, convolutions and tables."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import ClassVar

from onnxopt.analysis.cost.processors import Processor
from onnxopt.graph import Model, Node
from onnxopt.precision.quantization.forms import Border, Observations, Offer, Quantizer, Writer
from onnxopt.precision.quantization.products import Products
from onnxopt.precision.quantization.statistics import Probe
from onnxopt.precision.quantization.tables import table_offer
from onnxopt.targets.ort_cpu.quantized.rates import Rates
from onnxopt.targets.ort_cpu.quantized.region import Region
from onnxopt.targets.ort_cpu.quantized.schemes import schemes


class CpuQuantizer(Quantizer):
    opsets: ClassVar = {"int8": 11, "int4": 11}

    def __init__(self, model: Model, processor: Processor, precision: str, kept: Collection[Node]) -> None:
        super().__init__(model, processor, precision, kept)
        self._rates = Rates(processor)
        self._region = Region(model.graph, [site for site in self.sites if site.is_conv], kept, self._rates)
        self._products = [site for site in self.sites if not (site.is_conv or site.is_table)]

    def probes(self) -> Iterable[Probe]:
        return [*(Probe(site.x, site.axis) for site in self._products), *self._region.probes()]

    def offers(self, seen: Observations) -> Iterator[Offer]:
        yield from self._region.offers(seen)
        products = []
        for site in self._products:
            if (statistics := self.statistics(site, seen)).is_usable:
                each = Products(site, statistics)
                float_ns = self._rates.product(each.size, bits=32)
                choices = schemes(self._rates, each.size, self.precision, site.x in self.padded)
                products.append(each.offer(choices, float_ns))
        yield from products
        yield from (table_offer(site, products) for site in self.sites if site.is_table)

    def borders(self, seen: Observations) -> Iterable[Border]:
        return self._region.borders(seen)

    def carry(self, writer: Writer, node: Node) -> None:
        self._region.carry(writer, node)
