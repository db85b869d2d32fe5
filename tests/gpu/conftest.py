import pytest

from onnxopt.optimizer import measuring
from onnxopt.runtime import backend
from tests.gpu import simulation


@pytest.fixture
def simulate(tmp_path_factory):
    """Call it to get a simulated machine. A test fails if anything broke the libraries' rules or leaked."""
    devices, folder = [], tmp_path_factory.mktemp("gpu")
    with pytest.MonkeyPatch.context() as patch:

        def start(**hardware):
            patch.undo()
            patch.setenv("ONNXOPT_CACHE_DIR", str(folder / "cache"))
            patch.setattr(backend, "GPU_WARM_UP_SECONDS", 0)
            patch.setattr(measuring, "TUNING_SECONDS", 0)
            machine = simulation.Machine(str(folder / f"{len(devices)}.journal"), **hardware)
            devices.append(simulation.install(machine, patch))
            return machine

        yield start
    for device in devices:
        device.audit()
        assert device.machine.recorded("violation") == []
