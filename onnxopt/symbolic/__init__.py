"""Dimension algebra: integer polynomials over sizes, with floor division, min and max."""

from onnxopt.symbolic.algebra import broadcast, equal, evaluate, less_equal, maximum, minimum, substitute
from onnxopt.symbolic.polynomial import (
    Atom,
    Dim,
    Expr,
    Shape,
    bounds,
    divide_exactly,
    floor_divide,
    is_resolved,
    product,
    symbol,
    symbols,
    unknown,
)

__all__ = [
    "Atom", "Dim", "Expr", "Shape", "bounds", "broadcast", "divide_exactly", "equal", "evaluate", "floor_divide",
    "is_resolved", "less_equal", "maximum", "minimum", "product", "substitute", "symbol", "symbols", "unknown",
]  # fmt: skip
