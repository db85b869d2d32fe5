import ast
from pathlib import Path

import pytest

import onnxopt
from onnxopt.targets import TARGETS, backend_named
from onnxopt.targets.target import target_named
from tests.passes.programs import program

SOURCE = Path(onnxopt.__file__).parent


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_has_its_folder_s_name_and_real_backends(name):
    target = target_named(name)
    assert target.name == name
    assert [backend_named(backend).name for backend in target.backends] == list(target.backends)


def test_no_code_compares_a_target_s_name():
    found = []
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            parts = list(ast.walk(node)) if isinstance(node, ast.Compare) else []
            names_one = any(isinstance(part, ast.Constant) and part.value in TARGETS for part in parts)
            if names_one and "target" in ast.unparse(node):
                found.append(f"{path.name}:{node.lineno}")
    assert found == []


def test_a_precision_that_the_target_cannot_run_is_refused():
    with pytest.raises(onnxopt.InputError, match=r"ort-cpu cannot run bf16\. Choose the precision fp32 or fp16"):
        onnxopt.optimize(program("x[1]: Relu(x)"), target="ort-cpu", precision="bf16")
