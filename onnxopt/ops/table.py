"""The one table of operators. A standard operator that is not listed gets its shapes from ONNX's schema."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import numpy as np
from onnx import defs

from onnxopt.graph import Node, Type, Value, schema
from onnxopt.ops import arithmetic, classical, kernels, reshapes, shapes, windows
from onnxopt.ops.axes import contracting, indexing, mapping, normalizing
from onnxopt.ops.axes.description import Describe
from onnxopt.ops.definitions.library import is_defined
from onnxopt.ops.einsum import einsum_type
from onnxopt.ops.kernels import Kernel, reducer, ufunc, variadic
from onnxopt.ops.slices import slice_type

T = TypeVar("T")
ShapeFunction: TypeAlias = Callable[[Node], Type | Sequence[Type]]


class Family(enum.Enum):
    UNARY = enum.auto()
    """Elementwise on input 0. Any other input is a scalar."""
    BROADCAST = enum.auto()
    """Elementwise on all inputs, which broadcast against each other."""
    REDUCE = enum.auto()
    SHUFFLE = enum.auto()
    """Regroups or reorders the axes of input 0."""
    OTHER = enum.auto()


class Linearity(enum.IntEnum):
    """What commutes with an operator, as a function of its data. Each level includes those before it."""

    NONE = 0
    POSITIVE = 1
    """f(a x) = a f(x) for a > 0."""
    LINEAR = 2
    """f(a x + b y) = a f(x) + b f(y)."""
    AVERAGING = 3
    """Also f(x + c) = f(x) + c, as long as it pads nothing in."""


@dataclass(frozen=True)
class Operator:
    family: Family = Family.OTHER
    shape: ShapeFunction | None = None
    """The types of the outputs; None to ask the schema."""
    fold: Kernel | None = None
    symbolic: Kernel | None = None
    """Like `fold`, on small integer tensors whose elements are dimensions or None."""
    pure: bool = True
    """Whether equal inputs give equal outputs and nothing else happens. See `is_pure` for a particular node."""
    axes: Describe | None = None
    """The role of each axis, which lets shuffles cross it; None if it depends on the layout."""
    linearity: Linearity = Linearity.NONE
    jumps: bool = False
    """Whether the last bit of a float operand can change the result by a whole step."""

    @property
    def only_moves(self) -> bool:
        """Whether it copies elements without looking at them, so that its kernel suits every element type."""
        return self.fold is not None and self.fold is self.symbolic


def _unary(fold: Kernel | None = None, symbolic: Kernel | None = None, shape: ShapeFunction = shapes.same) -> Operator:
    return Operator(Family.UNARY, shape, fold, symbolic, axes=mapping.unary)


def _broadcast(fold: Kernel | None = None, symbolic: Kernel | None = None) -> Operator:
    return Operator(Family.BROADCAST, shapes.elementwise, fold, symbolic, axes=mapping.broadcast)


def _comparison(function: np.ufunc, symbolic: Kernel) -> Operator:
    return Operator(Family.BROADCAST, shapes.comparison, ufunc(function), symbolic, axes=mapping.broadcast)


def _reduction(fold: Kernel | None = None, symbolic: Kernel | None = None) -> Operator:
    return Operator(Family.REDUCE, shapes.reduction, fold, symbolic, axes=mapping.reduction)


def _move(shape: ShapeFunction, kernel: Kernel, family: Family = Family.OTHER) -> Operator:
    return Operator(family, shape, kernel, kernel)


def _other(shape: ShapeFunction, fold: Kernel | None = None) -> Operator:
    return Operator(Family.OTHER, shape, fold)


# A key may name several operators.
_ROWS: dict[str, Operator] = {
    "Identity": _move(shapes.identity, kernels.first, Family.UNARY),
    "Cast": _unary(kernels.cast, arithmetic.cast, shapes.cast),
    "Abs": _unary(ufunc(np.abs), arithmetic.absolute),
    "Neg": _unary(ufunc(np.negative), arithmetic.negative),
    "Not": _unary(ufunc(np.logical_not), arithmetic.logical_not),
    "Relu": _unary(None, arithmetic.rectify),
    "Ceil": _unary(ufunc(np.ceil)),
    "Floor": _unary(ufunc(np.floor)),
    "Round": _unary(ufunc(np.rint)),
    "Sqrt": _unary(ufunc(np.sqrt)),
    "Reciprocal": _unary(ufunc(np.reciprocal)),
    "Exp": _unary(ufunc(np.exp)),
    "Log": _unary(ufunc(np.log)),
    "Sin": _unary(ufunc(np.sin)),
    "Cos": _unary(ufunc(np.cos)),
    "Tanh": _unary(ufunc(np.tanh)),
    "Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cosh Erf Expm1 Log1p Sign Sinh Tan": _unary(),
    "Celu Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Shrink Sigmoid": _unary(),
    "Softplus Softsign Swish ThresholdedRelu onnxopt::Activation": _unary(),
    "IsInf IsNaN": _unary(shape=shapes.flags),
    "Add Sum": _broadcast(variadic(np.add), arithmetic.add),
    "Sub": _broadcast(ufunc(np.subtract), arithmetic.subtract),
    "Mul": _broadcast(ufunc(np.multiply), arithmetic.multiply),
    "Div": _broadcast(kernels.divide, arithmetic.divide),
    "Mod": _broadcast(kernels.modulo, arithmetic.modulo),
    "Pow": _broadcast(kernels.power),
    "Min": _broadcast(variadic(np.minimum), arithmetic.minimum),
    "Max": _broadcast(variadic(np.maximum), arithmetic.maximum),
    "Where": _broadcast(kernels.where, arithmetic.where),
    "BitwiseAnd": _broadcast(ufunc(np.bitwise_and)),
    "BitwiseOr": _broadcast(ufunc(np.bitwise_or)),
    "BitwiseXor": _broadcast(ufunc(np.bitwise_xor)),
    "BitShift Mean PRelu": _broadcast(),
    "And": _comparison(np.logical_and, arithmetic.logical_and),
    "Or": _comparison(np.logical_or, arithmetic.logical_or),
    "Xor": _comparison(np.logical_xor, arithmetic.logical_xor),
    "Equal": _comparison(np.equal, arithmetic.equal),
    "Less": _comparison(np.less, arithmetic.less),
    "LessOrEqual": _comparison(np.less_equal, arithmetic.at_most),
    "Greater": _comparison(np.greater, arithmetic.greater),
    "GreaterOrEqual": _comparison(np.greater_equal, arithmetic.at_least),
    "ReduceSum": _reduction(reducer(np.sum), arithmetic.total),
    "ReduceProd": _reduction(reducer(np.prod), arithmetic.product),
    "ReduceMin": _reduction(None, arithmetic.least),
    "ReduceMax": _reduction(None, arithmetic.greatest),
    "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSumSquare": _reduction(),
    "Reshape": _move(reshapes.reshape_type, kernels.first, Family.SHUFFLE),
    "Flatten": _move(reshapes.flatten_type, kernels.first, Family.SHUFFLE),
    "Squeeze": _move(reshapes.squeeze_type, kernels.first, Family.SHUFFLE),
    "Unsqueeze": _move(reshapes.unsqueeze_type, kernels.first, Family.SHUFFLE),
    "Transpose": _move(reshapes.transpose_type, kernels.transpose, Family.SHUFFLE),
    "Concat": _move(shapes.concat, kernels.concat),
    "Split": _move(shapes.split, kernels.split),
    "Slice": _move(slice_type, kernels.slice_of),
    "Gather": _move(shapes.gather, kernels.gather),
    "Expand": _move(shapes.expand, kernels.expand),
    "Tile": _move(shapes.tile, kernels.tile),
    "ConstantOfShape": _move(shapes.constant_of_shape, kernels.constant_of_shape),
    "CastLike": Operator(Family.OTHER, shapes.cast, kernels.cast, arithmetic.cast),
    "Range": Operator(Family.OTHER, shapes.range_of, kernels.range_of, arithmetic.range_of),
    "Trilu": _other(shapes.same, kernels.trilu),
    "Constant": _other(shapes.constant),
    "Shape": _other(shapes.shape_of),
    "Size": _other(shapes.size_of),
    "Pad": _other(shapes.pad),
    "NonZero": _other(shapes.non_zero),
    "OneHot": _other(shapes.one_hot),
    "TopK": _other(shapes.top_k),
    "Resize Upsample": _other(shapes.resize),
    "DepthToSpace": _other(shapes.depth_to_space),
    "SpaceToDepth": _other(shapes.space_to_depth),
    "MatMul MatMulInteger QLinearMatMul": _other(shapes.matmul),
    "Gemm": _other(shapes.gemm),
    "Einsum": _other(einsum_type),
    "Conv ConvInteger QLinearConv": _other(windows.conv_type),
    "ConvTranspose": _other(windows.conv_transpose_type),
    "AveragePool LpPool MaxPool": _other(windows.pool_types),
    "GlobalAveragePool GlobalLpPool GlobalMaxPool": _other(windows.global_pool_type),
    "GRU LSTM RNN": _other(shapes.recurrent),
    "LayerNormalization": _other(shapes.layer_normalization),
    "onnxopt::Normalization": _other(shapes.same),
    "Dropout": _other(shapes.dropout),
    "CumProd CumSum Hardmax LogSoftmax Softmax Scatter ScatterElements ScatterND": _other(shapes.same),
    "GroupNormalization InstanceNormalization LRN LpNormalization MeanVarianceNormalization": _other(shapes.same),
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike": Operator(pure=False),
}
# The domain of decision trees, linear models and their preprocessing.
_CLASSICAL_ROWS: dict[str, Operator] = {
    "Normalizer Scaler": _other(classical.as_floats),
    "Binarizer Imputer": _other(shapes.same),
    "ArrayFeatureExtractor": _other(classical.extracted_features),
    "FeatureVectorizer": _other(classical.joined_features),
    "OneHotEncoder": _other(classical.one_hot),
    "LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor": _other(classical.regression),
    "LinearClassifier SVMClassifier TreeEnsembleClassifier": _other(classical.classification),
    "CastMap CategoryMapper DictVectorizer LabelEncoder ZipMap": Operator(),
}
QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DequantizePacked"})
"""These mark what a runtime should compute in low precision, so no pass folds or shares them."""
# The axes of the operators whose family does not tell them.
_AXES: dict[str, Describe] = {
    "Identity": mapping.unary,
    "Expand": mapping.expand,
    "GlobalAveragePool GlobalMaxPool": mapping.reduction,
    "QuantizeLinear DequantizeLinear": mapping.quantizer,
    "Concat": indexing.concat,
    "Split": indexing.split,
    "Slice": indexing.slice_,
    "Gather": indexing.gather,
    "Pad": indexing.pad,
    "Tile": indexing.tile,
    "Resize": indexing.resize,
    "Trilu": indexing.trilu,
    "CumProd CumSum LpNormalization TopK": indexing.one_axis,
    "Hardmax LogSoftmax Softmax": normalizing.softmax,
    "LayerNormalization RMSNormalization onnxopt::Normalization": normalizing.layer_norm,
    "BatchNormalization GroupNormalization InstanceNormalization": normalizing.per_channel,
    "MeanVarianceNormalization": normalizing.mean_variance,
    "MatMul": contracting.matmul,
    "Gemm": contracting.gemm,
    "Conv": contracting.conv,
    "Einsum": contracting.einsum,
}
_LINEARITY = {
    "GlobalMaxPool LeakyRelu MaxPool ReduceMax ReduceMin Relu": Linearity.POSITIVE,
    "CumSum ReduceSum": Linearity.LINEAR,
    "AveragePool GlobalAveragePool ReduceMean Resize Upsample": Linearity.AVERAGING,
    "Flatten Gather Reshape Slice Squeeze Transpose Unsqueeze": Linearity.AVERAGING,
}
_JUMPS = (
    "Ceil Floor Round Mod Sign Shrink ThresholdedRelu NonZero OneHot Range Unique",
    "Equal Greater GreaterOrEqual Less LessOrEqual",
    "ai.onnx.ml::Binarizer ai.onnx.ml::LabelEncoder ai.onnx.ml::OneHotEncoder",
    "ai.onnx.ml::TreeEnsemble ai.onnx.ml::TreeEnsembleClassifier ai.onnx.ml::TreeEnsembleRegressor",
)


def _by_operator(column: Mapping[str, T]) -> dict[str, T]:
    return {op: entry for names, entry in column.items() for op in names.split()}


def _table() -> dict[str, Operator]:
    table = _by_operator(_ROWS)
    table |= {classical.PREFIX + op: row for op, row in _by_operator(_CLASSICAL_ROWS).items()}
    for op, axes in _by_operator(_AXES).items():
        table[op] = replace(table.get(op, Operator()), axes=axes)
    for op, linearity in _by_operator(_LINEARITY).items():
        table[op] = replace(table[op], linearity=linearity)
    for op in " ".join(_JUMPS).split():
        table[op] = replace(table.get(op, Operator()), jumps=True)
    return table


_TABLE = _table()
SYMBOLIC_OPS = tuple(op for op, row in _TABLE.items() if row.symbolic)
_STANDARD, _FUSED, _UNKNOWN = Operator(), Operator(pure=False), Operator(pure=False, jumps=True)


@functools.cache
def _unlisted(op: str) -> Operator:
    if "::" not in op and defs.has(op):
        return _STANDARD
    return _FUSED if is_defined(op) else _UNKNOWN


def operator(node: Node | str) -> Operator:
    op = node if isinstance(node, str) else node.op
    return _TABLE.get(op) or _unlisted(op)


def operators_of(*families: Family) -> tuple[str, ...]:
    return tuple(op for op, row in _TABLE.items() if row.family in families)


def maps_elements(node: Node, operand: Value) -> bool:
    """Whether a node is elementwise on an operand, which rules out a parameter such as a Clip's bound."""
    family = operator(node).family
    return family is Family.BROADCAST or (family is Family.UNARY and operand not in node.inputs[1:])


def is_removable(node: Node, opset: int) -> bool:
    """Whether nothing reads the node, and it is no unknown operator, which may have side effects."""
    if any(value.uses for value in node.outputs):
        return False
    is_known = schema(node.op, opset) is not None or classical.is_classical(node.op)
    return is_known or node.op.startswith("onnxopt::") or is_defined(node.op)


def is_pure(node: Node) -> bool:
    """Whether the node may be folded, or shared with its twin."""
    if node.op == "Dropout" and (training := node.input(2)):
        return training.type.data == (0,)
    return operator(node).pure and all(is_pure(inner) for graph in node.subgraphs for inner in graph.nodes)
