"""The examples in the docs run as they stand, and the docs keep up with the code."""

import re
import shlex
import shutil

import pytest

from onnxopt.passes.catalog import PASSES
from tests.examples import MODELS, cli

ROOT = MODELS.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
PYTHON = [
    code for text in PAGES.values() for code in re.findall(r"^```python\n(.*?)```", text, re.DOTALL | re.MULTILINE)
]


@pytest.mark.parametrize("code", PYTHON, ids=lambda code: "")
def test_the_python_examples(code, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(code, {})


def test_the_readmes_commands(tmp_path, monkeypatch):
    shutil.copytree(MODELS, tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    commands = re.findall(
        r"^onnxopt ((?:optimize|bench|compare|inspect|check) .*)", PAGES[ROOT / "README.md"], re.MULTILINE
    )
    assert [cli(*shlex.split(command)).exit_code for command in commands] == [0] * 5


def test_every_pass_is_described():
    text = PAGES[ROOT / "docs" / "passes.md"] + PAGES[ROOT / "docs" / "tensorrt.md"]
    assert [name for name in PASSES if f"`{name}`" not in text] == []


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)], (page.name, anchor)
