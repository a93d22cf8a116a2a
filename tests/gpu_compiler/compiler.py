"""XLA's own GPU compiler, told of GPUs that need not exist. What it compiles cannot run."""

import functools
import importlib.util
import re
from math import prod
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, SingleDeviceSharding

from tests import hlo

# As XLA's GpuTargetConfigProto describes an H200.
H200 = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 141 * 2**30,
    "memory_bandwidth": 48 * 10**11,
    "cuda_compute_capability": "{ major: 9 }",
}
CARDS = {
    "H200": H200,
    "A100": H200 | {"core_count": 108, "cuda_compute_capability": "{ major: 8 }"},
    "RTX 4090": H200 | {"core_count": 128, "cuda_compute_capability": "{ major: 8 minor: 9 }"},
}


def is_installed():
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


@functools.cache
def gpus(count, name="H200"):
    jax.devices()  # Starting the backends is what registers the plugin.
    card = " ".join(f"{field}: {value}" for field, value in CARDS[name].items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{ {card} }}'
    topology = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=topology
    ).devices


def gpu_mesh(kind=AxisType.Auto, **sizes):
    devices = np.reshape(gpus(prod(sizes.values())), tuple(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def array(*shape, dtype="float32", on=None):
    """An argument, on one GPU unless `on` is a sharding."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=on or SingleDeviceSharding(gpus(1)[0]))


@functools.cache
def _options():
    # Autotuning would need the GPU, and Triton's products need autotuning.
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    # No test reads the machine code, on which ptxas can spend minutes.
    options["xla_gpu_disable_gpuasm_optimizations"] = True
    for folder in importlib.util.find_spec("nvidia").submodule_search_locations:
        for libdevice in Path(folder).glob("*/nvvm/libdevice"):
            options["xla_gpu_cuda_data_dir"] = str(libdevice.parents[1])
    return options


def compile_for_gpu(fn, *args, options=(), **jit_options):
    lowered = hlo.lower(jax.jit(fn, **jit_options), *args)
    return lowered.compile(compiler_options=_options() | dict(options))


def kernels(compiled):
    return sorted(call.name for call in hlo.compiled_calls(compiled))


def results_of(compiled, *opcodes):
    """The array that each such instruction makes, inside a fusion or out."""
    pattern = rf" = \(*(\w+)\[([\d,]*)\][^=]*? (?:{'|'.join(opcodes)})(?:-start)?\("
    return [
        hlo.Tensor(dtype, tuple(map(int, re.findall(r"\d+", shape))))
        for dtype, shape in re.findall(pattern, compiled.as_text())
    ]
