"""How much of a model's answers a lower precision keeps. `survey` studies the original, and `measure` judges a result.

An output is read in every way that a program might read it: as numbers (`values`), as one choice or many tags
(`classification`), and as a ranking (`order`). Each gives a mean over the samples, and its worst channel, class or
rows. The means must meet the bound, and no such part may have more than a few times the error that the bound allows.
"""

from onnxopt.runtime.quality.bounds import MEASURES, Bounds, Part, Quality, share_of
from onnxopt.runtime.quality.measuring import measure
from onnxopt.runtime.quality.metrics import KINDS, Metric, resolve_kinds, with_measures
from onnxopt.runtime.quality.surveying import survey

__all__ = [
    "KINDS", "MEASURES", "Bounds", "Metric", "Part", "Quality", "measure", "resolve_kinds", "share_of", "survey",
    "with_measures",
]  # fmt: skip
