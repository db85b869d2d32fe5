"""One computation, several spellings: recognize it however it is written, and write what the target runs best."""

from onnxopt.passes.rules import Pass
from onnxopt.passes.spellings import activations, attention, convolutions, gathers, norms, recurrences, winograd

ACTIVATIONS = Pass("activations", (activations.recognize,))
NORMS = Pass("norms", (norms.recognize, norms.absorb_affine, norms.absorb_casts, norms.recognize_softmax))
NAN_GUARDS = Pass("nan-guards", (attention.drop_nan_guard,))
RECURRENCES = Pass("recurrences", (recurrences.lstm, recurrences.gru), judged=True)
GATHERS = Pass("gathers", (gathers.moves_as_gather,), judged=True)
CONV_2D = Pass("conv-2d", (convolutions.along_width, convolutions.transposed_as_plain), judged=True)
LINEAR_AS_CONV = Pass("linear-as-conv", (convolutions.linear_as_conv,), judged=True)
WINOGRAD = Pass("winograd", (winograd.winograd,), judged=True)
ROW_REDUCTIONS = Pass("row-reductions", (norms.on_last_axes,), judged=True)
RESIDUAL_SUM = Pass("residual-sum", (norms.residual_as_sum,), judged=True)
ATTENTION_TILES = Pass("attention-tiles", (attention.tile,), judged=True)
LOWERING = Pass("lower", (activations.lower, norms.lower))
