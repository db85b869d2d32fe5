"""Computing only the rows that are read."""

from onnxopt.passes.rows import hoist
from onnxopt.passes.rules import Pass, Phase

PASSES = (
    Pass(
        "rows",
        (hoist.hoist_selection,),
        summary="Move a Gather or Slice up, so that only the rows that it reads are computed",
        phase=Phase.FOLD,
        optional=True,
        forcible=False,
    ),
)
