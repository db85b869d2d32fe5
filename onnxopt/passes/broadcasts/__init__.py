"""Removes copies: the operator that reads a repeated value broadcasts the original instead."""

from onnxopt.passes.broadcasts import implicit
from onnxopt.passes.rules import Pass, Phase

PASSES = (
    Pass(
        "broadcasts",
        (implicit.expand_afterwards, implicit.read_without_copies, implicit.batch_into_rows, implicit.group_heads),
        summary="Let products and elementwise operators broadcast what Expand, Tile or Gather would copy",
        phase=Phase.FOLD,
        optional=True,
    ),
)
