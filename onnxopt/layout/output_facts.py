"""What a model's graph tells about the meaning of an output. `analysis.outputs` finds it for the error bound."""

from __future__ import annotations

from typing import NamedTuple


class OutputFacts(NamedTuple):
    """The defaults describe an output of which the graph tells nothing."""

    channel_axis: int | None = None
    """Where the channels or classes of the last layer end up, counted from the end, so -1 is the last axis."""
    has_one_channel: bool = False
    """Whether the last layer gives one number for each position. It then has no channel axis."""
    may_be_logits: bool = False
    """Whether it comes from a product or a convolution with no activation or normalization after it."""
    has_probabilities: bool = False
    """Whether some of it comes from a Sigmoid or a Softmax."""
