"""A seeded sample of ONNX's operator cases. `python -m tests.conformance` runs them all."""

import random

import pytest

from tests.conformance import FORMS, MODULES, cases_of, check_case

SLOW_TO_IMPORT = ("attention", "image_decoder", "negativeloglikelihoodloss", "softmaxcrossentropy")
SAMPLE = random.Random(0).sample([name for name in MODULES if not name.endswith(SLOW_TO_IMPORT)], 60)


@pytest.mark.parametrize("module", sorted(SAMPLE), ids=lambda name: name.rpartition(".")[2])
def test_operator_cases(module):
    cases = cases_of(module)
    for case in random.Random(0).sample(cases, min(len(cases), 6)):
        for form in FORMS:
            check_case(case, form)
