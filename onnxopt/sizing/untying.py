"""Sizes at which axes of one name differ, as far as the constraints allow. They expose rewrites that trust names.

Changing one axis may break a constraint, and then the axes of its name in that constraint change with it. Take a
translator with "length" on source, source_mask and target, all at 16:

    source = 21       breaks broadcasts(source, source_mask), so source_mask = 21 too, and target stays
    target = 21       breaks nothing
    source_mask = 1   breaks nothing
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

from onnxopt.sizing.constraints import Constraint, Sizes, Strength
from onnxopt.sizing.space import SizeSpace

_MOST_AXES = 8  # of one name, at which a change starts. A decoder's many caches are alike.
_LEADING_AXES = 4


def untied_sizes(space: SizeSpace, names: Mapping[str, str], sizes: Sizes) -> Iterator[dict[str, int]]:
    """Variations of sizes that work: first with some axes of a name larger than the others, and then with some at 1.

    The space and the sizes have a symbol for each axis, and `names` gives its name. The names take turns.
    """
    constraints: dict[str, list[Constraint]] = collections.defaultdict(list)
    for constraint in space.active:
        if constraint.strength <= Strength.LIKELY and constraint.symbols <= sizes.keys() and constraint.holds(sizes):
            for axis in constraint.symbols:
                constraints[axis].append(constraint)
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for axis in sizes:
        groups[names[axis]].append(axis)
    shared = [axes for axes in groups.values() if len(axes) > 1]
    for at_one in (False, True):
        variations = (_variations(axes, sizes, constraints, at_one) for axes in shared)
        yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(*variations)))


def _variations(
    axes: Sequence[str], sizes: Sizes, constraints: Mapping[str, list[Constraint]], at_one: bool
) -> Iterator[dict[str, int]]:
    changed_before: set[str] = set()
    offered: list[set[str]] = []
    # An axis that had to follow another may still be 1 by itself, as a decoder's positions may.
    leading = axes[:_LEADING_AXES] if at_one else ()
    starts = (axis for axis in axes if axis in leading or axis not in changed_before)
    for start in itertools.islice(starts, _MOST_AXES):
        old = sizes[start]
        larger = (old + 1, 2 * old, old + 32)  # an image's side may have to stay a multiple of some stride
        for size in [1] * (old > 1) if at_one else larger:
            changed = _changed_with(start, size, axes, sizes, constraints)
            changed_before.update(changed)
            if 0 < len(changed) < len(axes) and set(changed) not in offered:
                offered.append(set(changed))
                yield {**sizes, **dict.fromkeys(changed, size)}
                break


def _changed_with(
    start: str, size: int, axes: Sequence[str], sizes: Sizes, constraints: Mapping[str, list[Constraint]]
) -> list[str]:
    """The axes that must take a size if one of them does. Empty if the constraints do not allow it at all."""
    trial, changed = {**sizes, start: size}, [start]
    for axis in changed:
        for constraint in constraints[axis]:
            if not constraint.holds(trial):
                others = [other for other in axes if other in constraint.symbols and other not in changed]
                if not others:
                    return []
                changed += others
                trial |= dict.fromkeys(others, size)
    return changed
