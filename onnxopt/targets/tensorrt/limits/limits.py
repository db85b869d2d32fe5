"""What TensorRT lacks, as found with TensorRT-RTX 1.7. Tests hold each restriction against its builder."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.analysis.loops import number_in
from onnxopt.graph import Node, Value
from onnxopt.graph.types import FLOATS
from onnxopt.symbolic import Expr

RECURRENT = ("LSTM", "GRU", "RNN")
MAX_RANK = 8
MAX_TOP_K = 3840

UNSUPPORTED = frozenset({
    "AffineGrid", "Bernoulli", "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor",
    "CenterCropPad", "Col2Im", "Compress", "ConcatFromSequence", "ConvInteger", "CumProd", "DFT", "DequantizePacked",
    "Det", "DynamicQuantizeLinear", "Expm1", "GeGLU", "GroupedMatMul", "ImageDecoder", "Log1p", "LogCumSumExp",
    "MatMulInteger", "MaxRoiPool", "MaxUnpool", "MelWeightMatrix", "Multinomial", "NegativeLogLikelihoodLoss",
    "Optional", "OptionalGetElement", "OptionalHasElement", "Pack", "QLinearConv", "QLinearMatMul", "RegexFullMatch",
    "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength",
    "SequenceMap", "SoftmaxCrossEntropyLoss", "SplitToSequence", "StringConcat", "StringNormalizer", "StringSplit",
    "SwiGLU", "TfIdfVectorizer", "Unique", "Unpack",
})  # fmt: skip
CLASSIC_ONLY = frozenset(
    {"CausalConvWithState", "DeformConv", "LinearAttention", "NonMaxSuppression", "NonZero", "RoiAlign"}
)
"""RTX has none of the plugins that these need."""
NARROW_INTEGERS = frozenset({TensorProto.INT16, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT8})
"""The integer types that TensorRT cannot compute in, and that a wider one can stand for."""
TYPES = FLOATS | {
    TensorProto.BOOL, TensorProto.INT4, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64,
    TensorProto.FLOAT4E2M1, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E8M0,
}  # fmt: skip

SIZE_OPERANDS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,), "Expand": (1,), "OneHot": (1,), "Pad": (1,), "Range": (0, 1, 2), "Reshape": (1,),
    "Resize": (2, 3), "Slice": (1, 2, 3, 4), "Split": (1,), "Tile": (1,),
}  # fmt: skip
"""The operands whose elements decide a result's shape, which TensorRT works out on the host before a run."""
HOST_OPERATORS = frozenset({
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "ConstantOfShape", "Div", "Equal", "Expand", "Flatten",
    "Floor", "Gather", "Greater", "GreaterOrEqual", "Identity", "If", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul",
    "Neg", "Not", "Or", "Pow", "Range", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape",
    "Round", "ScatterND", "Sign", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where",
    "Xor",
})  # fmt: skip


DROPS_WRONG_AXIS = "drops the wrong axis of a vector times a batch"


class Restriction(NamedTuple):
    ops: tuple[str, ...]
    applies: Callable[[Node], object]
    problem: str


def _first(node: Node, slot: int) -> float:
    value = node.input(slot)
    if value.const and value.const.size:
        return float(value.const.array().flat[0])
    return number if isinstance(number := number_in(value), int) else 0


def is_static(value: Value) -> bool:
    return value.type.shape is not None and all(isinstance(dim, int) for dim in value.type.shape)


def _rank(node: Node, slot: int) -> int | None:
    shape = node.input(slot).type.shape
    return None if shape is None else len(shape)


def _is_computed(node: Node, slot: int) -> bool:
    """Whether an operand is given, and only a run tells its elements."""
    value = node.input(slot)
    return bool(value) and not value.const and not value.default and value.type.data is None


def _is_a_size(value: Value) -> bool:
    return isinstance(number_in(value), Expr)


def _omits_sliced_axes(node: Node) -> bool:
    starts, rank = node.input(1).type.shape, _rank(node, 0)
    return bool(starts and rank) and not node.input(3) and starts != (rank,)


def _is_strided_and_dilated(node: Node) -> bool:
    return all(set(node.attrs.get(name, ())) - {1} for name in ("strides", "dilations"))


def _casts_packed_type(node: Node) -> bool:
    return node.input(0).dtype != node.output.dtype and not _PACKED.isdisjoint((node.input(0).dtype, node.output.dtype))


def _clips_int8_by_operands(node: Node) -> bool:
    return node.input(0).dtype == TensorProto.INT8 and not (node.input(1).const and node.input(2).const)


def _head_size(node: Node, slot: int) -> int | None:
    shape = node.input(slot).type.shape
    if not shape or not isinstance(width := shape[-1], int):
        return None
    heads: int = node.attrs.get("kv_num_heads" if slot else "q_num_heads", 1) if len(shape) == 3 else 1
    return width // max(heads, 1)


def _needs_attention_kernel(node: Node) -> bool:
    """The builder takes apart only an unmasked Attention on operands of rank 3 and fixed shape."""
    is_plain = (
        _rank(node, 0) == 3 and is_static(node.input(0)) and not node.input(3) and not node.attrs.get("is_causal")
    )
    return not is_plain and not node.input(6)


def _has_unusual_heads(node: Node) -> bool:
    size = _head_size(node, 0)
    return _needs_attention_kernel(node) and size is not None and not 8 < size <= 256


def _reduces(node: Node) -> bool:
    return bool(node.attrs.get("reduction", "none") != "none")


def _resizes_unusually(node: Node) -> bool:
    attrs, unusual = node.attrs, ("half_pixel_symmetric", "tf_crop_and_resize")
    keeps_ratio = attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    return keeps_ratio or bool(attrs.get("antialias")) or attrs.get("coordinate_transformation_mode") in unusual


def is_vector_times_batch(node: Node) -> bool:
    """Whether a MatMul is known to have a 1-D left operand and a right one with batch axes."""
    left, right = (node.input(slot).type.shape or () for slot in (0, 1))
    return len(left) == 1 and len(right) > 2


SINGLE_RESULT = ("Attention", "LayerNormalization", "MaxPool")
NEED_MATRICES = ("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax")
_REDUCTIONS = (
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "ReduceSumSquare",
)  # fmt: skip
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_PACKED = frozenset({TensorProto.FLOAT4E2M1, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E8M0, TensorProto.INT4})
_MOD_TYPES = (TensorProto.UNDEFINED, TensorProto.INT32, TensorProto.INT64)

RESTRICTIONS = (
    Restriction(SINGLE_RESULT, lambda n: len(n.outputs) > 1, "gives only its first result"),
    Restriction(NEED_MATRICES, lambda n: _rank(n, 0) == 1, "takes no vector"),
    Restriction(_POOLS, lambda n: set(n.attrs.get("dilations", ())) - {1}, "has no dilations"),
    Restriction((*_REDUCTIONS, "Squeeze", "Unsqueeze"), lambda n: _is_computed(n, 1), "needs constant axes"),
    Restriction(("Attention",), lambda n: n.attrs.get("softcap"), "has no softcap"),
    Restriction(("Attention",), lambda n: n.input(4), "takes no past"),
    Restriction(("Attention",), lambda n: n.input(3) and n.attrs.get("is_causal"), "is masked or causal, not both"),
    Restriction(("Attention",), lambda n: _head_size(n, 1) != _head_size(n, 2), "needs keys and values of one size"),
    Restriction(("BatchNormalization",), lambda n: n.attrs.get("training_mode"), "has no training mode"),
    Restriction(("BatchNormalization",), lambda n: (_rank(n, 1) or 1) > 1, "takes one scale for each channel"),
    Restriction(("Cast", "CastLike"), _casts_packed_type, "leaves fp8 and 4-bit types to Q/DQ nodes"),
    Restriction(("Clip",), _clips_int8_by_operands, "takes int8 only with constant bounds"),
    Restriction(("Dropout",), lambda n: _first(n, 2) or _is_computed(n, 2), "has no training mode"),
    Restriction(("DequantizeLinear",), lambda n: n.input(0).dtype == TensorProto.INT32, "does not take int32"),
    Restriction(("Einsum", "MatMul"), lambda n: n.input(0).dtype not in (0, *FLOATS), "does not take integers"),
    Restriction(("Gemm",), lambda n: any(v.type.shape and v.rank != 2 for v in n.inputs[:2]), "takes only matrices"),
    Restriction(("LpPool",), lambda n: n.attrs.get("p", 2) > 2, "has only the norms 1 and 2"),
    Restriction(("MatMul",), is_vector_times_batch, DROPS_WRONG_AXIS),
    Restriction(
        ("Mod",),
        lambda n: n.input(0).dtype not in _MOD_TYPES and not n.attrs.get("fmod"),
        "needs fmod=1 for types other than int32 and int64",
    ),
    Restriction(("OneHot",), lambda n: _is_computed(n, 1) or _is_a_size(n.input(1)), "needs a constant depth"),
    Restriction(("ReduceMax", "ReduceMin"), lambda n: n.input(0).dtype == TensorProto.BOOL, "does not take booleans"),
    Restriction(("Resize",), _resizes_unusually, "has no antialiasing, cropping, symmetric mode or kept aspect ratio"),
    Restriction(("ScatterND",), _reduces, "has no reduction"),
    Restriction(("Slice",), _omits_sliced_axes, "needs its axes named, unless it cuts them all"),
    Restriction(("STFT",), lambda n: _is_computed(n, 1), "needs a constant step"),
    Restriction(("TopK",), lambda n: _first(n, 1) > MAX_TOP_K, f"takes {MAX_TOP_K} elements at most"),
)
RTX_RESTRICTIONS = (
    Restriction(
        ("Attention",),
        lambda n: n.input(0).dtype == TensorProto.FLOAT and _needs_attention_kernel(n),
        "has kernels only in 16 bits",
    ),
    Restriction(("Attention",), _has_unusual_heads, "has kernels only for heads of size 9 to 256"),
    Restriction(("ConvTranspose",), _is_strided_and_dilated, "is strided or dilated, not both"),
    Restriction(("Range",), lambda n: n.input(0).dtype == TensorProto.FLOAT16, "does not take float16"),
    Restriction(("ScatterElements",), _reduces, "has no reduction"),
)
