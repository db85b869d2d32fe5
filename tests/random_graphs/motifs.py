"""Steps that write what a rule looks for, in varied forms. `Draft.near` and the draft's sloppiness make near misses."""

import functools
import math

import numpy as np
from onnx import helper, numpy_helper

from tests.random_graphs import extremes
from tests.random_graphs import operators as ops
from tests.random_graphs.draft import BATCH, LENGTH, WIDTH, is_static, require
from tests.random_graphs.operators import operand, reshaped, source, transposed


def maybe(d, x, *steps, chance=0.4):
    return (d.attempt(d.choice(steps), x) or x) if d.chance(chance) else x


def rows(d, x):
    """x if it has a fixed number of channels last, or else another value that does."""
    fits = x.rank and is_static(x.shape[-1]) and x.dtype.kind == "f"
    return x if fits else source(d, (*d.dims(1, 1, 2, 3), d.choice([2, 4, 6, 16])))


def image(d, x):
    fits = 3 <= x.rank <= 4 and is_static(x.shape[1])
    return x if fits else source(d, (d.dim(), d.choice([1, 2, 4, 16]), *d.dims(1, 2, 2)))


def pixels(d, shape):
    """An image from bytes, which has no NaN for a rewrite to spread, or now and then any other."""
    if d.dtype.kind != "f" or d.chance(0.2):
        return source(d, shape)
    return d.op("Cast", d.input(shape, np.dtype(np.uint8), low=0), to=helper.np_dtype_to_tensor_dtype(d.dtype))


def dense(d, x, filters=None):
    filters = filters or d.choice([1, 2, 3, 4, 6, 8, 16])
    weight = d.weight((x.shape[-1], filters), x.dtype, fan=x.shape[-1])
    bias = d.weight((1,) * d.chance(0.15) + (filters,), x.dtype) if d.chance(0.7) or d.opset < 11 else None
    if x.rank == 2 and d.chance(0.5):
        flipped = d.chance(0.5)
        weight = transposed(d, weight, 1, 0) if flipped else weight
        return d.op("Gemm", x, weight, bias, transB=int(flipped), alpha=d.near(None, 0.5), beta=d.near(None, 0.5, 0.0))
    return x @ weight + bias if bias else x @ weight


def project(d, x):
    is_conv = 3 <= x.rank <= 4 and is_static(x.shape[1]) and d.chance(0.6)
    return ops.conv(d, x) if is_conv else dense(d, rows(d, x))


def sandwich(d, x):
    """Operators between a shuffle and its inverse."""
    require(x.rank > 1)
    perm, kind = d.sample(range(x.rank), x.rank), d.random()
    y = inner = transposed(d, x, *perm) if kind < 0.75 else x
    y = middle = reshaped(d, y, *ops.regrouped(d, y.shape)) if kind > 0.5 else y
    for _ in range(d.choice([1, 1, 2, 3])):
        y = ops.any_operator(d, y)
    if middle is not inner and math.prod(y.shape) == math.prod(middle.shape):
        y = reshaped(d, y, *inner.shape)
    if y.rank == x.rank and inner is not x:
        return transposed(d, y, *np.argsort(perm).tolist())
    return ops.shuffle(d, y)


def channels_last(d, x):
    """A block of LayerNorm and linear layers between convolutions."""
    x = ops.conv(d, image(d, x))
    y = transposed(d, x, 0, *range(2, x.rank), 1)
    y = reshaped(d, y, y.shape[0], math.prod(y.shape[1:-1]), y.shape[-1]) if d.chance(0.3) else y
    y = dense(d, maybe(d, maybe(d, y, layer_norm, chance=0.6), dense, activation))
    y = reshaped(d, y, x.shape[0], *x.shape[2:], y.shape[-1]) if y.rank != x.rank else y
    return maybe(d, transposed(d, y, 0, x.rank - 1, *range(1, x.rank - 1)), ops.conv, chance=0.7)


def affine(d, x):
    channel = d.choice([1, x.rank - 1, d.randint(0, x.rank)])
    for _ in range(d.choice([1, 1, 2, 3])):
        shape = [dim if axis == channel and is_static(dim) else 1 for axis, dim in enumerate(x.shape)]
        c = d.weight(d.choice([shape, shape[channel:], shape[channel:], ()]), x.dtype, positive=d.chance(0.5))
        divided = d.weights[c.name].min() >= 1 and d.chance(0.4)
        x = d.op("Neg", x) if d.chance(0.05) else x / c if divided else d.op(*binary_with(d, x, c))
    return x


def binary_with(d, x, c):
    return d.choice(["Add", "Add", "Sub", "Mul", "Mul"]), *d.sample([x, c], 2)


def scaled_projection(d, x):
    between = (ops.shuffle, ops.shuffle, ops.unary, ops.pool, ops.reduce, ops.resize, ops.slice_, ops.scan, ops.pad)
    x = maybe(d, maybe(d, d.choice([rows, image])(d, x), affine, ops.normalize, chance=0.6), *between)
    y = maybe(d, maybe(d, project(d, x), *between), affine, affine, ops.normalize, chance=0.8)
    return maybe(d, y, project, chance=0.3)


def padded_conv(d, x):
    x = image(d, x)
    pads = [d.near(0, 1) if axis < 2 else d.near(d.randint(0, 2), -1) for _ in range(2) for axis in range(x.rank)]
    return ops.conv(d, d.op("Pad", x, pads=pads, mode=d.near("constant", "edge"), value=d.near(None, 1.0)))


def contractions(d, x):
    """Projections in a row, or beside an operator that averages."""
    averaging = (ops.pool, ops.resize, ops.reduce, ops.slice_, ops.gather, ops.shuffle, ops.tile)
    y = maybe(d, d.choice([rows, image])(d, x), project, chance=0.7)
    return maybe(d, maybe(d, y, *averaging, chance=0.7), project, chance=0.8)


def pyramid(d, x):
    x = image(d, x)
    large = ops.resize(d, x, list(range(2, x.rank)))
    other = source(d, ops.replaced(large.shape, 1, d.choice([1, 2, 4])))
    joined = d.op("Concat", *d.sample([large, other], 2), axis=1)
    return ops.conv(d, joined, kernel_shape=[1] * (x.rank - 2))


def joined(d, parts, axis):
    """Some parts brought together again."""
    if d.chance(0.3):
        return d.choice(parts)
    if d.chance(0.5) and len({part.shape for part in parts}) == 1:
        return functools.reduce(lambda a, b: d.op(d.choice(["Add", "Mul"]), a, b), parts)
    start = d.randrange(len(parts)) * d.chance(0.5)
    chosen = parts[start:] + parts[: start * d.chance(0.5)] + [d.choice(parts)] * d.chance(0.2)
    return d.op("Concat", *chosen, axis=axis if d.chance(0.85) else ops.any_axis(d, parts[0]))


def alike(d, step, values):
    """One step, with the same random choices, on each value."""
    state, results = d.getstate(), []
    for value in values:
        d.setstate(state)
        results.append(d.attempt(step, value) or value)
    return results


def chunked(d, x):
    for _ in range(d.randint(0, 3)):
        x = maybe(d, x, ops.binary, ops.binary, ops.unary, ops.where, ops.concat, project, activation, chance=1)
    x = maybe(d, x, ops.shuffle, chance=0.25)
    axis = d.choice([ops.any_axis(d, x), x.rank - 1, min(1, x.rank - 1)])
    parts = ops.chunks(d, x, axis)
    if d.chance(0.2):
        parts[:1] = d.attempt(ops.chunks, parts[0], axis) or parts[:1]
    if d.chance(0.5):
        shared = d.weight(d.choice([(), (1,) * x.rank, x.shape[-1:] * is_static(x.shape[-1])]), x.dtype)
        parts = alike(d, d.choice([ops.unary, ops.shuffle, lambda d, part: d.op(*binary_with(d, part, shared))]), parts)
    return d.attempt(joined, parts, axis) or parts[0]


def recut(d, x):
    axis = ops.any_axis(d, x)
    parts = [x, *(operand(d, ops.replaced(x.shape, axis, d.choice([1, 2, x.shape[axis]])), x.dtype) for _ in range(2))]
    if d.chance(0.4):
        parts[1:] = [d.op("Concat", *parts[1:], axis=axis)]
    return joined(d, ops.chunks(d, d.op("Concat", *parts, axis=axis), axis), axis)


def siblings(d, x):
    if d.chance(0.4):
        window, axis = ops.conv_window(d, x := image(d, x)), 1
        parts = [ops.conv(d, x, **d.near(window, {})) for _ in range(d.randint(2, 3))]
    else:
        x, filters = rows(d, x), d.choice([None, 4])
        parts, axis = [dense(d, x, filters) for _ in range(d.randint(2, 3))], x.rank - 1
    parts = alike(d, d.choice([ops.unary, ops.shuffle, affine]), parts) if d.chance(0.6) else parts
    return d.attempt(joined, parts, axis) or parts[0]


def steps_of(d, count, batch, features):
    """The inputs of each step of a recurrence."""
    if d.chance(0.3):
        return [d.input((batch, features)) for _ in range(count)]
    axis = d.randint(0, 1)
    x = source(d, (batch, count, features) if axis else (count, batch, features))
    if d.chance(0.5):
        return [d.op("Gather", x, d.constant(step), axis=axis) for step in range(count)]
    return [d.op("Squeeze", part, axes=[axis]) for part in ops.parts_of(d, x, axis, [1] * count)]


def shared_weights(d, _):
    """Several products with one matrix."""
    features, filters = d.choice([(16, 16), (16, 32), (2, 3)])
    weight = d.weight((features, filters), d.dtype, fan=features)
    is_gemm, addend = d.chance(0.5), operand(d, d.choice([(filters,), (1, filters), ()]), d.dtype)
    steps = steps_of(d, d.randint(1, 3), d.dim(), features)
    return joined(d, [d.op("Gemm", x, weight, addend) if is_gemm else x @ weight for x in steps], 0)


def recurrence(d, _):
    batch, features, width, kind = d.dim(), d.randint(1, 3), d.randint(1, 3), d.choice(["LSTM", "GRU", "RNN"])
    count = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    widths = [d.near(width, width, 1) for _ in range(count)]
    columns = sum(widths)
    sizes = [(features, columns), (d.near(width, features), columns), (columns,), (1, columns)]
    w, r, b, c = (d.weight(shape, d.dtype, fan=shape[0]) for shape in sizes)
    h, state = (operand(d, (d.near(batch, 1), width), d.dtype) for _ in range(2))
    order, is_gemm = d.sample(range(count), count), d.chance(0.4)

    def gates(total):
        parts = ops.parts_of(d, total, 1, widths)
        return [parts[at] for at in order]

    for x in steps_of(d, d.choice([2, 2, 3]), batch, features):
        layers = ((x, w, b), (h, r, c))
        outer, inner = (d.op("Gemm", v, m, bias) if is_gemm else v @ m + bias for v, m, bias in layers)
        if kind == "LSTM":
            i, f, o, g = gates(outer + inner)
            state = d.op("Sigmoid", f) * state + d.op("Sigmoid", i) * d.op("Tanh", g)
            h = d.op("Sigmoid", o) * d.op("Tanh", state)
        elif kind == "GRU":
            (xz, xr, xn), (hz, hr, hn) = gates(outer), gates(inner)
            z, n = d.op("Sigmoid", xz + hz), d.op("Tanh", xn + d.op("Sigmoid", xr + hr) * hn)
            h = (1 - z) * n + z * h if is_gemm else (h - n) * z + n
        else:
            h = d.op("Tanh", outer + inner)
    return h


def lookup(d, _):
    classes, shape = d.randint(2, 4), d.dims(1, 2)
    index = d.input(shape, np.int64, low=-classes - 1, high=classes + 2)
    if d.chance(0.3):
        index = d.input(shape, np.int64, low=0, high=classes)
        y = d.op("Gather", d.weight((classes, *d.dims(0, 1)), d.dtype), index, axis=0)
    elif d.chance(0.5):
        require(d.dtype == np.float32 and d.opset >= 11)
        values = d.constant(d.near([0, 1], [1, 0], [0, 2]), d.dtype)
        y = dense(d, rows(d, d.op("OneHot", index, d.constant(classes), values, axis=d.near(-1, 0))))
    else:
        steps = d.constant(d.near(range(classes), range(1, classes + 1)))
        hot = d.op("Equal", *d.sample([d.op("Unsqueeze", index, axes=[index.rank]), steps], 2))
        y = dense(d, d.op("Cast", hot, to=helper.np_dtype_to_tensor_dtype(d.dtype)))
    return maybe(d, y, ops.unary, ops.binary, affine, activation, chance=0.7)


def one_head(d, _):
    """Many queries and few keys."""
    depth = d.choice([4, 16])
    x, memory = source(d, (1, d.near(32, 31), depth)), source(d, (1, d.dim(), depth))
    require(x.rank == memory.rank == 3 and x.dtype.kind == "f")
    scores = dense(d, x, depth) @ transposed(d, dense(d, memory, depth), 0, 2, 1)
    scores = maybe(d, scores, lambda _, y: y * 0.5, ops.binary)
    return dense(d, d.op("Softmax", scores, axis=d.near(2, 1)) @ dense(d, memory))


def selected_rows(d, x):
    """Some operators, of whose result only a few rows are read."""
    y = d.attempt(attention, x) if d.chance(0.3) else source(d, (d.choice([1, 2, BATCH]), d.dim(), d.dim()))
    require(y)
    for _ in range(d.randint(1, 3)):
        y = maybe(d, y, project, layer_norm, ops.binary, ops.shuffle, ops.any_operator, chance=1)
    return d.choice([ops.slice_, ops.gather, ops.gather_elements, ops.gather_nd])(d, y)


def attention(d, _):
    batch, length, heads, depth = d.choice([1, 2, BATCH]), d.dim(), d.randint(1, 3), d.choice([1, 2, 3, 15])
    x = maybe(d, source(d, (batch, length, heads * depth)), layer_norm, chance=0.5)
    require(x.rank == 3 and x.dtype.kind == "f")
    width = heads * depth
    if d.chance(0.3):
        qkv = ops.parts_of(d, dense(d, x, 3 * width), 2, [width] * 3)
    else:
        qkv = [dense(d, x, width) for _ in range(3)]
    require(all(part.shape == x.shape for part in qkv))
    q, k, v = (reshaped(d, part, batch, length, heads, depth) for part in qkv)
    scores = transposed(d, q, 0, 2, 1, 3) @ transposed(d, k, 0, 2, 3, 1)
    scores = d.choice([lambda: scores * 0.5, lambda: scores / 2.0, lambda: scores])()
    mask = d.choice([None, "causal", "bias", "where"])
    if mask == "causal" and is_static(length):
        scores += d.constant(np.triu(np.full((length, length), -np.inf), d.near(1, 0)), d.dtype)
    elif mask == "bias":
        scores += operand(d, ops.broadcastable(d, scores.shape), d.dtype)
    elif mask == "where":
        fill = d.constant(d.choice([-np.inf, -5.0]), d.dtype)
        scores = d.op("Where", operand(d, ops.broadcastable(d, scores.shape), np.bool_), scores, fill)
    p = d.op("Softmax", scores, axis=d.near(scores.rank - 1, 2))
    if (mask == "where" or d.chance(0.3)) and d.dtype != np.float64:
        p = d.op("Where", d.op("IsNaN", p), d.constant(0, d.dtype), p)
    y = p @ transposed(d, v, 0, 2, 1, 3)
    if y.shape != (batch, heads, length, depth):
        return y
    y = dense(d, reshaped(d, transposed(d, y, 0, 2, 1, 3), batch, length, width), width)
    return maybe(d, y + x, layer_norm)


def cross_attention(d, _):
    """Keys and values of their own length, which may be none, and values of any rank."""
    require(d.dtype.kind == "f")
    batch, heads, queries, keys = d.choice([1, BATCH]), d.randint(1, 2), d.choice([2, 3]), d.choice([4, LENGTH])
    scores = source(d, (batch, heads, queries, 2)) @ source(d, (batch, heads, 2, keys))
    p = d.op("Softmax", scores, axis=3)
    leading = d.choice([(batch, heads), (batch, heads), (1, 1), (heads,), (), (2, 1, 1)])
    v = source(d, (keys,)) if d.chance(0.2) else dense(d, source(d, (*leading, keys, 4)))
    return dense(d, rows(d, p @ v))


def repeated(d, x, axis, times):
    """x with an axis so many times as long, in one of the spellings of a repeat."""
    count, kind = x.shape[axis], d.choice(["Expand", "interleave", "Tile", "Gather", "Concat"])
    if kind == "Concat":
        return d.op("Concat", *[x] * times, axis=axis)
    if kind == "Gather" and is_static(count):
        indices = d.choice([np.repeat, np.tile])(np.arange(count), times)
        return d.op("Gather", x, d.constant(d.near(indices, indices[::-1])), axis=axis)
    at = axis + (kind != "Tile")
    y = x if kind == "Tile" else d.op("Unsqueeze", x, axes=[at])
    y = d.op("Expand" if kind == "Expand" else "Tile", y, d.constant([times if a == at else 1 for a in range(y.rank)]))
    return reshaped(d, y, *ops.replaced(x.shape, axis, count * times))


def repeat_and_read(d, x):
    """A repeat along any axis, read by a product or an elementwise operator."""
    require(x.rank > 1 and x.dtype.kind == "f")
    y = maybe(d, repeated(d, x, d.randrange(x.rank), d.choice([2, 3])), ops.transpose, ops.reshape)
    require(y.rank > 1)
    batch = [d.choice([dim, dim, 1]) for dim in y.shape[:-2]]
    return d.choice([
        lambda: source(d, (*batch, d.dim(), y.shape[-2])) @ y,
        lambda: y @ operand(d, (*batch, y.shape[-1], d.dim()), y.dtype),
        lambda: ops.binary(d, y),
        lambda: ops.where(d, y),
        lambda: ops.unary(d, y),
    ])()  # fmt: skip


def product_chain(d, _):
    """Three matrices in either grouping, and perhaps a vector."""
    require(d.dtype.kind == "f")
    sizes = [d.choice([1, 2, 24, LENGTH]) for _ in range(4)]
    batch = d.dims(0, 0, 1)
    a, b, c = (operand(d, (*d.choice([batch, ()]), *sizes[at : at + 2]), d.dtype) for at in range(3))
    y = (a @ b) @ c if d.chance(0.5) else a @ (b @ c)
    return y @ operand(d, y.shape[-1:], d.dtype) if d.chance(0.4) else y


def reduced_twice(d, x):
    require(x.rank > 1 and x.dtype.kind == "f")
    op = d.choice(["ReduceMean", "ReduceSum", "ReduceMax"])
    for _ in range(2):
        x = d.op(op, x, axes=[d.axis(d.randrange(x.rank), x.rank)], keepdims=d.choice([0, 1]))
    return x


def masked_scores(d, _):
    """Layers that add the same two terms to their scores, of which one may be all zeros."""
    require(d.dtype.kind == "f" and d.opset > 8)
    shape = (d.dim(), d.choice([2, 3]), d.dim(), d.dim())
    bias, mask = (operand(d, ops.broadcastable(d, shape), d.dtype) for _ in range(2))
    if d.chance(0.5):
        fill = numpy_helper.from_array(np.array([d.near(1, 0)], d.dtype))
        mask = (d.op("ConstantOfShape", d.shape_tensor(shape[-2:]), value=fill) - 1.0) * 50.0
    k = source(d, (*shape[:2], 2, shape[3]))
    first, second = (d.op("Softmax", source(d, (*shape[:3], 2)) @ k + bias + mask, axis=3) for _ in range(2))
    return first + second


def rotary(d, _):
    require(d.opset >= 23 and d.dtype.kind == "f")
    batch, length, half, heads_first = d.dim(), d.dim(), d.choice([1, 4]), d.chance(0.5)
    x = source(d, (batch, 3, length, 2 * half) if heads_first else (batch, length, 3, 2 * half))
    positions = (d.near(1, 3), length) if heads_first else (length, d.near(1, 3))
    angles = operand(d, (d.choice([1, batch]), *positions, half), d.dtype)
    angles = d.op("Concat", angles, d.near(angles, angles * 2.0), axis=3)
    first, second = ops.parts_of(d, x, 3, [half, half])
    return x * d.op("Cos", angles) + d.op("Concat", d.op("Neg", second), first, axis=3) * d.op("Sin", angles)


def decoder(d, _):
    """Layers of attention over a cache, with one mask that is causal or padded."""
    require(d.opset >= 12 and d.dtype == np.float32)
    batch, new, past = d.choice([1, 2, BATCH]), d.choice([1, 3, LENGTH]), d.choice([2, WIDTH])
    x, key_heads, is_rotated = d.input((batch, new, 4)), d.choice([1, 2]), d.chance(0.7)
    heads = key_heads * d.choice([1, 2])
    mask = d.input((d.choice([1, batch]), 1, new, past + new), np.bool_)
    for feed in d.feeds:
        rows, columns = feed[mask.name].shape[2:]
        is_padded = ~feed[mask.name] & d.chance(0.2) & (np.arange(columns) > 0)
        feed[mask.name] = np.tri(rows, columns, columns - rows, np.bool_) & ~is_padded
    angles = d.input((d.choice([1, batch]), 1, new, 8))
    angles = d.op("Concat", angles, d.near(angles, angles * 2.0), axis=3)
    cos, sin = d.op("Cos", angles), d.op("Sin", angles)

    def split(count, is_rotated):
        y = d.op("Reshape", x @ d.weight((4, 16 * count), d.dtype, fan=4), d.constant([0, 0, count, 16]))
        y = transposed(d, y, 0, 2, 1, 3)
        if not is_rotated:
            return y
        first, second = d.node("Split", [y], 2, axis=3, split=[8, 8])
        return y * cos + d.op("Concat", d.op("Neg", second), first, axis=3) * sin

    def cached(y):
        y = d.op("Concat", d.input((batch, key_heads, past, 16)), y, axis=2)
        if heads == key_heads:
            return y
        copies = d.op("Expand", d.op("Unsqueeze", y, axes=[2]), d.constant([2, 1, 1]))
        return d.op("Reshape", copies, d.constant([0, heads, -1, 16]))

    for _ in range(5 if is_rotated else 9):
        keys, values = cached(split(key_heads, is_rotated)), cached(split(key_heads, False))
        scores = split(heads, is_rotated) @ transposed(d, keys, 0, 1, 3, 2) * 0.25
        bias = d.op("Where", mask, d.constant(0, d.dtype), d.constant(d.near(-1e30, -3), d.dtype))
        merged = transposed(d, d.op("Softmax", scores + bias, axis=3) @ values, 0, 2, 1, 3)
        merged = d.op("Reshape", merged, d.constant([0, 0, 16 * heads]))
        x = merged @ d.weight((16 * heads, 4), d.dtype, fan=16 * heads)
    return x


def vocoder(d, _):
    """A run of 1-D convolutions that keep the length, with activations and a residual."""
    require(d.opset >= 12 and d.dtype == np.float32)
    x = y = source(d, (d.choice([1, BATCH]), 16, d.choice([LENGTH, LENGTH * 7, LENGTH * 20])))
    for _ in range(d.choice([1, 2, 3])):
        taps, dilation = d.choice([1, 3, 4]), d.choice([1, 3])
        before = d.randrange(dilation * (taps - 1) + 1)
        pads = [before, d.near(dilation * (taps - 1) - before, 0)]
        weight = d.weight((16, 16, taps), d.dtype, fan=16 * taps)
        y = d.op("Conv", d.op("LeakyRelu", y), weight, d.weight((16,), d.dtype), pads=pads, dilations=[dilation])
        y = y * d.weight(d.choice([(), (16, 1)]), d.dtype) if d.chance(0.3) else y
        y = y + x if d.chance(0.5) else y
    return y


def scaled_product(d, _):
    """A product of two activations, with numbers around it."""
    require(d.dtype.kind == "f")

    def scaled(x):
        return d.choice([lambda: x * 0.5, lambda: x / -4.0, lambda: x])()

    batch, depth = d.dim(), d.choice([2, 4])
    q, k = source(d, (batch, d.dim(), depth)), source(d, (batch, d.choice([5, LENGTH]), depth))
    return scaled(scaled(q) @ transposed(d, scaled(k), 0, 2, 1))


def activation(d, x):
    require(x.dtype in (np.float32, np.float16))
    kind = d.choice(["gelu", "tanh", "silu", "hardswish"])
    if kind == "silu":
        return x * d.op("Sigmoid", x * 1.702 if d.chance(0.3) else x)
    if kind == "hardswish":
        if d.chance(0.5):
            return x * d.op("HardSigmoid", x, alpha=d.near(1 / 6, 0.2))
        return x * d.op("Clip", x + 3, min=d.near(0.0, -1.0), max=d.near(6.0, 5.0)) / 6
    if kind == "gelu":
        gate = d.op("Erf", x / math.sqrt(2) if d.chance(0.5) else x * math.sqrt(0.5))
    else:
        gate = d.op("Tanh", (x + (x**3 if d.chance(0.5) else x * x * x) * 0.044715) * math.sqrt(2 / math.pi))
    return d.choice([lambda: x * (gate + 1) * 0.5, lambda: x * 0.5 * (gate + 1), lambda: x * (gate * 0.5 + 0.5)])()


def statistic(d, op, x, axes):
    """A reduction that broadcasts back, by keepdims or by a reshape."""
    if d.chance(0.8):
        return d.op(op, x, axes=[d.axis(axis, x.rank) for axis in axes], keepdims=d.near(1, 0))
    return d.op("Unsqueeze", d.op(op, x, axes=axes, keepdims=0), axes=axes)


def layer_norm(d, x):
    require(x.dtype.kind == "f")
    axes = [x.rank - 1] if x.rank and d.chance(0.7) else sorted(ops.some_axes(d, x))
    shape = [dim if axis in axes else 1 for axis, dim in enumerate(x.shape)][axes[0] :]
    if d.opset >= 17 and axes == [x.rank - 1] and d.chance(0.6):
        return d.op("LayerNormalization", x, *(d.weight(shape, x.dtype) for _ in range(2)), epsilon=0.01)

    def mean(value):
        count = math.prod(shape)
        if is_static(count) and d.chance(0.2):
            return statistic(d, "ReduceSum", value, axes) / count
        return statistic(d, "ReduceMean", value, d.near(axes, [0]))

    def square(value):
        return value * value if d.chance(0.5) else value**2

    average = mean(x) if d.chance(0.7) else None
    centered = x - average if average else x
    variance = mean(square(x)) - square(average) if average and d.chance(0.2) else mean(square(centered))
    root = d.op("Sqrt", variance + 0.01)
    y = centered / root if d.chance(0.6) else centered * (d.op("Reciprocal", root) if d.chance(0.5) else 1 / root)
    if is_static(*shape):
        y = y * d.weight(shape, x.dtype) if d.chance(0.7) else y
        y = y + d.weight(shape, x.dtype) if d.chance(0.5) else y
    return y


def residual(d, x):
    x = x if x.rank == 3 else source(d, (*d.dims(2), 4))
    return layer_norm(d, x + source(d, x.shape, x.dtype))


def softmax(d, x):
    axes = [ops.any_axis(d, x)]
    if d.chance(0.4):
        return ops.softmax(d, x + d.weight([d.choice([1, n]) if is_static(n) else 1 for n in x.shape], x.dtype))
    power = d.op("Exp", x - statistic(d, "ReduceMax", x, d.near(axes, [0])))
    return power / statistic(d, "ReduceSum", power, axes)


def rolled(d, _):
    """A roll and a partition into windows."""
    x = source(d, (d.choice([1, 2]), 4, d.choice([2, 4]), d.choice([8, 8, 16, 4])))
    for axis in d.sample([1, 2, d.near(1, 3)], d.randint(1, 2)):
        x = d.op("Concat", ops.sliced(d, x, axis, 1, ops.END), ops.sliced(d, x, axis, 0, d.near(1, 2)), axis=axis)
    return ops.shuffle(d, transposed(d, reshaped(d, x, x.shape[0], 2, -1, *x.shape[2:]), 0, 1, 3, 2, 4))


def wide_conv(d, _):
    require(d.dtype == np.float32)
    kernel = d.choice([[3], [4], [5], [7], [3, 3], [1, 3], [5, 1]])
    lengths = [d.choice([LENGTH + 12, d.randint(13, 17)]) * (6 if len(kernel) == 1 else 1) for _ in kernel]
    x = pixels(d, (d.choice([1, 1, BATCH]), 64, *lengths))
    window = {d.choice(["strides", "dilations"]): [d.choice([1, 1, 2]) for _ in kernel]}
    return ops.conv(d, x, 64, kernel_shape=kernel, pads=[d.randint(0, k // 2) for k in kernel * 2], **window)


def unchecked(d, op, inputs, dtype, shape=(), **attrs):
    """A node whose result's size only a run can tell, or whose operands' do."""
    y = d.tensor(dtype, shape)
    d.scopes[-1].nodes.append(helper.make_node(op, [x.name for x in inputs], [y.name], **attrs))
    return y


def masked_assignment(d, x):
    """x[mask] = f(x[mask]), where f may also mix the selected rows."""
    require(x.rank and x.dtype == np.float32 and d.opset >= 11)
    mask = d.input(x.shape[: d.randint(1, x.rank)], np.bool_)
    indices = unchecked(d, "Transpose", [unchecked(d, "NonZero", [mask], np.int64)], np.int64, perm=[1, 0])
    selected = unchecked(d, "GatherND", [x, indices], x.dtype)
    if d.near(True, False):
        updates = unchecked(d, d.choice(["Tanh", "Neg"]), [selected], x.dtype)
    else:
        updates = unchecked(d, "CumSum", [selected, d.constant(0)], x.dtype)
    return d.op("Identity", unchecked(d, "ScatterND", [x, indices, updates], x.dtype, x.shape))


def narrow_integers(d, _):
    require(d.opset >= 14)
    shape, dtype = d.dims(1, 2), np.dtype(d.choice(["uint8", "int16", "uint32"]))
    # A uint32 that wraps around overflows fp16, and ONNX Runtime skips that rounding where it computes in fp32.
    require(dtype != np.uint32 or d.dtype != np.float16)
    x = d.input(shape, dtype, low=0, high=256)
    y = d.op(d.choice(["Add", "Mul", "Sub"]), ops.shuffle(d, x), d.constant(200, dtype))
    return d.op("Cast", y, to=helper.np_dtype_to_tensor_dtype(d.dtype))


def dilated_pool(d, _):
    require(d.opset >= 19 and d.dtype == np.float32)
    x = source(d, (d.dim(), 2, d.randint(5, 7), d.randint(5, 7)))
    window = {"kernel_shape": [2, 2], "dilations": [d.near(2, 1), d.randint(1, 3)], "strides": [1, d.randint(1, 2)]}
    return d.op(d.choice(["AveragePool", "MaxPool"]), x, **window)


def reducing_scatter(d, _):
    require(d.opset >= 18 and d.dtype == np.float32)
    x, count = source(d, (3, d.dim())), d.dim()
    indices, updates = d.input((count, 1), np.int64, low=-3, high=3), d.input((count, x.shape[1]))
    return d.op("ScatterND", x, indices, updates, reduction=d.choice(["add", "mul", "max", "min"]))


def quantized_product(d, x):
    x = rows(d, x)
    require(x.dtype == np.float32)
    return d.op("MatMul", ops.quantize(d, x), ops.quantize(d, d.weight((x.shape[-1], 3), x.dtype)))


def quantized_residual(d, x):
    x = ops.quantize(d, rows(d, x))
    return x + d.op("MatMul", x, ops.quantize(d, d.weight((x.shape[-1], x.shape[-1]), x.dtype)))


def lacking_in_tensorrt(d, x):
    require(d.opset >= 18 and x.dtype == np.float32 and x.rank)
    if d.chance(0.5):
        order = d.randint(1, 4)
        return d.op("Det", source(d, (d.dim(), order, order)))
    return d.op("CenterCropPad", x, d.constant([d.randint(1, 5)]), axes=[d.axis(d.randrange(x.rank), x.rank)])


def enlarged_conv(d, x):
    require(d.opset >= 11)
    x = source(d, (d.dim(), 2, *d.dims(2)))
    modes = d.choice([("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("asymmetric", "ceil")])
    scales = d.constant(np.array([1, 1, d.choice([1, 2, 3]), d.choice([2, 2, 1.5])], np.float32), np.float32)
    roi = d.constant(np.zeros(0, np.float32), np.float32)
    y = d.op("Resize", x, roi, scales, coordinate_transformation_mode=modes[0], nearest_mode=modes[1])
    return d.op("Conv", y, d.weight((3, 2, 3, 3), x.dtype), pads=[d.randint(1, 2) for _ in range(4)])


def odd_channels(d, x):
    x = pixels(d, (d.dim(), 2, d.dim(), d.choice([4, 6, 7])))
    y = d.op(d.choice(["Relu", "Sigmoid"]), d.op("Conv", x, d.weight((18, 2, 1, 1), x.dtype)))
    y = d.op("Conv", y, d.weight((18, 1, 3, 3), x.dtype), d.weight((18,), x.dtype), group=18, pads=[1] * 4)
    return d.op("Conv", y, d.weight((d.choice([1, 3]), 18, 3, 3), x.dtype), pads=[1] * 4)


def classes_by_pixel(d, x):
    x = source(d, (d.dim(), 3, d.dim(), 64))
    return d.op("Softmax", d.op("PRelu", x, d.weight((3, 1, 1), x.dtype)), axis=1)


def leading_slice(d, x):
    """A Slice that does not name its axes."""
    require(x.rank)
    return d.op("Slice", x, starts=[0], ends=[d.randint(1, 2)])


def call(d, x):
    """Some steps as the body of a local function."""
    require(len(d.scopes) == 1 and d.opset >= 13)
    with d.subgraph() as scope:
        y = d.op("Identity", ops.any_operator(d, ops.shuffle(d, x)))
    made = {name for node in scope.nodes for name in node.output}
    operands = list(dict.fromkeys(name for node in scope.nodes for name in node.input if name and name not in made))
    opsets = [helper.make_opsetid("", d.opset)]
    d.functions.append(helper.make_function("local", f"f{y.name}", operands, [y.name], scope.nodes, opsets))
    return d.add(helper.make_node(f"f{y.name}", operands, [y.name], domain="local"), [y])[0]


def fused(d, x):
    """One of ONNX Runtime's own operators."""
    require(x.dtype == np.float32 and x.rank)
    op, y = d.choice(["Gelu", "QuickGelu"]), d.tensor(x.dtype, x.shape)
    return d.add(helper.make_node(op, [x.name], [y.name], domain="com.microsoft"), [y])[0]


def grown(d, x, count):
    for _ in range(count):
        step = d.choices(list(STEPS), list(STEPS.values()))[0]
        x = d.attempt(step, x) or x
    return x


def body(scope, inputs, outputs):
    declared = [[x.info([n if is_static(n) else None for n in x.shape]) for x in side] for side in (inputs, outputs)]
    return helper.make_graph(scope.nodes, "body", *declared)


def recurrent_operator(d, _):
    require(d.dtype == np.float32)
    op, gates = d.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    x = d.input((d.randint(1, 3), d.randint(1, 2), 2))
    return d.op(op, x, *(d.weight((1, 3 * gates, width), d.dtype, fan=3) for width in (2, 3)), hidden_size=3)


def branch(d, x):
    """An If whose branches have one structure and their own weights."""
    require(len(d.scopes) < 3)
    condition, state, graphs, results = operand(d, (), np.bool_), d.getstate(), [], []
    for last in ("Identity", "Neg"):
        d.setstate(state)
        with d.subgraph() as scope:
            results.append(d.op(last, grown(d, maybe(d, x, recurrent_operator, chance=0.1), d.randint(1, 2))))
        graphs.append(body(scope, [], results[-1:]))
    require(len({(y.dtype, y.shape) for y in results}) == 1)
    y = d.tensor(results[0].dtype, results[0].shape)
    node = helper.make_node("If", [condition.name], [y.name], then_branch=graphs[0], else_branch=graphs[1])
    return d.add(node, [y])[0]


def loop(d, x):
    """Two trips, with a carried value and a scanned one."""
    require(len(d.scopes) < 3 and d.opset >= 11)
    trip, running, carried = d.tensor(np.int64, ()), d.tensor(np.bool_, ()), d.tensor(x.dtype, x.shape)
    with d.subgraph() as scope:
        y = d.op("Identity", grown(d, d.choice([carried, carried, x]), d.randint(1, 2)))
        following = d.op("Neg", y if (y.dtype, y.shape) == (x.dtype, x.shape) else carried)
        graph = body(scope, [trip, running, carried], [d.op("Identity", running), following, y])
    results = [d.tensor(x.dtype, x.shape), d.tensor(y.dtype, (2, *y.shape))]
    operands = [d.constant(2).name, d.constant(True, np.bool_).name, x.name]
    return d.choice(d.add(helper.make_node("Loop", operands, [y.name for y in results], body=graph), results))


def while_loop(d, x):
    """A loop that its condition ends: by the trip's number, or by the data."""
    require(len(d.scopes) < 3 and d.opset >= 13 and x.dtype == np.float32)
    trip, running, carried = d.tensor(np.int64, ()), d.tensor(np.bool_, ()), d.tensor(x.dtype, x.shape)
    with d.subgraph() as scope:
        following = d.op("Tanh", carried)
        goes_on = d.op("Less", trip, d.constant(2))
        if d.chance(0.5):
            total = d.op("ReduceSum", d.op("Abs", x), keepdims=0)
            goes_on = d.op("And", goes_on, d.op("Less", d.number(-1, x.dtype), total))
        graph = body(scope, [trip, running, carried], [goes_on, following, d.op("Neg", following)])
    results = [d.tensor(x.dtype, x.shape), d.tensor(x.dtype, (3, *x.shape))]
    operands = [d.constant(d.choice([5, 2**63 - 1])).name, d.constant(True, np.bool_).name, x.name]
    return d.choice(d.add(helper.make_node("Loop", operands, [y.name for y in results], body=graph), results))


def resized_after_loop(d, _):
    require(d.opset >= 13)
    x = loop(d, d.input((1, 2, LENGTH), np.float32))
    require(x.shape == (1, 2, LENGTH))
    scales, mode = d.constant([1, 1, 2], np.float32, exact=True), d.choice(["nearest", "linear"])
    y = d.tensor(x.dtype, (1, 2, LENGTH * 2))
    return d.add(helper.make_node("Resize", [x.name, "", scales.name], [y.name], mode=mode), [y])[0]


STEPS = {
    ops.shuffle: 14, ops.any_operator: 14, sandwich: 14, channels_last: 1.5, affine: 1, scaled_projection: 5,
    padded_conv: 1, contractions: 5, pyramid: 1, chunked: 5, recut: 1, siblings: 2, recurrence: 1, lookup: 1,
    attention: 1.2, activation: 1.5, layer_norm: 2, residual: 0.5, softmax: 1, rolled: 0.5, wide_conv: 1.5, branch: 1.5,
    while_loop: 0.5, resized_after_loop: 0.3,
    loop: 1, shared_weights: 1, cross_attention: 0.6, masked_assignment: 0.4, call: 0.6, extremes.rescaled: 1.5,
    extremes.centered: 0.7, extremes.staircase: 0.5, narrow_integers: 0.2,
    scaled_product: 0.6, repeat_and_read: 2, rotary: 3, product_chain: 0.6, reduced_twice: 0.4, masked_scores: 0.6,
    dilated_pool: 0.8, reducing_scatter: 0.3, leading_slice: 0.2, quantized_product: 0.6, lacking_in_tensorrt: 0.3,
    fused: 0.3, quantized_residual: 0.6, enlarged_conv: 1, odd_channels: 0.3, classes_by_pixel: 0.3,
    selected_rows: 2,
    one_head: 0.4, decoder: 1, vocoder: 1,
}  # fmt: skip
