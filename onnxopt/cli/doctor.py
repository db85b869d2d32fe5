"""onnxopt doctor"""

from __future__ import annotations

from onnxopt.cli import tensorrt_options
from onnxopt.cli.console import Console, command


@command
@tensorrt_options.device
def doctor(console: Console, device: int) -> int:
    """Say which backends work here, and how to repair the others.

    Lists the driver, the GPU and the libraries, and runs a tiny model on each backend. Exits 1 if something is
    installed but broken.
    """
    from onnxopt.commands.doctor import doctor
    from onnxopt.report.doctor import report

    result = doctor(device=device, progress=console.progress)
    console.show(result, report)
    return 0 if result.healthy else 1
