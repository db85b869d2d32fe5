"""What a target declares."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from onnxopt.passes.rules import Pass
from onnxopt.passes.target_info import TargetInfo

if TYPE_CHECKING:
    from onnxopt.precision.quantization.forms import Quantizer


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
    """Spellings that would spoil a site for eight bits. They wait for the sites that stay wide."""
    plans_for_host: ClassVar[bool] = False
    """Whether the processor is by default this machine's, on which `optimize` then times its choices."""
    backends: ClassVar[Sequence[str]]
    """Those whose measurements tuning goes by."""
    builds_engines: ClassVar[bool] = False
    """Whether `optimize` builds the result in TensorRT, to verify it and to count its kernels."""

    @staticmethod
    def quantizer() -> type[Quantizer]:
        """It is imported only when it is asked for."""
        raise NotImplementedError


def target_named(name: str) -> type[Target]:
    """The name must be one of TARGETS."""
    found: type[Target] = importlib.import_module(f"onnxopt.targets.{name.replace('-', '_')}.target").TARGET
    return found
