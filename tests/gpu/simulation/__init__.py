"""A simulated GPU, behind the three seams to native code: CUDA's driver, TensorRT and ONNX Runtime's CUDA provider.

It has real memory, computes with ONNX Runtime on the CPU, and does a stream's work only when the stream is
synchronized. Whatever the libraries' docs forbid goes into a journal, which child processes share, so that no error
handling can hide it. Its clock is made up: a node takes 10 µs, and a copy 5 µs.
"""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from types import SimpleNamespace

from onnxopt.runtime import isolation, ort
from onnxopt.runtime.gpu import driver, session
from onnxopt.targets.tensorrt.runtime import edition
from tests.gpu.simulation import cuda, provider, tensorrt

_VARIABLE = "SIMULATED_GPU"


@dataclass(frozen=True)
class Machine:
    journal: str
    edition: str | None = "tensorrt_rtx 1.7"
    capabilities: list = field(default_factory=lambda: [89])
    driver: int = 13000
    memory: int = 1 << 30
    cudnn: bool = True
    lazy_cudnn: bool = False
    """Whether the CUDA provider starts without cuDNN and fails only at a convolution, as it does since 1.28."""
    faults: dict = field(default_factory=dict)
    """What goes wrong with the engines that contain an operator, by its name."""

    def record(self, kind, **details):
        with open(self.journal, "a", encoding="utf-8") as journal:
            journal.write(json.dumps({"kind": kind, **details}) + "\n")

    def recorded(self, kind):
        with open(self.journal, "a+", encoding="utf-8") as journal:
            journal.seek(0)
            return [entry for entry in map(json.loads, journal) if entry["kind"] == kind]


def install(machine, patch):
    """Put the machine in place of the real one, in this process and in those that it starts."""
    device = cuda.Driver(machine)
    module, version = machine.edition.split() if machine.edition else (None, None)
    found = edition.Edition(module, version, 13)
    library, real_library = tensorrt.library(device, found), ort.library
    patch.setattr(driver, "api", lambda: device)
    patch.setattr(driver, "find_gpu", driver.find_gpu.__wrapped__)
    patch.setattr(session, "preload_libraries", session.preload_libraries.__wrapped__)
    patch.setattr(edition, "installed", lambda name: found if name == module else None)
    patch.setattr(edition.Edition, "load", lambda self: library)
    patch.setattr(ort, "library", lambda: provider.Library(device, real_library()))
    patch.setenv(_VARIABLE, json.dumps(dataclasses.asdict(machine)))
    start = f"import {__name__} as simulation; simulation.install_in_child(); serve()"
    patch.setattr(isolation, "_BOOTSTRAP", isolation._BOOTSTRAP.replace("; serve()", f"; {start}"))
    return device


def install_in_child():
    patch, reply = SimpleNamespace(setattr=setattr, setenv=os.environ.__setitem__), isolation._reply
    device = install(Machine(**json.loads(os.environ[_VARIABLE])), patch)

    def reply_after_audit(kind, content):
        if kind == "fault":
            device.machine.record("violation", message=content[1])
        if kind != "progress":
            device.audit()
        reply(kind, content)

    patch.setattr(isolation, "_reply", reply_after_audit)
