"""Roles and weak constraints, guessed from the inputs' shapes and names. The graph's own constraints override them."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnxopt.sizing.constraints import Constraint, Relation, Strength, name_of, names_in
from onnxopt.sizing.space import Role, SizeSpace
from onnxopt.symbolic import Dim, Expr, Shape, floor_divide, symbol

_LONGEST_EXPRESSION = 200  # characters
_OPERATORS: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: floor_divide,
    ast.FloorDiv: floor_divide,
}


class CacheStep(NamedTuple):
    """The length of a cache, which is a symbol, and what one run adds to it."""

    past: Dim
    new: Dim


def input_space(inputs: Mapping[str, Shape], steps: Sequence[CacheStep] = ()) -> SizeSpace:
    roles = _roles(list(inputs.values()), steps)
    constraints = [*_expressions(roles), *(_masks(inputs, steps[0]) if steps else ())]
    return SizeSpace(roles, constraints)


def _roles(shapes: Sequence[Shape], steps: Sequence[CacheStep]) -> dict[str, Role]:
    batch_first = [shape for shape in shapes if len(shape) > 1 and name_of(shape[0])]
    batches = {name_of(shape[0]) for shape in batch_first}
    shared = {dim for shape in batch_first for dim in shape if name_of(dim)}
    roles: dict[str, Role] = {}
    for shape in shapes:
        # Beside inputs with a batch, a state such as [layers, ?, hidden] has one too.
        if batches and len(shape) > 2 and isinstance(shape[0], int) and shared.isdisjoint(shape):
            batches.add(name_of(shape[1]))
        for name in filter(None, map(name_of, shape)):
            roles.setdefault(name, Role.SIDE if _is_image(shape) else Role.LENGTH)
    roles |= {name: Role.BATCH for name in roles if name in batches or "batch" in name.lower()}
    roles |= {name: Role.NEW for step in steps for name in names_in(step.new)}
    return roles | {name_of(step.past): Role.PAST for step in steps}


def _is_image(shape: Shape) -> bool:
    """A cache has four axes too, but only one of them varies beside the batch."""
    return len(shape) > 3 and (sum(isinstance(dim, Expr) for dim in shape[1:]) > 1 or 3 in (shape[1], shape[-1]))


def _masks(inputs: Mapping[str, Shape], step: CacheStep) -> Iterator[Constraint]:
    """A length that only masks have covers the cache and the new tokens."""
    masks = {name: shape for name, shape in inputs.items() if "mask" in name.lower() and shape}
    elsewhere = {dim for name, shape in inputs.items() if name not in masks for dim in shape}
    for shape in masks.values():
        if name_of(shape[-1]) and shape[-1] not in elsewhere:
            yield Constraint(Relation.EQUAL, shape[-1], step.past + step.new, Strength.MEANT)


def _expressions(names: Collection[str]) -> Iterator[Constraint]:
    for name in names:
        expression = read_expression(name, names)
        if isinstance(expression, Expr) and name not in names_in(expression):
            yield Constraint(Relation.EQUAL, symbol(name), expression, Strength.DECLARED)


def read_expression(text: str, names: Collection[str]) -> Dim | None:
    """A dimension's name as arithmetic on the named dimensions, if it is that. It is parsed, and never executed."""

    def read(node: ast.expr) -> Dim:
        match node:
            case ast.Name(id=name) if name in names:
                return symbol(name)
            case ast.Constant(value=int(number)):
                return number
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.Call(func=ast.Name(id="floor"), args=[argument]):
                return read(argument)
        raise ValueError("it is no arithmetic on dimensions")

    try:
        return read(ast.parse(text.strip(), mode="eval").body) if len(text) <= _LONGEST_EXPRESSION else None
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
