"""Writes the pieces of one model and their engines into a folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxopt.commands.partition import bounds, pieces
from onnxopt.commands.partition.plan import Part, plan
from onnxopt.data import Feed
from onnxopt.errors import OnnxoptError
from onnxopt.graph import Model, label, outermost
from onnxopt.runtime.chain import Link
from onnxopt.runtime.settings import EngineOptions
from onnxopt.session import Session
from onnxopt.symbolic import Dim
from onnxopt.targets.tensorrt.bisection import FAILING, smallest_failing
from onnxopt.targets.tensorrt.build import BuildResult, build_file
from onnxopt.targets.tensorrt.limits import PARTITION, Blocker
from onnxopt.targets.tensorrt.limits.size_origins import SizeSources
from onnxopt.targets.tensorrt.runtime import profiles
from onnxopt.targets.tensorrt.runtime.engines import trials
from onnxopt.targets.tensorrt.runtime.options import Profile

_MAX_RETRIES = 8
_SIZED_BY_DATA = "The size of its result depends on data"


@dataclass
class Cutter:
    session: Session
    model: Model
    folder: Path
    examples: Sequence[Feed]
    options: EngineOptions
    limits: bounds.UpperBounds
    cut_sizes: Mapping[str, Sequence[int]]
    """The ranges that the user gave for sizes at the cuts."""
    _tried: dict[Path, list[Profile]] = dataclasses.field(default_factory=dict, init=False)
    """The profile of each piece's last build."""

    def write(self, parts: Sequence[Part]) -> Iterator[tuple[Link, BuildResult | None]]:
        assert self.model.path
        session, probe = self.session, self.session.new_folder() / "probe.onnx"
        seen = pieces.observe(self.model, parts, self.examples, session.options.libraries, session.child, probe)
        infos, names = pieces.declarations(self.model, parts, seen[0]), pieces.size_names(parts)
        for index, part in enumerate(parts):
            file, inputs = self.folder / f"piece{index}.onnx", pieces.names(part.inputs)
            pieces.write(self.model.path, part, infos, file)
            link = Link(file.name, f"{file.stem}.engine" if part.tensorrt else None, inputs, pieces.names(part.outputs))
            own = [{name: values[name] for name in inputs if name in values} for values in seen]
            yield link, self._build(part, file, own, names) if part.tensorrt else None

    def _build(self, part: Part, file: Path, examples: Sequence[Feed], names: Mapping[Dim, str]) -> BuildResult:
        seen, engine = profiles.covering(examples), file.with_suffix(".engine")
        sizes = bounds.open_sizes(part.inputs, seen, names, self.limits, self.cut_sizes)
        for profile in bounds.profiles_to_try(seen, sizes):
            self._tried[file] = [profile]
            result = build_file(file, [profile], self.options, engine, self.session.progress, ship=True)
            if result.built:
                warnings = [f"{engine.name}: {text}" for text in result.warnings]
                warnings += bounds.caveats(engine.name, profile, sizes)
                return dataclasses.replace(result, warnings=warnings)
        return result

    def run(self, blockers: list[Blocker], min_size: int) -> list[tuple[Part, Link, BuildResult | None]]:
        """Cut and build. The nodes on which a piece fails join the blockers, and the model is cut again."""
        for _ in range(_MAX_RETRIES):
            if blockers:
                blockers += self._sized_by_data(blockers)
            parts = plan(self.model.graph, [b.site for b in blockers if b.site], min_size)
            done = []
            for part, (link, build) in zip(parts, self.write(parts), strict=True):
                if build and not build.built:
                    break
                done.append((part, link, build))
            else:
                return done
            assert build
            if not (blamed := [blocker for blocker in self._blamed(build) if blocker not in blockers]):
                break
            blockers += blamed
        raise OnnxoptError(
            f"A piece does not build. {build and build.error}\nName the nodes to leave out with --exclude."
        )

    def _sized_by_data(self, blockers: Sequence[Blocker]) -> list[Blocker]:
        """A size that one piece passed to another as a number would be held to the values that the examples gave it."""
        sizes, outside = SizeSources(self.model.graph), {blocker.site for blocker in blockers}
        nodes = (node for node in self.model.graph.sorted() if sizes.from_data(node) and node not in outside)
        return [Blocker(label(node), node.op, _SIZED_BY_DATA, PARTITION, node) for node in nodes]

    def _blamed(self, build: BuildResult) -> list[Blocker]:
        """What TensorRT blames. Failing that, the last node of the smallest subgraph that fails."""
        nodes = {label(node): node for node in self.model.graph.walk()}
        if build.blockers or build.timed_out or not build.model:
            return [dataclasses.replace(b, site=outermost(nodes[b.node])) for b in build.blockers if b.node in nodes]
        error, file = build.error or "", self.session.new_folder() / FAILING
        with trials(self.options) as trial:
            failing = smallest_failing(build.model, self._tried[build.model], error, trial, file, self.session.progress)
        last = [nodes[name] for name in failing.nodes[-1:] if name in nodes]
        return [Blocker(label(node), node.op, error, PARTITION, outermost(node)) for node in last]
