"""What measuring chose, kept in the cache so that one command on one machine gives the same bytes."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass, replace

from onnxopt.graph import Model
from onnxopt.graph.writer import to_skeleton
from onnxopt.optimizer.measuring.referees import Replay
from onnxopt.optimizer.measuring.results import Gain
from onnxopt.passes.engine import RewriteKey
from onnxopt.passes.engine.review import Doubt
from onnxopt.pipeline import Plan
from onnxopt.pipeline.catalog import PASSES
from onnxopt.storage.cache import Memo

_FOLDER = "measurements-v2"


@dataclass(frozen=True)
class Decision:
    replay: Replay
    gain: Gain
    result: str
    """The structure of the model that it gave. Another version of onnxopt may give another, and must measure again."""

    def applied_to(self, plan: Plan) -> Plan:
        return replace(plan, referee=self.replay, skip=(*plan.skip, *self.gain.withheld))


def structure(model: Model) -> str:
    """A digest of all but the weights' elements, on which no time depends."""
    skeleton, weights = to_skeleton(model)
    types = [(name, tensor.dtype, tensor.shape) for name, tensor in weights]
    return hashlib.sha256(skeleton.SerializeToString(deterministic=True) + repr(types).encode()).hexdigest()


class Memory:
    def __init__(self, model: Model, plan: Plan, *circumstances: object) -> None:
        version = list(PASSES), [field.name for field in dataclasses.fields(Gain)]  # an entry names both
        options = plan.target, plan.skip, plan.precision, dict(plan.sizes)
        self._memo = Memo(_FOLDER, version, structure(model), options, circumstances)

    def recall(self) -> Decision | None:
        stored = self._memo.read()
        if stored is None:
            return None
        doubts = frozenset(Doubt(RewriteKey(*key), is_appeal) for key, is_appeal in stored["overruled"])
        gain = Gain(**stored["gain"] | {"withheld": tuple(stored["gain"]["withheld"]), "remembered": True})
        return Decision(Replay(doubts), gain, stored["result"])

    def keep(self, decision: Decision) -> None:
        overruled = sorted((dataclasses.astuple(key), is_appeal) for key, is_appeal in decision.replay.overruled)
        self._memo.write({"overruled": overruled, "gain": dataclasses.asdict(decision.gain), "result": decision.result})
