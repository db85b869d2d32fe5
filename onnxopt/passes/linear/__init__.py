"""Linear operators commute and merge, so each goes to where it is cheapest."""

from onnxopt.passes.linear import attention, commute, folding, heads, lookups, norm_bias
from onnxopt.passes.rules import Pass

AFFINE = Pass(
    "affine",
    (
        folding.into_producer,
        folding.into_consumer,
        folding.merge_run,
        folding.batch_norm_in_any_layout,
        folding.pad_into_conv,
    ),
    judged=True,
)
BATCH_NORM = Pass("batch-norm", (folding.as_batch_norm,), judged=True)
CONTRACTIONS = Pass("contractions", (commute.merge, commute.above, commute.below, commute.over_concat), judged=True)
LOOKUPS = Pass("lookups", (lookups.one_hot_product, lookups.into_table), judged=True)
ATTENTION_BIAS = Pass("attention-bias", (attention.drop_row_shift, attention.value_bias_after), judged=True)
PAD_HEADS = Pass("pad-heads", (heads.pad_heads,), judged=True)
NORM_BIAS = Pass("norm-bias", (norm_bias.biases_into_weights,), judged=True)
