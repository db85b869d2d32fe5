"""What a target declares."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from onnxopt.analysis.cost.processors import PORTABLE, Processor
from onnxopt.graph import Model
from onnxopt.passes.rules import Pass
from onnxopt.passes.target_info import TargetInfo

if TYPE_CHECKING:
    from onnxopt.precision.quantization.forms import Quantizer
    from onnxopt.session import Workspace
    from onnxopt.targets.tensorrt.limits.blockers import Blocker


class Target(TargetInfo):
    """To the rules' questions it adds the target's own passes, and its way of measuring."""

    name: ClassVar[str]
    passes: ClassVar[Sequence[Pass]] = ()
    """In each phase they are tried after the passes that all targets share."""
    passes_ahead: ClassVar[Sequence[Pass]] = ()
    """These are tried before the shared ones, which would otherwise take their nodes away."""
    passes_on_request: ClassVar[Sequence[str]] = ()
    """Shared passes that run only if the user names them, since they harm in ways that the cost model cannot see."""
    corrective_passes: ClassVar[Sequence[str]] = ()
    """Without them the runtime may compute something else, so no measurement leaves them out."""
    precisions: ClassVar[Sequence[str]] = ("fp32", "fp16", "bf16")
    """Those beyond 16 bits need a `quantizer`."""
    passes_after_quantizing: ClassVar[Sequence[str]] = ()
    """They would spoil a layer for eight bits, so they wait, and then rewrite the layers that stay in fp32."""
    backends: ClassVar[Sequence[str]]
    """Those that measure its candidates."""
    measures: ClassVar[bool] = False
    """Whether they do so even without --tune."""
    compiles: ClassVar[bool] = False
    """Whether its own backend compiles a model before it runs it. `optimize` then builds its result."""

    @staticmethod
    def default_processor() -> str:
        return PORTABLE

    @staticmethod
    def host_rates(workspace: Workspace) -> Processor | None:
        """The cost model's rates as timed on this machine, for a target that runs on it."""
        return None

    @staticmethod
    def blockers(model: Model) -> tuple[Blocker, ...] | None:
        """For a target that compiles: what is known to stop every edition of its compiler."""
        return None

    @staticmethod
    def quantizer() -> type[Quantizer]:
        """It is imported only when it is asked for."""
        raise NotImplementedError


def target_named(name: str) -> type[Target]:
    """The name must be one of TARGETS."""
    found: type[Target] = importlib.import_module(f"onnxopt.targets.{name.replace('-', '_')}.target").TARGET
    return found
