"""The definitions of attention and of rotary embeddings, against ONNX Runtime's kernels.

The sizes: a batch of 2, 3 new tokens, 4 cached ones, and heads of 16.
"""

import numpy as np
import pytest

from tests.ops.definitions.oracle import PRECISIONS, RNG, Dynamic, Weight, agrees, floats, needs_runtime, refused

ATTENTION = "com.microsoft.Attention"
MULTI_HEAD = "com.microsoft.MultiHeadAttention"
GROUP_QUERY = "com.microsoft.GroupQueryAttention"
ROTARY = "com.microsoft.RotaryEmbedding"
WITH_CACHE = "y present_key present_value"


def tokens(heads, length=3, *, name="S", batch=2, dtype=np.float32):
    return Dynamic(floats(batch, length, 16 * heads, dtype=dtype), "B", name)


def cache(heads, length=4, *, name="P", batch=2, dtype=np.float32):
    return Dynamic(floats(batch, heads, length, 16, dtype=dtype), "B", None, name)


def int32(values, *names):
    return Dynamic(np.array(values, np.int32), *names)


def tables(pairs=8, dtype=np.float32):
    angles = floats(12, pairs)
    return Weight(np.cos(angles).astype(dtype)), Weight(np.sin(angles).astype(dtype))


def projection(width=96, dtype=np.float32):
    return Weight(floats(32, width, dtype=dtype) / 6), Weight(floats(width, dtype=dtype))


MASKS = {
    "ends": int32([3, 1], "B"),
    "no_token": int32([0, 2], "B"),
    "ends_of_unknown_count": int32([2, 3], "M"),
    "ends_and_starts": int32([3, 2, 1, 0], "M"),
    "keys": int32([[1, 1, 0], [0, 2, 1]], "B", "S"),
    "pairs": int32([[[1, 0, 0], [0, 1, 1], [1, 0, 1]]] * 2, "B", "S", "S"),
}


@pytest.mark.parametrize("opset", [11, 13, 23])
@PRECISIONS
def test_attention(opset, dtype, tolerance):
    operands = tokens(2, dtype=dtype), *projection(dtype=dtype), MASKS["ends"]
    agrees(ATTENTION, *operands, num_heads=2, mask_filter_value=-3.4e38, opset=opset, tolerance=tolerance)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("penalty", [-2.0, -3.4e38])
def test_masks(mask, unidirectional, penalty):
    attrs = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": penalty}
    agrees(ATTENTION, tokens(2), *projection(), mask, **attrs)
    if mask is not MASKS["ends_and_starts"]:  # which the other kernel rejects
        agrees(MULTI_HEAD, tokens(2), tokens(2), tokens(2), None, mask, **attrs)


def test_attention_ignores_a_dummy_mask():
    agrees(ATTENTION, tokens(2), *projection(), int32([[0], [1]]), num_heads=2, mask_filter_value=-3.4e38)


def test_attention_with_narrow_values_a_scale_and_a_bias():
    operands = tokens(2), *projection(80), MASKS["keys"], None, floats(2, 2, 3, 3)
    agrees(ATTENTION, *operands, num_heads=2, qkv_hidden_sizes=[32, 32, 16], scale=0.3)


@pytest.mark.parametrize(("new", "cached"), [(3, 4), (1, 4), (3, 0)])
def test_attention_with_a_cache(new, cached):
    past = Dynamic(floats(2, 2, 2, cached, 16), None, "B", None, "P")
    mask = int32(np.ones((2, new + cached)), "B", "T")
    agrees(ATTENTION, tokens(2, new), *projection(), mask, past, outputs="y present", num_heads=2, unidirectional=1)


@PRECISIONS
@pytest.mark.parametrize("opset", [11, 21])
def test_multi_head_attention_between_two_sequences(opset, dtype, tolerance):
    query, key = tokens(2, dtype=dtype), tokens(2, 5, name="L", dtype=dtype)
    value, bias = tokens(1, 5, name="L", dtype=dtype), Weight(floats(80, dtype=dtype))
    options = {"num_heads": 2, "opset": opset, "tolerance": tolerance}
    agrees(MULTI_HEAD, query, key, value, **options)
    agrees(MULTI_HEAD, query, key, value, bias, None, floats(1, 2, 3, 5, dtype=dtype), scale=0.3, **options)


def test_multi_head_attention_adds_no_bias_to_cached_keys():
    agrees(MULTI_HEAD, tokens(2), cache(2), cache(2), Weight(floats(96)), num_heads=2)


@pytest.mark.parametrize(("new", "cached"), [(3, 4), (1, 4), (3, 0)])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_with_a_cache(new, cached, unidirectional):
    operands = *(tokens(2, new) for _ in range(3)), Weight(floats(96)), None, None, cache(2, cached), cache(2, cached)
    agrees(MULTI_HEAD, *operands, outputs=WITH_CACHE, num_heads=2, unidirectional=unidirectional)


def group_query(lengths, new, cached, *extras, packed=False, dtype=np.float32, **options):
    """Four heads of queries and two of keys. `lengths` counts each sequence's tokens after the step."""
    like = {"batch": len(lengths), "dtype": dtype}
    qkv = [tokens(8, new, **like), None, None] if packed else [tokens(heads, new, **like) for heads in (4, 2, 2)]
    past = [None if cached is None else cache(2, cached, **like) for _ in range(2)]
    counts = int32(np.subtract(lengths, 1), "B"), int32(max(lengths))
    agrees(GROUP_QUERY, *qkv, *past, *counts, *extras, outputs=WITH_CACHE, num_heads=4, kv_num_heads=2, **options)


STEPS = {
    "prompt": ([3, 3], 3, 0),
    "prompt_without_cache": ([3, 3], 3, None),
    "padded_prompt": ([5, 2], 5, 0),
    "first_token": ([1], 1, 0),
    "token": ([5, 5], 1, 4),
    "tokens_of_unequal_sequences": ([5, 3], 1, 4),
    "second_prompt": ([7], 3, 4),
    "prompt_into_buffer": ([3, 3], 3, 9),
    "token_into_buffer": ([5, 2], 1, 9),
}
EACH_STEP = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)


@needs_runtime("1.24")
@EACH_STEP
def test_group_query_attention(step):
    group_query(*step, opset=14)
    group_query(*step, *tables(), packed=True, do_rotary=1, scale=0.2, opset=21)
    group_query(*step, *tables(), do_rotary=1, rotary_interleaved=1, softcap=0.7)
    group_query(*step, local_window_size=2)


@needs_runtime("1.24")
@EACH_STEP
def test_group_query_attention_with_positions_a_bias_and_sinks(step):
    lengths, new, _ = step
    positions = Dynamic(RNG.integers(0, 6, (len(lengths), new)), "B", "S")
    bias = Dynamic(floats(1, 4, new, max(lengths)), None, None, "S", "T")
    group_query(*step, *tables(), positions, bias, do_rotary=1, softcap=0.7)
    group_query(*step, None, None, None, None, Weight(floats(4)))
    group_query(*step, smooth_softmax=1)


def test_group_query_attention_in_fp16():
    group_query([5, 3], 1, 4, *tables(dtype=np.float16), do_rotary=1, dtype=np.float16, tolerance=4e-3)


def test_group_query_attention_rotates_part_of_a_head():
    query, past = floats(1, 1, 96), floats(1, 1, 4, 32)
    operands = query, None, None, past, past, int32([4]), int32(5), *tables()
    agrees(GROUP_QUERY, *operands, outputs=WITH_CACHE, num_heads=1, kv_num_heads=1, do_rotary=1)


@needs_runtime("1.32")
@EACH_STEP
def test_group_query_attention_in_both_directions(step):
    group_query(*step, causal=0)


@needs_runtime("1.32")
def test_group_query_attention_reads_the_cache_of_another_layer():
    nothing = tokens(2, 0, name="L")
    operands = tokens(4, 1), nothing, nothing, cache(2), cache(2), int32([3, 3], "B"), int32(4)
    agrees(GROUP_QUERY, *operands, outputs=WITH_CACHE, num_heads=4, kv_num_heads=2)


@PRECISIONS
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.array([[4, 0, 2], [1, 2, 3]]), np.array([5])], ids=["each", "first"])
def test_rotary_embedding(dtype, tolerance, interleaved, positions):
    options = {"interleaved": interleaved, "tolerance": tolerance, "opset": 14}
    for x in (tokens(2, dtype=dtype), cache(2, 3, dtype=dtype)):
        agrees(ROTARY, x, positions, *tables(8, dtype), **options)
        agrees(ROTARY, x, positions, *tables(4, dtype), rotary_embedding_dim=8, num_heads=2, **options)


@needs_runtime("1.23")
@pytest.mark.parametrize("interleaved", [0, 1])
def test_standard_rotary_embedding(interleaved):
    positions, options = np.array([[4, 0, 2], [1, 2, 3]]), {"interleaved": interleaved, "opset": 23}
    agrees("RotaryEmbedding", tokens(2), *tables(), positions, num_heads=2, **options)
    agrees("RotaryEmbedding", cache(2, 3), *tables(4), positions, rotary_embedding_dim=8, **options)
    agrees("RotaryEmbedding", cache(2, 3), floats(2, 3, 8), floats(2, 3, 8), **options)


def blind_to_first_query(*shape):
    mask = RNG.random(shape) < 0.7
    mask[..., 0, :] = False
    return mask


@needs_runtime("1.32")
@PRECISIONS
@pytest.mark.parametrize("is_causal", [0, 1])
def test_standard_attention(dtype, tolerance, is_causal):
    options = {"is_causal": is_causal, "opset": 23, "tolerance": tolerance}
    flat = tokens(4, dtype=dtype), tokens(2, 5, name="L", dtype=dtype), tokens(4, 5, name="L", dtype=dtype)
    agrees("Attention", *flat, q_num_heads=4, kv_num_heads=2, **options)
    split = cache(4, 3, name="S", dtype=dtype), *(cache(1, 3, name="S", dtype=dtype) for _ in range(2))
    agrees("Attention", *split, floats(3, 3, dtype=dtype), scale=0.3, softcap=0.7, **options)
    past = cache(1, dtype=dtype), cache(1, dtype=dtype)
    additive = [np.where(blind_to_first_query(4, 3, 7), dtype(1), low) for low in (-np.inf, np.finfo(dtype).min)]
    for mask in (None, blind_to_first_query(2, 1, 3, 7), *additive):
        agrees("Attention", *split, mask, *past, outputs=WITH_CACHE, **options)


@needs_runtime("1.32")
@pytest.mark.parametrize("is_causal", [0, 1])
def test_standard_attention_with_lengths_and_windows(is_causal):
    qkv, lengths = (cache(2, 3, name="S"), cache(2, 6), cache(2, 6)), Dynamic([5, 2], "B")
    agrees("Attention", *qkv, None, None, None, lengths, is_causal=is_causal, opset=24)
    agrees("Attention", *qkv, floats(3, 6), None, None, lengths, is_causal=is_causal, opset=24)
    agrees("Attention", *qkv, left_window_size=1, right_window_size=2, is_causal=is_causal, opset=25)


@needs_runtime("1.32")
@pytest.mark.parametrize("mode", [0, 3])
def test_standard_attention_exposes_its_scores(mode):
    operands = *(cache(2, 3) for _ in range(3)), blind_to_first_query(3, 3)
    agrees("Attention", *operands, outputs="y _ _ scores", qk_matmul_output_mode=mode, softcap=0.7, opset=23)


def test_what_is_not_covered_is_refused():
    x, weights, qkv = tokens(2), projection(), [tokens(2)] * 3
    refused("rotates", ATTENTION, x, *weights, num_heads=2, do_rotary=1)
    refused("in place", ATTENTION, x, *weights, num_heads=2, past_present_share_buffer=1)
    refused("three axes", ATTENTION, x, *weights, np.ones((2, 1, 3, 3), np.int32), num_heads=2)
    refused("packed", MULTI_HEAD, floats(2, 3, 2, 3, 16), num_heads=2)
    refused("two sequences", MULTI_HEAD, x, cache(2), cache(2), num_heads=2, unidirectional=1)
    refused("no input 8", MULTI_HEAD, *qkv, None, None, None, cache(2), cache(2), int32([2]), num_heads=2)
    refused("no present", MULTI_HEAD, *qkv, None, None, None, cache(2), cache(2), num_heads=2)
    refused("no output 3", MULTI_HEAD, *qkv, outputs="y _ _ scores", num_heads=2)
    step, heads = (*qkv, cache(2), cache(2), int32([6, 6]), int32(7)), {"num_heads": 2, "kv_num_heads": 2}
    refused("no attribute", GROUP_QUERY, *step, kv_cache_bit_width=8, **heads)
    refused("window is empty", GROUP_QUERY, *step, local_window_size=0, **heads)
    refused("opset 12", GROUP_QUERY, *step, opset=11, **heads)
    refused("scale", ROTARY, x, np.array([0]), *tables(), scale=2.0)
    refused("each pair", ROTARY, x, np.array([0]), *tables(), rotary_embedding_dim=8, num_heads=2)
    refused("no output 3", "Attention", *[cache(2)] * 3, outputs="y _ _ scores", qk_matmul_output_mode=1, opset=23)


LEFT_PADDED = np.array([[0, 0, 1], [0, 0, 0]], np.int32)
LEAST = float(np.finfo(np.float32).min)


def hiding(value):
    """The left padding as a bias."""
    return np.where(LEFT_PADDED[:, None, None], 0, np.full((2, 1, 3, 3), value)).astype(np.float32)


@needs_runtime("1.32")
@pytest.mark.parametrize("penalty", [-1e9, LEAST, -np.inf])
@pytest.mark.parametrize("unidirectional", [0, 1])
@PRECISIONS
def test_queries_whose_keys_are_all_masked(penalty, unidirectional, dtype, tolerance):
    attrs = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": penalty, "tolerance": tolerance}
    agrees(ATTENTION, tokens(2, dtype=dtype), *projection(dtype=dtype), LEFT_PADDED, **attrs)
    agrees(MULTI_HEAD, *(tokens(2, dtype=dtype) for _ in range(3)), None, LEFT_PADDED, **attrs)


@needs_runtime("1.32")
@pytest.mark.parametrize("value", [-1e9, LEAST, -np.inf])
def test_queries_whose_keys_a_bias_hides(value):
    agrees(MULTI_HEAD, tokens(2), tokens(2), tokens(2), None, None, hiding(value), num_heads=2, unidirectional=1)
    operands = tokens(2), tokens(1), tokens(1), None, None, int32([2, 2], "B"), int32(3), None, None, None
    for softcap in (0.0, 5.0):
        attrs = {"num_heads": 2, "kv_num_heads": 1, "softcap": softcap}
        agrees(GROUP_QUERY, *operands, hiding(value), outputs=WITH_CACHE, **attrs)


@needs_runtime("1.32")
@pytest.mark.parametrize("value", [-65504, -np.inf])
def test_causal_queries_whose_keys_an_fp16_bias_hides(value):
    operands = *(tokens(2, dtype=np.float16) for _ in range(3)), None, None, hiding(value).astype(np.float16)
    agrees(MULTI_HEAD, *operands, num_heads=2, unidirectional=1, tolerance=1e-2)
