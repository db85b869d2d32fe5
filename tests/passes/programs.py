"""ONNX's text syntax with shorthands, so that a test model fits on a line.

`x[N,4] int64 i[2]: t = T10(x); Add(Reshape(t, [2,2,-1]), W[2,1,1])` declares the inputs and then computes. Calls nest,
`T10` is a Transpose with that permutation, `W[2,1,1]` is a random weight, and numbers and lists are constants.
A statement with no name on its left is an output.
"""

import re

import numpy as np
import onnx

from tests.support import check, feeds, parse, session

_TENSOR = r"(?:([a-z]\w*) )?(\w+)\[([\w,]*)\]"
_INNERMOST_CALL = re.compile(r"(\w+)(<(?:[^<>]|->)*>)?\(([^()]*)\)")
_LITERAL = re.compile(r"([A-Z]\w*)\[([\d,]*)\]|(?:(\w+):)?(\[[^\]]*\]|(?<![\w.])-?(?:inf|\d[\d.e-]*))")


def program(text, opset=18, **arrays):
    """The model. `arrays` are further constants, by name."""
    header, body = text.split(":", 1)
    constants, lines, outputs = {}, [], []

    def constant(match):
        if match[1]:
            declaration = f"float[{match[2]}] {{}} = ?"
        else:
            numbers = match[4].strip("[]")
            dtype = match[3] or ("float" if re.search("[.e]|inf", numbers) else "int64")
            shape = f"[{numbers.count(',') + bool(numbers)}]" if match[4].startswith("[") else ""
            declaration = f"{dtype}{shape} {{}} = {{{{{numbers}}}}}"
        return constants.setdefault(match[0], declaration.format(f"c{len(constants)}")).split()[1]

    def call(match, results=None):
        op, attributes = match[1], match[2] or ""
        if re.fullmatch(r"T\d+", op):
            op, attributes = "Transpose", f"<perm=[{','.join(op[1:])}]>"
        results = results or f"v_{len(lines)}"
        lines.append(f"{results} = {op}{attributes}({_LITERAL.sub(constant, match[3])})")
        return results

    for statement in filter(None, map(str.strip, body.split(";"))):
        names, expression = re.fullmatch(r"(?:([\w, ]+) = )?(.*)", statement, re.DOTALL).groups()
        while (match := _INNERMOST_CALL.search(expression)) and match[0] != expression:
            expression = expression.replace(match[0], call(match), 1)
        result = call(match, names) if match else expression
        outputs += [] if names else [result]
    inputs = [f"{t or 'float'}[{dims}] {name}".replace("[]", "") for t, name, dims in re.findall(_TENSOR, header)]
    model = parse(f"g ({', '.join(inputs)}) => () <{', '.join(constants.values())}> {{ {' '.join(lines)} }}", opset)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return _with_outputs(model, outputs)


def _with_outputs(model, names):
    """One run tells the outputs' element types and ranks."""
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for output, array in zip(model.graph.output, session(model).run(None, next(feeds(model))), strict=True):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [None] * array.ndim))
    return model


def leaves(text, left=None, *, opset=18, **plan):
    """`check` for a program."""
    return check(program(text, opset), left, **plan)
