"""What verification showed, and what it did not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxopt.optimizer.verification import EngineCheck, Verification
from onnxopt.report.groups import grouped
from onnxopt.report.text import plain, plural, sizes
from onnxopt.targets.tensorrt.limits import Blocker

_NAMED = 10


def lines(verification: Verification, subject: str = "result") -> list[str]:
    found = []
    if verification.reason:
        found.append(plain(f"The {subject} is not verified: {verification.reason}"))
    if judged := [difference for difference in verification.outputs if difference.conclusive]:
        what = f"In {plural(len(judged), 'output')} it agrees" if verification.reason else f"Verified the {subject}"
        how = "off and on" if verification.with_runtime_optimizations else "off only"
        error = max(difference.max_abs for difference in judged)
        feeds = plural(len(verification.sizes), "feed")
        found.append(f"{what} in ONNX Runtime, its optimizations {how}: largest error {error:.2g} on {feeds}.")
        found += dict.fromkeys(f"  {sizes(one)}" for one in verification.sizes if one)
    found += left_out(verification.left_out, verification.branches_not_run)
    if verification.tensorrt and not verification.tensorrt.wrong:
        found.append(plain(_engine(verification.tensorrt)))
    if verification.blockers is not None:
        found.append(plain(_not_built(verification.blockers)))
    return found


def left_out(outputs: Mapping[str, str], branches: Sequence[str]) -> list[str]:
    found = [f"Not judged: the output {name!r}, because {cause}." for name, cause in grouped(outputs.items())]
    found += [f"Not run: {branch}. No feed that was tried takes it." for branch in branches]
    if len(found) > _NAMED:
        found[_NAMED:] = [f"And {len(found) - _NAMED} more, which --json lists."]
    return list(map(plain, found))


def _not_built(blockers: Sequence[Blocker]) -> str:
    said = "TensorRT is not installed, so the result was not built."
    if not blockers:
        return said
    first = blockers[0]
    return f"{said} It has {plural(len(blockers), 'blocker')}, first the {first.op} {first.node!r}: {first.problem}."


def _engine(check: EngineCheck) -> str:
    if not check.built:
        return f"{check.edition} builds neither the original nor the result. {check.refusal}"
    builds = f"{check.edition} builds it for {plural(check.feeds, 'feed')}"
    if check.ran:
        return f"{builds}, and the engine's outputs agree."
    return f"{builds}, with the right output shapes. The engine was not run. {check.refusal}".rstrip()
