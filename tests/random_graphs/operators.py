"""Steps that apply one operator, with random parameters, to a value."""

import math
import string

import numpy as np
from onnx import helper

from tests.random_graphs.draft import LENGTH, STRETCHED, in_runs, is_static, require

END = 2**63 - 1


def any_axis(d, x):
    require(x.rank)
    return d.randrange(x.rank)


def some_axes(d, x):
    require(x.rank)
    return d.sample(range(x.rank), d.randint(1, min(x.rank, d.choice([1, 2, 4]))))


def replaced(shape, axis, *dims):
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def transposed(d, x, *perm):
    return d.op("Transpose", x, perm=perm)


def reshaped(d, x, *shape):
    """By a target with 0 and -1 in it, or by one that is computed."""
    target = [0 if x.shape[at : at + 1] == (dim,) and d.chance(0.6) else dim for at, dim in enumerate(shape)]
    free = [at for at, dim in enumerate(target) if not is_static(dim)] or list(range(len(target)))
    if free and d.chance(0.3 if is_static(*target) else 0.8):
        target[d.choice(free)] = -1
    if d.may_be_empty and is_ambiguous(target, x.shape):
        require(d.opset >= 14)
        return d.op("Reshape", x, d.shape_tensor(shape), allowzero=1)
    return d.op("Reshape", x, d.shape_tensor(target))


def is_ambiguous(target, source):
    """Whether a computed 0 could copy another size and the Reshape still succeed, which inference trusts it not to."""
    computed = [at for at, dim in enumerate(target) if not is_static(dim) and source[at : at + 1] != (dim,)]
    open_sizes = [dim for dim in target if not is_static(dim) or dim < 1]
    return bool(computed) and len(open_sizes) > 1


def regrouped(d, shape):
    """Another shape with as many elements: axes merged, split, or both, with or without unit axes."""
    shape = list(shape)
    for _ in range(d.choice([1, 1, 2, 3])):
        at, kind = d.randrange(len(shape) + 1), d.random()
        if kind < 0.4 and len(shape) > 1:
            at = min(at, len(shape) - 2)
            shape[at : at + 2] = [shape[at] * shape[at + 1]]
        elif kind < 0.85 and shape:
            dim = shape[at := at % len(shape)]
            factor = d.choice([f for f in (2, 3, 4) if dim // f * f == dim] or [1])
            shape[at : at + 1] = d.sample([factor, dim // factor], 2)
        else:
            shape.insert(at, 1)
    return shape


def source(d, shape, dtype=None):
    """A value of this shape that is not constant: one that exists, an input, or a shuffle of an input."""
    dtype, kind = dtype or d.dtype, d.random()
    if kind < 0.4 and (alike := [x for x in d.visible() if (x.shape, x.dtype) == (tuple(shape), dtype)]):
        return d.choice(alike)
    if kind < 0.55 and len(shape) > 1:
        perm = d.sample(range(len(shape)), len(shape))
        return transposed(d, d.input([shape[perm.index(at)] for at in range(len(shape))], dtype), *perm)
    if kind < 0.65:
        return reshaped(d, d.input(regrouped(d, shape), dtype), *shape)
    return d.input(shape, dtype)


def operand(d, shape, dtype, fan=1):
    return d.weight(shape, dtype, fan) if is_static(*shape) and d.chance(0.5) else source(d, shape, dtype)


def broadcastable(d, shape):
    """A shape that broadcasts against this one, and may enlarge it."""
    if d.chance(0.35):
        return shape
    own = [d.dim() if dim == 1 and d.chance(0.2) else dim if d.chance(0.6) else 1 for dim in shape]
    own = [STRETCHED if dim == LENGTH and d.chance(0.2) else dim for dim in own]
    return (d.dim(), *own) if d.chance(0.1) else tuple(own[d.randint(0, len(own)) * d.chance(0.6) :])


def transpose(d, x):
    require(x.rank > 1)
    return d.op("Transpose", x, perm=None if d.chance(0.1) else d.sample(range(x.rank), x.rank))


def reshape(d, x):
    return reshaped(d, x, *regrouped(d, x.shape))


def unit_axes(d, x):
    units = [at for at, dim in enumerate(x.shape) if dim == 1]
    if units and d.chance(0.6):
        axes = sorted(d.sample(units, d.randint(1, len(units))))
        return d.op("Squeeze", x, axes=[d.axis(axis, x.rank) for axis in axes])
    if d.chance(0.3):
        return d.op("Flatten", x, axis=d.randint(0, x.rank))
    rank = x.rank + d.choice([1, 1, 2])
    return d.op("Unsqueeze", x, axes=[d.axis(axis, rank) for axis in sorted(d.sample(range(rank), rank - x.rank))])


def shuffle(d, x):
    return d.attempt(d.choice([transpose, transpose, reshape, reshape, unit_axes]), x) or x


def unary(d, x):
    names = "Relu Relu Neg Abs Identity Clip"
    if x.dtype.kind == "f":
        names += " Tanh Sigmoid Sin" + " Erf LeakyRelu Elu HardSigmoid HardSwish Gelu Softplus" * (x.dtype != "float64")
    op = d.choice(names.split())
    require(x.dtype in (np.float32, np.float16) or d.opset >= 14 or op not in ("Relu", "Clip"))
    return d.op(op, x, **({"min": d.choice([-1.0, 0.0, None]), "max": d.choice([2.0, None])} if op == "Clip" else {}))


def cast(d, x):
    there = d.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(d.choice(["f4", "f8", "i4", "i8", "?"]))))
    return d.op("Cast", shuffle(d, there), to=helper.np_dtype_to_tensor_dtype(x.dtype))


def binary(d, x):
    op, shape = d.choice(["Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min", "Sum", "PRelu"]), x.shape
    require(op in ("Add", "Mul", "Sub") or (x.dtype == np.float32 and d.opset > 7))
    if op in ("Div", "PRelu"):
        shape = [dim if is_static(dim) and d.chance(0.5) else 1 for dim in shape][d.randint(0, x.rank) :]
        return d.op(op, x, d.weight(shape, x.dtype, positive=True))
    others = [operand(d, broadcastable(d, shape), x.dtype) for _ in range(2 if op == "Sum" else 1)]
    return d.op(op, *d.sample([x, *others], len(others) + 1))


def where(d, x):
    other = operand(d, broadcastable(d, x.shape), x.dtype)
    test = operand(d, broadcastable(d, x.shape), np.bool_) if d.chance(0.6) else d.op("Less", x, other)
    return d.op("Where", test, *d.sample([x, other], 2))


def softmax(d, x):
    op = d.choice(["Softmax", "Softmax", "LogSoftmax"] + ["Hardmax"] * (x.dtype == np.float32))
    return d.op(op, x, axis=None if x.rank > 1 and d.chance(0.2) else d.axis(any_axis(d, x), x.rank))


def reduce(d, x):
    op = "Reduce" + d.choice(["Sum", "Max", "Min"] + ["Mean", "Mean", "L1", "L2", "SumSquare"] * (x.dtype == "f4"))
    axes = None if d.chance(0.1) else [d.axis(axis, x.rank) for axis in some_axes(d, x)]
    return d.op(op, x, axes=axes, keepdims=d.choice([0, 1, None]))


def arg(d, x):
    require(x.dtype == np.float32)
    axis = any_axis(d, x)
    if d.chance(0.5):
        y = d.op(d.choice(["ArgMax", "ArgMin"]), x, axis=d.axis(axis, x.rank), keepdims=d.randint(0, 1))
    else:
        values, y = d.node("TopK", [x], 2, axis=d.axis(axis, x.rank), k=d.randint(1, min(in_runs(x.shape[axis]))))
        if d.chance(0.6):
            return values
    return d.op("Cast", y, to=helper.np_dtype_to_tensor_dtype(x.dtype))


def scan(d, x):
    axis = d.axis(any_axis(d, x), x.rank)
    if d.chance(0.2):
        return d.op("Trilu", x, upper=d.randint(0, 1))
    return d.op("CumSum", x, d.constant(axis), reverse=d.randint(0, 1), exclusive=d.randint(0, 1))


def normalize(d, x):
    axis, kind = any_axis(d, x), d.choice(["Layer", "Layer", "Layer", "RMS", "Batch", "Instance", "Group", "Lp", "MV"])
    require(x.dtype.kind == "f" and (x.dtype == np.float32 or kind in ("Layer", "Batch")))
    if kind in ("Layer", "RMS"):
        shape = x.shape[axis if d.chance(0.85) else -1 :]
        affine = [d.weight(shape, x.dtype) for _ in range(1 + (kind == "Layer" and d.chance(0.7)))]
        results = 3 if kind == "Layer" and d.chance(0.1) else 1
        return d.node(f"{kind}Normalization", [x, *affine], results, axis=d.axis(axis, x.rank), epsilon=0.01)[0]
    if kind == "Lp":
        return d.op("LpNormalization", x, axis=d.axis(axis, x.rank), p=d.randint(1, 2))
    if kind == "MV":
        axes = sorted(some_axes(d, x))
        require(d.opset >= 13 and min(in_runs(math.prod(x.shape[at] for at in axes))) > 3)
        return d.op("MeanVarianceNormalization", x + d.input(x.shape), axes=axes)
    require(x.rank > 2 - (kind == "Batch") and (kind != "Group" or d.opset >= 21))
    vectors = [d.weight(x.shape[1:2], x.dtype, positive=at == 3) for at in range(4 if kind == "Batch" else 2)]
    groups = d.choice([g for g in (1, 2, 3) if x.shape[1] % g == 0]) if kind == "Group" else None
    return d.op(f"{kind}Normalization", x, *vectors, epsilon=0.01, num_groups=groups)


def quantizer(d, x, kind):
    """The scale, zero point and attributes: per tensor, per axis or blocked."""
    axis = any_axis(d, x)
    shape, attrs = (), {}
    if d.opset >= 21 and is_static(*x.shape) and d.chance(0.4):
        shape, attrs = replaced(x.shape, axis, (x.shape[axis] + 1) // 2), {"axis": axis, "block_size": 2}
    elif d.opset >= 13 and d.chance(0.6):
        shape, attrs = (x.shape[axis],), {"axis": d.axis(axis, x.rank)}
    scale = d.weight(shape, np.float32, fan=400, positive=True)
    return [scale, d.constant(d.random_array(shape, kind, 0, 3 if kind == np.uint8 else 1), kind)], attrs


def quantize(d, x):
    require(x.dtype == np.float32)
    parameters, attrs = quantizer(d, x, d.choice([np.int8, np.uint8]))
    return d.op("DequantizeLinear", d.op("QuantizeLinear", x, *parameters, **attrs), *parameters, **attrs)


def concat(d, x):
    axis = any_axis(d, x)
    shapes = [x.shape if d.chance(0.5) else replaced(x.shape, axis, d.dim()) for _ in range(d.randint(1, 2))]
    parts = [x, *(operand(d, shape, x.dtype) for shape in shapes)]
    return d.op("Concat", *d.sample(parts, len(parts)), axis=d.axis(axis, x.rank))


def sliced(d, x, axis, start, end):
    return d.op("Slice", x, starts=[start], ends=[end], axes=[d.axis(axis, x.rank)])


def parts_of(d, x, axis, sizes):
    """x in parts, by a Split, Slices or Gathers."""
    kind, starts = d.random(), np.cumsum([0, *sizes]).tolist()
    if kind < 0.65:
        is_implied = len(set(sizes)) == 1 and d.chance(0.5)
        attrs = {"num_outputs": len(sizes) if d.opset >= 18 else None} if is_implied else {"split": sizes}
        return d.node("Split", [x], len(sizes), axis=d.axis(axis, x.rank), **attrs)
    spans = [(start, d.near(start + size, start + size + 1)) for start, size in zip(starts, sizes, strict=False)]
    if kind < 0.9:
        return [sliced(d, x, axis, start, END if end == starts[-1] and d.chance(0.5) else end) for start, end in spans]
    return [d.op("Gather", x, d.constant(range(start, min(end, starts[-1]))), axis=axis) for start, end in spans]


def chunks(d, x, axis):
    dim, count = x.shape[axis], d.choice([2, 2, 3, 4])
    if not is_static(dim):
        if dim // count * count == dim:
            return d.node("Split", [x], count, axis=axis, num_outputs=count if d.opset >= 18 else None)
        return [sliced(d, x, axis, 0, 1), sliced(d, x, axis, *d.choice([(-1, END), (1, END), (0, 2)]))]
    require(dim >= count)
    cuts = range(dim // count, dim, dim // count) if dim % count == 0 else sorted(d.sample(range(1, dim), count - 1))
    return parts_of(d, x, axis, np.diff([0, *cuts, dim]).tolist())


def split(d, x):
    return d.choice(chunks(d, x, any_axis(d, x)))


def slice_(d, x):
    axes = some_axes(d, x)
    forms = [(0, 1, 1), (1, END, 1), (0, -1, 1), (-2, END, 1), (0, END, 1), (0, 3, 1)]
    forms += [(0, END, 2), (-1, -END, -1)] * (d.opset >= 10)
    starts, ends, steps = zip(*(d.choice(forms) for _ in axes), strict=True)
    steps = steps if set(steps) != {1} else None
    return d.op("Slice", x, starts=starts, ends=ends, axes=[d.axis(axis, x.rank) for axis in axes], steps=steps)


def gather(d, x):
    axis = any_axis(d, x)
    limit, shape = min(in_runs(x.shape[axis])), d.dims(0, 0, 1, 1, 2)
    bounds = {"low": -limit * (d.opset >= 11), "high": limit}
    if is_static(*shape) and d.chance(0.7):
        indices = d.constant(d.random_array(shape, np.int64, **bounds))
    else:
        indices = shuffle(d, d.input(shape, d.choice([np.int32, np.int64]), **bounds))
    return d.op("Gather", x, indices, axis=d.axis(axis, x.rank))


def gather_elements(d, x):
    """With indices that are repeated along some axes."""
    require(d.opset >= 11)
    axis = any_axis(d, x)
    limit, shape = min(in_runs(x.shape[axis])), (*x.shape[:axis], d.randint(1, 2), *x.shape[axis + 1 :])
    require(limit)
    distinct = [dim if at == axis or d.chance(0.4) else 1 for at, dim in enumerate(shape)]
    indices = d.op("Expand", d.input(distinct, np.int64, low=-limit, high=limit), d.shape_tensor(shape))
    return d.op("GatherElements", x, indices, axis=d.axis(axis, x.rank))


def gather_nd(d, x):
    require(d.opset >= 12 and x.rank > 1)
    batch, depth = d.choice([(0, 1), (0, 2), (1, 1)])
    limit = min(size for dim in x.shape[: batch + depth] for size in in_runs(dim))
    require(limit)
    indices = d.input((*x.shape[:batch], *d.dims(0, 1), depth), np.int64, low=-limit, high=limit)
    return d.op("GatherND", x, indices, batch_dims=batch)


def pad(d, x):
    axes, mode = some_axes(d, x), d.choice(["constant", "constant", "edge", "reflect"])
    require(mode != "reflect" or all(min(in_runs(x.shape[axis])) > 2 for axis in axes))
    require(x.dtype == np.float32 or (d.opset >= 11 and x.dtype != np.float16))
    listed = axes if d.opset >= 18 and d.chance(0.4) else None
    pads = [d.randint(0, 2) * (axis in axes) for _ in range(2) for axis in listed or range(x.rank)]
    return d.op("Pad", x, pads=pads, mode=mode, axes=listed, value=d.choice([None, None, 0.0, 1.0]))


def tile(d, x):
    axes = some_axes(d, x)
    return d.op("Tile", x, d.constant([1 + (axis in axes) for axis in range(x.rank)]))


def expand(d, x):
    shape = [d.dim() if dim == 1 else d.choice([dim, 1]) for dim in x.shape]
    return d.op("Expand", x, d.shape_tensor([*d.dims(0, 0, 1), *shape]))


def resize(d, x, axes=None):
    require(x.dtype == np.float32)
    is_linear = x.rank == 4 and (axes or [2]) != [1] and d.chance(0.5)
    axes = axes or (d.choice([[2, 3], [2, 3], [1, 2]]) if is_linear else some_axes(d, x))
    factors, mode = [2 if axis in axes else 1 for axis in range(x.rank)], "linear" if is_linear else "nearest"
    if d.opset < 11:
        require(d.opset > 7 and (not is_linear or axes == [2, 3]))
        return d.op("Resize" if d.opset == 10 else "Upsample", x, d.constant(factors, np.float32), mode=mode)
    listed = axes if d.opset >= 18 and d.chance(0.3) else None
    empty, given = d.constant([], np.float32) if d.opset < 13 else None, listed or range(x.rank)
    if d.chance(0.6):
        amounts = [d.constant([factors[axis] for axis in given], np.float32)]
    else:
        amounts = [empty, d.shape_tensor([x.shape[axis] * factors[axis] for axis in given])]
    corners = d.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    return d.op("Resize", x, empty, *amounts, mode=mode, axes=listed, coordinate_transformation_mode=corners)


def pool(d, x):
    require(3 <= x.rank <= 5 and x.dtype == np.float32)
    op, rank = d.choice(["AveragePool", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"]), x.rank - 2
    if op.startswith("Global"):
        return d.op(op, x)
    pads = [d.randint(0, 1) if min(min(in_runs(dim)) for dim in x.shape[2:]) > 1 else 1] * 2 * rank
    counts = d.randint(0, 1) if op == "AveragePool" else None
    window = {"kernel_shape": [2] * rank, "strides": [d.randint(1, 2)] * rank, "pads": pads}
    return d.node(op, [x], 2 if op == "MaxPool" and d.chance(0.3) else 1, count_include_pad=counts, **window)[0]


def matmul(d, x):
    require(x.rank)
    is_left = d.chance(0.7)
    inner = x.shape[-1 if is_left else -min(x.rank, 2)]
    matrix = (inner,) if d.chance(0.1) else (inner, d.dim()) if is_left else (d.dim(), inner)
    batch = broadcastable(d, x.shape[:-2]) if len(matrix) == 2 and d.chance(0.4) else ()
    other = operand(d, (*batch, *matrix), x.dtype, fan=max(in_runs(inner)))
    if x.dtype == np.float32 and is_static(*other.shape) and d.chance(0.1):
        parameters, attrs = quantizer(d, other, np.int8)
        other = d.op("DequantizeLinear", d.weight(other.shape, np.int8), *parameters, **attrs)
    return x @ other if is_left else other @ x


def gemm(d, x):
    require(x.rank == 2 and x.dtype.kind == "f")
    flags, slot = [d.randint(0, 1), d.randint(0, 1)], d.chance(0.3)
    inner, free = x.shape[flags[slot] == slot], d.dim()
    other = operand(d, (inner, free) if flags[not slot] != slot else (free, inner), x.dtype)
    a, b = (other, x) if slot else (x, other)
    m, n = a.shape[flags[0]], b.shape[not flags[1]]
    c = (
        operand(d, d.choice([(n,), (n,), (1, n), (m, 1), (m, n), ()]), x.dtype)
        if d.opset < 11 or d.chance(0.6)
        else None
    )
    scales = {name: d.choice([None, None, None, 0.5]) for name in ("alpha", "beta")}
    return d.op("Gemm", a, b, c, transA=flags[0], transB=flags[1], **scales)


def einsum(d, x):
    require(x.rank and x.dtype != np.float16)
    own = list(string.ascii_lowercase[: x.rank])
    sizes = dict(zip(own, x.shape, strict=True)) | {letter: d.dim() for letter in "xy"}
    if d.chance(0.15):
        return d.op("Einsum", x, equation=f"{''.join(own)}->{''.join(d.sample(own, x.rank - d.chance(0.3)))}")
    shared = d.sample(own, d.randint(0, min(x.rank, 3)))
    theirs = shared + list("xy"[: d.randint(not shared, 2)])
    d.shuffle(theirs)
    result = [a for a in dict.fromkeys(own + theirs) if d.chance(0.35 if a in shared else 0.96)]
    result = d.sample(result, len(result)) if d.chance(0.6) else result
    other = operand(d, [1 if a in result and d.chance(0.1) else sizes[a] for a in theirs], x.dtype)
    terms, operands = zip(*d.sample([("".join(own), x), ("".join(theirs), other)], 2), strict=True)
    return d.op("Einsum", *operands, equation=f"{','.join(terms)}->{''.join(result)}")


def conv(d, x, filters=None, **window):
    """Pointwise half the time; otherwise with strides, dilations, groups and padding of any kind."""
    require(3 <= x.rank <= 5 and is_static(x.shape[1]) and x.dtype in (np.float32, np.float16))
    rank, channels = x.rank - 2, x.shape[1]
    window = window or conv_window(d, x)
    group = d.choice([g for g in (1, 1, 1, 1, 1, 2, channels) if channels % g == 0 and (filters or g) % g == 0])
    filters, kernel = filters or group * d.choice([1, 2, 3, 4]), window["kernel_shape"]
    op = "ConvTranspose" if "output_padding" in window else "Conv"
    shape = (filters, channels // group) if op == "Conv" else (channels, filters // group)
    weight = d.weight((*shape, *kernel), x.dtype, fan=channels * math.prod(kernel))
    bias = d.weight((filters,), x.dtype) if d.chance(0.6) else None
    require(len(kernel) == rank)
    return d.op(op, x, weight, bias, group=group, **window)


def conv_window(d, x):
    rank = x.rank - 2
    if d.chance(0.45):
        return {"kernel_shape": [1] * rank}
    kernel, strides = ([d.choice(options) for _ in range(rank)] for options in ([1, 2, 3, 3], [1, 1, 2]))
    window = {"kernel_shape": kernel, "strides": strides}
    if d.chance(0.25):
        pads = [d.randrange(k) * d.chance(0.5) for k in kernel * 2]
        return window | {"pads": pads, "output_padding": [d.randrange(stride) for stride in strides]}
    if d.chance(0.15):
        return window | {"auto_pad": d.choice(["SAME_UPPER", "SAME_LOWER"])}
    dilations = [d.choice([1, 1, 1, 2]) for _ in kernel]
    short = [max((k - 1) * s + 1 - min(in_runs(n)), 0) for k, s, n in zip(kernel, dilations, x.shape[2:], strict=True)]
    extra = [d.randint(0, 1) for _ in kernel] if d.chance(0.5) else [0] * rank
    return window | {"dilations": dilations, "pads": short + extra}


OPERATORS = {
    unary: 3, cast: 1, binary: 6, where: 1, softmax: 1, reduce: 3, arg: 1, scan: 1, normalize: 3, quantize: 1.5,
    concat: 2, split: 2, slice_: 1.5, gather: 2, pad: 1, tile: 1, expand: 1.5, resize: 1.5, pool: 1, matmul: 5,
    gemm: 5, einsum: 3, conv: 3,
}  # fmt: skip


def any_operator(d, x):
    for step in d.choices(list(OPERATORS), list(OPERATORS.values()), k=4):
        if y := d.attempt(step, x):
            return y
    return x
