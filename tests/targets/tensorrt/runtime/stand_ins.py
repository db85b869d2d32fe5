"""What a child process runs in place of the real thing."""

import os

from onnxopt.targets.tensorrt.runtime import builder, log
from onnxopt.targets.tensorrt.runtime.edition import Edition


class AsEdition10(Edition):
    """RTX's bindings, driven the way that classic TensorRT is."""

    rtx, major = False, 10


def crash_while_writing(order, engine):
    engine.write_bytes(b"half")
    os._exit(134)


def settings(options):
    trt = Edition("tensorrt_rtx", "").load()
    config = trt.Builder(logger := log.recorder(trt)).create_builder_config()
    builder.configure(trt, config, options, builder.Variant(86, detailed=True))
    return (
        config.get_flag(trt.BuilderFlag.TF32),
        config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE),
        config.builder_optimization_level,
        config.get_compute_capability(0).name,
        logger.layers,
    )
