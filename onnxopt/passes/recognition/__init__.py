"""Recognizes a computation in any of the forms that exporters give it, and makes it one operator."""

from onnxopt.passes.recognition import activations, nan_guards, norms, recurrences
from onnxopt.passes.rules import Pass, Phase

PASSES = (
    Pass(
        "activations",
        (activations.recognize,),
        summary="Recognize GELU, SiLU and HardSwish, and write them in the form that runtimes fuse",
        phase=Phase.RECOGNIZE,
    ),
    Pass(
        "norms",
        (
            norms.recognize,
            norms.absorb_affine,
            norms.absorb_casts,
            norms.recognize_softmax,
        ),
        summary="Recognize LayerNorm, RMSNorm and Softmax, and write them in the form that runtimes fuse",
        phase=Phase.RECOGNIZE,
    ),
    Pass(
        "nan-guards",
        (nan_guards.drop_nan_guard,),
        summary="Drop the NaN guard of an attention whose constant mask leaves every row something",
        phase=Phase.RECOGNIZE,
    ),
    Pass(
        "recurrences",
        (recurrences.lstm, recurrences.gru),
        summary="Turn unrolled LSTM and GRU cells into one operator",
        phase=Phase.ROLL_UP,
        optional=True,
    ),
)
LOWER = Pass("lower", (activations.lower, norms.lower), phase=Phase.LOWER)
"""It has no name for users, since a model with composite operators left in it is not valid."""
