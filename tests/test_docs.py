"""The examples in the docs run as they stand."""

import re

import pytest

from tests.examples import MODELS

API = (MODELS.parent / "docs" / "api.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", API, re.DOTALL), ids=lambda code: "")
def test_the_api_examples(code, monkeypatch):
    monkeypatch.chdir(MODELS.parent)
    exec(code, {})
