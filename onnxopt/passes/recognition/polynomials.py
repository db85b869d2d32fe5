"""Elementwise arithmetic as a polynomial, so that recognizers are blind to operand order and grouping."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from onnx import TensorProto

from onnxopt.analysis.patterns import scalar
from onnxopt.graph import Node, Value

Monomial: TypeAlias = tuple[Value, ...]
Polynomial: TypeAlias = dict[Monomial, float]
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow")
_DEPTH, _TERMS = 7, 8


def monomial(*factors: Value) -> Monomial:
    return tuple(sorted(factors, key=id))


def _total(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    result: Polynomial = {}
    for key, coefficient in terms:
        result[key] = result.get(key, 0) + coefficient
    return result


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _total((monomial(*m, *n), j * k) for m, j in a.items() for n, k in b.items())


def expand(value: Value, depth: int = _DEPTH) -> Polynomial:
    """The value in terms of others. An operand with several readers stays a variable, as does all but arithmetic."""
    if (number := scalar(value)) is not None:
        return {(): number}
    node = value.made_by(*ARITHMETIC)
    result = _apply(node, depth - 1) if node and depth and (depth == _DEPTH or len(value.uses) == 1) else None
    return result if result and len(result) <= _TERMS else {(value,): 1}


def expand_operand(value: Value) -> Polynomial:
    return expand(value, _DEPTH - 1)


def _apply(node: Node, depth: int) -> Polynomial | None:
    a, number = expand(node.inputs[0], depth), scalar(node.input(1))
    match node.op:
        case "Neg":
            return _times(a, {(): -1})
        case "Div":
            return _times(a, {(): 1 / number}) if number else None
        case "Pow":
            return _times(a, a) if number == 2 else _times(a, _times(a, a)) if number == 3 else None
    b = expand(node.inputs[1], depth)
    if node.op == "Mul":
        return _times(a, b)
    return _total([*a.items(), *_times(b, {(): 1 if node.op == "Add" else -1}).items()])


def variables(polynomial: Polynomial) -> list[Value]:
    return list(dict.fromkeys(value for key in polynomial for value in key))


def is_close(a: float, b: float, dtype: int) -> bool:
    """Whether two constants are the same but for their rounding."""
    return math.isclose(a, b, rel_tol=2e-3 if dtype == TensorProto.FLOAT16 else 1e-6)


def matches(polynomial: Polynomial, wanted: Mapping[Monomial, float], dtype: int) -> bool:
    terms = {monomial(*key): coefficient for key, coefficient in wanted.items()}
    return polynomial.keys() == terms.keys() and all(is_close(polynomial[key], k, dtype) for key, k in terms.items())
