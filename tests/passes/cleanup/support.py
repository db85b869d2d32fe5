from onnxopt.passes.cleanup import CLEANUP_PASSES
from tests.support import SIZES, check

CLEANUP = tuple(p.name for p in CLEANUP_PASSES)


def cleaned(body, left, constants="", inputs="float[N,4] x", outputs="float[?,?] y", opset=18, at=SIZES):
    """Run the clean-up passes alone, and assert the same outputs and which operators are left."""
    text = f"g ({inputs}) => ({outputs}) <{constants}> {{ {body} }}"
    return check(text, left, opset=opset, at=at, passes=CLEANUP)
