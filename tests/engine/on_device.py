"""Runs a kernel on the GPU through the driver alone.

XLA pads its buffers and packs scratch space together, which hides small overruns from a checker.
Here every buffer is an allocation of its exact size, and may be misaligned.
"""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np

from jaxops import _native
from tests.engine.memory import Memory


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def cuda(function, *arguments):
    status = getattr(_driver(), function)(*arguments)
    assert status == 0, f"{function} failed with error {status}"


@functools.cache
def start():
    """Makes the first GPU current on this thread, and returns its compute capability."""
    context, major, minor = c_void_p(), c_int(), c_int()
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context), 0)
    cuda("cuCtxSetCurrent", context)
    cuda("cuDeviceGetAttribute", byref(major), 75, 0)
    cuda("cuDeviceGetAttribute", byref(minor), 76, 0)
    return 10 * major.value + minor.value


def build(launch, aligned):
    return _native.compile(launch.attributes["source"], start(), aligned)


def check(case, launch, aligned, cubin):
    memory, attributes = Memory(case, launch, aligned), launch.attributes
    addresses = []
    for buffer, skew in zip(memory.buffers, memory.skews, strict=True):
        address = c_void_p()
        cuda("cuMemAlloc_v2", byref(address), c_size_t(max(len(buffer) + skew, 1)))
        addresses.append(address.value + skew)
    # Results are left as they come, so that a checker knows which bytes were never written.
    filled = memory.buffers if getattr(case, "looks_for_poison", False) else memory.operands
    for address, operand in zip(addresses, filled, strict=False):
        cuda("cuMemcpyHtoD_v2", c_void_p(address), operand, c_size_t(len(operand)))

    module, function, table = c_void_p(), c_void_p(), np.uint64(addresses)
    arguments = (c_void_p * 2)(table.ctypes.data, attributes["geometry"].ctypes.data)
    cuda("cuModuleLoadData", byref(module), cubin)
    grids = attributes["stages"].reshape(-1, 2).tolist()
    for (blocks, threads), suffix in zip(grids, ["", "_finish"], strict=False):
        cuda("cuModuleGetFunction", byref(function), module, (attributes["name"] + suffix).encode())
        if blocks:
            cuda("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, None, arguments, None)
    cuda("cuCtxSynchronize")

    kept = memory.buffers[: len(memory.operands) + len(memory.outputs)]
    after = [np.empty(len(buffer), np.uint8) for buffer in kept]
    for array, address in zip(after, addresses, strict=False):
        cuda(
            "cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_void_p(address), c_size_t(array.size)
        )
    memory.check(after)
