"""What a child process runs in place of the real thing."""

import os

from onnxopt.runtime.tensorrt import builder
from onnxopt.runtime.tensorrt.edition import Edition


class AsEdition10(Edition):
    """RTX's bindings, driven the way that classic TensorRT is."""

    rtx, major = False, 10


def crash_while_writing(edition, model, engine, *rest):
    engine.write_bytes(b"half")
    os._exit(134)


def settings(options):
    trt = Edition("tensorrt_rtx", "").load()
    config = trt.Builder(logger := builder.recorder(trt)).create_builder_config()
    builder.configure(trt, config, options, 86)
    return (
        config.get_flag(trt.BuilderFlag.TF32),
        config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE),
        config.builder_optimization_level,
        config.get_compute_capability(0).name,
        logger.layers,
    )
