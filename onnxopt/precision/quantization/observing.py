"""Has a child process run the model on samples, and watch the activations that a quantizer asks for."""

from __future__ import annotations

from collections.abc import Iterable

from onnxopt.data.dataset import Dataset, Stored
from onnxopt.graph import Builder, Model, Value
from onnxopt.precision.expose import expose
from onnxopt.precision.half.recast import tentatively
from onnxopt.precision.quantization.calibration import Watch, calibrate
from onnxopt.precision.quantization.forms import Observations
from onnxopt.precision.quantization.statistics import Probe
from onnxopt.session import Session


def observe(
    model: Model, wanted: Iterable[Probe], samples: Dataset, session: Session
) -> tuple[Observations, dict[Stored, str]]:
    """Also returns a warning for each sample that the model refuses."""
    probes = list(dict.fromkeys(wanted))
    if not probes:
        return {}, {}
    with tentatively(model):
        values = list(map(_watched_value, probes))
        with expose(model, values) as outputs, session.saved(model) as file:
            pairs = zip(values, probes, strict=True)
            watches = [Watch(outputs[value], probe.axis, probe.window) for value, probe in pairs]
            arguments = file, samples, watches, session.options.libraries, session.new_folder()
            statistics, refused = session.child.call(calibrate, *arguments, progress=session.progress)
    return dict(zip(probes, statistics, strict=True)), refused


def _watched_value(probe: Probe) -> Value:
    """The probe's value, or a new copy of it in the subgraph that only reads it."""
    producer = probe.value.producer
    if probe.subgraph is None or (producer and producer.graph is probe.subgraph):
        return probe.value
    copy = Builder(probe.subgraph, probe.subgraph.opset).op("Identity", probe.value)
    copy.type = probe.value.type
    return copy
