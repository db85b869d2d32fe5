"""The forms of a site of products: each of a target's schemes, with the smoothing that suits it best."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxopt.graph import Array, Value
from onnxopt.precision.quantization import weights
from onnxopt.precision.quantization.forms import Form, Offer, Writer
from onnxopt.precision.quantization.sites import Site, Weight, bias, matrix
from onnxopt.precision.quantization.smoothing import Affine, Smoothing, affine_before, balance
from onnxopt.precision.quantization.statistics import Statistics, pooled
from onnxopt.precision.quantization.weights import Grid

_STRENGTHS = (0, 0.25, 0.5, 0.75)
_TRIED_FILTERS, _TRIED_ROWS = 128, 128
_ERROR_AFTER_FEEDBACK = 0.5  # of the weights' squared error
_PRICES = (60, 12, 2)
"""Each price p picks, for every width, the variant with the least log(noise) + p × time / the float product's time."""


class Size(NamedTuple):
    rows: float
    inputs: int
    filters: int
    """Of all the site's products."""

    @property
    def operations(self) -> float:
        return 2 * self.rows * self.inputs * self.filters


class Activations(NamedTuple):
    """The rows of some samples and each channel's extremes, after smoothing."""

    rows: Array
    low: Array
    high: Array


class Layer(NamedTuple):
    """One product's constants."""

    codes: Array
    steps: Array
    bias: Array


class Scheme(abc.ABC):
    """How a product is computed: the grid of its weights, what is done to its activations, and by which operators."""

    name: str
    grid: Grid
    adds_bias = True
    """Whether a product that has no bias may get one, for a shift of its input or the mean of its error."""
    is_optional = False
    """See `Form.is_optional`."""

    def at(self, size: Size) -> Scheme:
        """Itself, or a faster one with the same grid that is as accurate at this size."""
        return self

    @abc.abstractmethod
    def ns(self, size: Size, passes: int) -> float:
        """The estimated time, with so many passes of smoothing."""

    @abc.abstractmethod
    def variance(self, x: Activations) -> Array | float:
        """Of the error of a rounded activation, for each channel or for all."""

    @abc.abstractmethod
    def write(self, writer: Writer, x: Value, layers: Sequence[Layer], seen: Activations) -> Sequence[Value]:
        """Each layer applied to x, which is smoothed already."""

    def columns(self, writer: Writer, layer: Layer, indices: Value) -> Value | None:
        """A layer's weights for a vector of filters, as [filters, inputs], if they can be read from what it stores."""
        return None


class _Variant(NamedTuple):
    scheme: Scheme
    strength: float
    is_shifted: bool
    ns: float
    noise: float


class _Reader(NamedTuple):
    """One of the sites that share some weights."""

    site: Site
    seen: Statistics
    size: Size
    affine: Affine | None

    def folds(self, smoothing: Smoothing) -> bool:
        return self.affine is not None and (self.affine.takes_shift or not smoothing.shift.any())

    def ns(self, scheme: Scheme, smoothing: Smoothing) -> float:
        passes = 0 if self.folds(smoothing) else smoothing.passes
        return self.seen.runs * scheme.at(self.size).ns(self.size, passes)


class _Rounding(NamedTuple):
    weights: weights.Rounded
    shifted: Array | float
    """What the smoothing's shift takes from each filter's result."""


class Products:
    """Sites that share weights, or a single one. They have one smoothing, and each weight is rounded once."""

    def __init__(self, sites: Mapping[Site, Statistics]) -> None:
        self._readers = [_Reader(site, seen, _size(site, seen), affine_before(site)) for site, seen in sites.items()]
        self._seen = pooled(list(sites.values()))
        self._projections = {
            weight: each for site in sites for weight, each in zip(site.weights, site.projections, strict=True)
        }
        self.size = Size(self._seen.rows, self._seen.width, sum(each.filters for each in self._projections.values()))
        stride = max(self.size.filters // _TRIED_FILTERS, 1)
        matrices = list(map(matrix, self._projections.values()))
        self._sampled_weights = np.concatenate([each[:, ::stride] for each in matrices], 1, dtype=np.float32)
        self._rounded: dict[tuple[Grid, float, bool], dict[Weight, _Rounding]] = {}
        self._reach = np.max([np.maximum(each.max(1), -each.min(1)) for each in matrices], 0).astype(np.float32)

    def smoothing(self, strength: float, is_shifted: bool, bins: slice = np.s_[:]) -> Smoothing:
        shift = self._seen.mean * is_shifted
        reach = np.maximum(self._seen.high[bins].max(0) - shift, shift - self._seen.low[bins].min(0))
        return Smoothing(balance(reach, self._reach, strength), shift)

    def layers(self, site: Site, variant: _Variant) -> list[Layer]:
        """A site's constants. The rounded weights are cached for all variants with the same grid and smoothing."""
        if (key := (variant.scheme.grid, variant.strength, variant.is_shifted)) not in self._rounded:
            self._rounded[key] = dict(self._round(variant.scheme, self.smoothing(variant.strength, variant.is_shifted)))
        layers = []
        for weight, projection in zip(site.weights, site.projections, strict=True):
            rounded, shifted = self._rounded[key][weight]
            drift = rounded.drift if projection.bias or variant.scheme.adds_bias else 0
            layers.append(Layer(rounded.codes, rounded.steps, bias(projection) + shifted + drift))
        return layers

    def _round(self, scheme: Scheme, smoothing: Smoothing) -> Iterator[tuple[Weight, _Rounding]]:
        shares = weights.feedback(smoothing.apply(self._seen.sample()), scheme.adds_bias)
        mean = smoothing.apply(self._seen.mean)
        for weight, projection in self._projections.items():
            exact = matrix(projection)
            rounded = weights.round_weights(exact, smoothing.scale[:, None], mean[:, None], scheme.grid, shares)
            yield weight, _Rounding(rounded, smoothing.shift @ exact if smoothing.shift.any() else 0)

    def offers(self, schemes: Sequence[Scheme], float_ns: Callable[[Size], float]) -> Iterator[Offer]:
        """For each site, the same variants. `float_ns` estimates one run of products that stay as they are."""
        times = [reader.seen.runs * float_ns(reader.size) for reader in self._readers]
        variants = self._best_variants(schemes, sum(times))
        for reader, ns in zip(self._readers, times, strict=True):
            forms = [_Product(self, reader, variant) for variant in variants]
            yield Offer(reader.site, forms, ns, reader.seen.runs * reader.size.operations)

    def _best_variants(self, schemes: Sequence[Scheme], float_ns: float) -> list[_Variant]:
        """Those that trade time against error best, among those that are faster than `float_ns`."""
        all_variants = self._variants(schemes) if np.isfinite(self._reach).all() else []
        variants = [variant for variant in all_variants if variant.ns < float_ns]
        best: dict[_Variant, None] = {}
        for bits, price in itertools.product({variant.scheme.grid.bits for variant in variants}, _PRICES):
            same_width = (variant for variant in variants if variant.scheme.grid.bits == bits)
            best[min(same_width, key=lambda variant: math.log(variant.noise) + price * variant.ns / float_ns)] = None
        return sorted(best, key=lambda variant: (not variant.scheme.is_optional, -variant.noise))

    def _variants(self, schemes: Sequence[Scheme]) -> list[_Variant]:
        """Scales come from half of the samples and errors from the rest, or small channels would look safe."""
        sample, seen = self._seen.sample(), self._seen
        left = _ERROR_AFTER_FEEDBACK if weights.has_feedback(len(sample)) else 1
        spread, rows = sample.var(0), sample[:: max(len(sample) // _TRIED_ROWS, 1)]
        others = np.s_[1::2] if len(seen.low) > 1 else np.s_[:]
        signal = float(np.median(np.square((rows - np.median(rows, 0)) @ self._sampled_weights).sum(1))) + 1e-30
        variants = []
        for strength, is_shifted in itertools.product(_STRENGTHS, (False, True)):
            smoothing = self.smoothing(strength, is_shifted, np.s_[::2])
            x = Activations(*map(smoothing.apply, (rows, seen.low[others], seen.high[others])))
            scaled = self._sampled_weights * smoothing.scale[:, None]
            lost = {grid: np.square(grid.residual(scaled)).sum(1) for grid in {scheme.grid for scheme in schemes}}
            for scheme in (scheme for scheme in schemes if scheme.adds_bias or not is_shifted):
                of_weights = left * (spread / smoothing.scale**2) @ lost[scheme.grid]
                of_activations = (scheme.variance(x) * np.square(scaled).sum(1)).sum()
                noise = float(of_weights + of_activations) / signal + 1e-30
                ns = sum(reader.ns(scheme, smoothing) for reader in self._readers)
                variants.append(_Variant(scheme, strength, is_shifted, ns, noise))
        return variants


def _size(site: Site, seen: Statistics) -> Size:
    return Size(seen.rows, seen.width, sum(each.filters for each in site.projections))


class _Product(Form):
    def __init__(self, products: Products, reader: _Reader, variant: _Variant) -> None:
        self._products, self._reader, self._variant = products, reader, variant
        self._site, self._scheme = reader.site, variant.scheme.at(reader.size)
        self._smoothing = products.smoothing(variant.strength, variant.is_shifted)
        self.name, self.noise, self.is_optional = self._scheme.name, variant.noise, self._scheme.is_optional
        self.ns, self.bytes = (
            reader.ns(variant.scheme, self._smoothing),
            self._site.weight_bytes(self._scheme.grid.bits),
        )

    def write(self, writer: Writer) -> Sequence[Value]:
        site, seen = self._site, self._reader.seen
        extremes = Activations(*map(self._smoothing.apply, (seen.low[:0], seen.low, seen.high)))
        layers = self._products.layers(site, self._variant)
        results = self._scheme.write(writer, self._smoothed(writer), layers, extremes)
        if site.is_pixel:
            return [writer.op("Unsqueeze", result, axes=range(2, site.x.rank)) for result in results]
        return results

    def rows(self, writer: Writer, indices: Value, factors: Array) -> Value | None:
        found = self._scheme.columns(writer, self._products.layers(self._site, self._variant)[0], indices)
        return found and writer.op("Mul", found, writer.floats(factors / self._smoothing.scale, self._site.x.dtype))

    def _smoothed(self, writer: Writer) -> Value:
        affine, (scale, shift) = self._reader.affine, self._smoothing
        x, dtype = self._site.x, self._site.x.dtype
        if self._site.is_pixel:
            x = writer.op("Flatten", x)
        if affine and self._reader.folds(self._smoothing) and self._smoothing.passes and not writer.is_alone:
            with writer.at(affine.addition or affine.node):
                writer.replacements[affine.output] = affine.fold(writer, self._smoothing)
            return x
        if shift.any():
            x = writer.op("Sub", x, writer.floats(shift, dtype))
        return writer.op("Mul", x, writer.floats(1 / scale, dtype)) if (scale != 1).any() else x
