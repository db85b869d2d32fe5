"""A configured model's session, and its optimization with the configured options."""

from __future__ import annotations

from onnxopt.analysis.cost.processors import PORTABLE
from onnxopt.commands.check.config import Entry, locate
from onnxopt.optimizer.job import Job
from onnxopt.optimizer.options import Optimization, Tuner, Verifying
from onnxopt.optimizer.results import OptimizeResult
from onnxopt.pipeline import Plan
from onnxopt.precision.request import Request
from onnxopt.runtime.isolation import Progress
from onnxopt.session import Feeding, Session
from onnxopt.session.interface import Changes


def request_of(entry: Entry) -> Request:
    get = entry.settings.get
    return Request(
        get("precision", "fp32"), get("max-error"), keep=get("keep", ()), bounds=get("bound", {}), kinds=get("kind", {})
    )


def session_of(entry: Entry, progress: Progress | None) -> Session:
    """Its file has the changes to the interface that the options ask for, so that both models take the same feeds."""
    get = entry.settings.get
    feeding = Feeding(
        inputs=[locate(entry.root, path) for path in get("inputs", ())],
        shapes=get("shape"),
        dims=get("dim"),
        custom_op_libs=[locate(entry.root, path) for path in get("custom-op-lib", ())],
        are_samples=request_of(entry).is_quantized,
    )
    changes = Changes(
        freeze_defaults=get("freeze-defaults", False),
        set_inputs=get("set-input", {}),
        outputs=get("outputs", ()),
        layouts=get("io-layout", {}),
        fix_shapes=get("fix-shapes", False),
    )
    return Session(entry.path, feeding, changes, progress)


def optimize_entry(entry: Entry, session: Session) -> OptimizeResult:
    """The result is saved in the scratch folder.

    The caller compares the outputs, so a pass that is wrong must show, and is not left out. The processor is not this
    machine's, so that the figures hold on all.
    """
    get = entry.settings.get
    options = Optimization(
        plan=Plan.of(get("target", Plan.target), get("passes"), get("skip", ()), get("processor", PORTABLE)),
        plugins=[str(entry.root / plugin) for plugin in get("plugin", ())],
        opset=get("opset"),
        precision=request_of(entry),
        tuner=Tuner(choices=locate(entry.root, entry.settings["choices"]) if get("choices") else None),
        verifying=Verifying(enabled=False, recover=False),
    )
    return Job(session, options).run(session.new_folder() / "optimized.onnx")
