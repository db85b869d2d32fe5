"""The forms that this target offers for a model's products, convolutions, tables, attention and recurrences."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

from onnxopt.analysis.cost.processors import Processor
from onnxopt.graph import Model, Node, enclosing
from onnxopt.precision.quantization.forms import Border, Observations, Offer, Quantizer, Writer
from onnxopt.precision.quantization.products import Products
from onnxopt.precision.quantization.sites import Site, sharing_weights
from onnxopt.precision.quantization.statistics import Probe, Statistics
from onnxopt.precision.quantization.tables import table_offers
from onnxopt.targets.ort_cpu.quantized.rates import Rates
from onnxopt.targets.ort_cpu.quantized.recurrences import Recurrences
from onnxopt.targets.ort_cpu.quantized.region import Region
from onnxopt.targets.ort_cpu.quantized.schemes import schemes
from onnxopt.targets.ort_cpu.quantized.scores import long_scores
from onnxopt.targets.ort_cpu.quantized.transposed import transposed_sites

_MOBILE_SHARE = 0.2  # of the convolutions, that are depthwise


class CpuQuantizer(Quantizer):
    opsets: ClassVar = {"int8": 11, "int4": 11}
    enters_subgraphs = True
    splits_outliers = True

    def __init__(
        self, model: Model, processor: Processor, precision: str, kept: Mapping[Node, str], sizes: Mapping[str, int]
    ) -> None:
        super().__init__(model, processor, precision, kept, sizes)
        self.sites += transposed_sites(self.graphs, kept)
        self._rates = Rates(processor)
        self._region = Region(self.graphs, [site for site in self.sites if site.is_conv], kept, self._rates)
        self._tables = [site for site in self.sites if site.is_table]
        self._scores = long_scores(self, self._rates)
        self._recurrences = Recurrences(self, self._rates)

    @property
    def may_gain_nothing(self) -> bool:
        """Without VNNI, a mobile network loses in its activations and depthwise layers what the others gain."""
        convolutions = [site for site in self.sites if site.is_conv]
        depthwise = [site for site in convolutions if site.projections[0].channels == 1]
        has_many_depthwise = len(depthwise) > _MOBILE_SHARE * len(convolutions)
        is_convolutional = len(convolutions) > len(self.sites) / 2
        return self.processor.saturates and is_convolutional and has_many_depthwise

    def probes(self) -> Iterable[Probe]:
        """A table in a subgraph is watched to see that it runs at all. Otherwise its error would go unmeasured."""
        watched = (site for site in self.sites if site.is_product or (site.is_table and site.graph.owner))
        long = (scores.site for scores in self._scores)
        return [*(site.probe for site in (*watched, *long, *self._recurrences.sites)), *self._region.probes()]

    def offers(self, seen: Observations) -> Iterator[Offer]:
        yield from self._region.offers(seen)
        products = [offer for group in self.product_groups(seen) for offer in self._product_offers(group)]
        yield from products
        yield from self._recurrences.offers(seen)
        for scores in self._scores:
            if (queries := seen[scores.site.probe]).is_usable:
                yield scores.offer(queries.runs)
        tables = [site for site in self._tables if not site.graph.owner or seen[site.probe].runs]
        for sites in sharing_weights(tables):
            yield from table_offers(sites, products)

    def _product_offers(self, group: Mapping[Site, Statistics]) -> Iterator[Offer]:
        products = Products(group)
        is_padded = any(site.x in self.padded for site in group)
        is_nested = any(len(list(enclosing(site.heads[0]))) > 1 for site in group)
        choices = schemes(self._rates, products.size, self.precision, is_padded, is_nested)
        return products.offers(choices, functools.partial(self._rates.product, bits=32))

    def borders(self, seen: Observations) -> Iterable[Border]:
        return self._region.borders(seen)

    def carry(self, writer: Writer, node: Node) -> None:
        self._region.carry(writer, node)
