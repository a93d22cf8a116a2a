"""Times custom calls through the CUDA driver alone, which takes milliseconds for each."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_void_p
from typing import Any

import jax
import numpy as np

from jaxops import _native
from jaxops.cuda import runtime
from jaxops.cuda.call import Call
from jaxops.ir.types import SPELLINGS

ARENA_BYTES = 2**33
REPEATS, ROUNDS = 4, 2

_TYPES = {spelling.ffi: dtype for dtype, spelling in SPELLINGS.items() if spelling.bits >= 8}


class Stopwatch:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._capability = round(10 * float(jax.devices()[0].compute_capability))
        context, self._events = c_void_p(), (c_void_p(), c_void_p())
        self._cuda("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._cuda("cuCtxSetCurrent", context)
        for event in self._events:
            self._cuda("cuEventCreate", byref(event), 0)

    def _cuda(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with error {status}")

    def _tensor_maps(self, attributes: Mapping[str, Any], addresses: np.ndarray) -> np.ndarray:
        """As `Encode` in lib/runtime/driver.h makes them."""
        spare = np.zeros(16 * 5, np.uint64)
        maps = spare[-spare.ctypes.data % 64 // 8 :]
        for k, (i, *extents, rows) in enumerate(attributes["tensors"].reshape(-1, 6).tolist()):
            size = _TYPES[attributes["buffers"][2 * i]].itemsize
            shape = np.uint64(extents), np.uint64(size * np.cumprod(extents))
            arrays = *shape, np.uint32([128 // size, 1, rows, 1]), np.ones(4, np.uint32)
            first = maps[16 * k :].ctypes, size // 2, 4, c_void_p(int(addresses[i]))
            self._cuda("cuTensorMapEncodeTiled", *first, *(x.ctypes for x in arrays), 0, 3, 2, 0)
        return maps

    def time(self, attributes: Mapping[str, Any], cubin: bytes, addresses: np.ndarray) -> float:
        """In microseconds."""
        module, shared = c_void_p(), int(attributes.get("shared_bytes", 0))
        has_maps = "tensors" in attributes
        second = self._tensor_maps(attributes, addresses) if has_maps else attributes["geometry"]
        arguments = (c_void_p * 2)(addresses.ctypes.data, second.ctypes.data)
        self._cuda("cuModuleLoadData", byref(module), cubin)
        stages = []
        for (blocks, threads), suffix in zip(
            attributes["stages"].reshape(-1, 2).tolist(), ["", "_finish"], strict=False
        ):
            function, name = c_void_p(), attributes["name"] + suffix
            self._cuda("cuModuleGetFunction", byref(function), module, name.encode())
            self._cuda("cuFuncSetAttribute", function, 8, shared)  # Its most dynamic memory.
            stages.append((function, blocks, 1, 1, threads, 1, 1, shared, None, arguments, None))

        def launch(repeats: int) -> None:
            for stage in stages * repeats:
                self._cuda("cuLaunchKernel", *stage)

        times, (start, end), elapsed = [], self._events, c_float()
        for _ in range(ROUNDS):
            launch(2)  # While these run, the host queues the rest.
            self._cuda("cuEventRecord", start, None)
            launch(REPEATS)
            self._cuda("cuEventRecord", end, None)
            self._cuda("cuEventSynchronize", end)
            self._cuda("cuEventElapsedTime", byref(elapsed), start, end)
            times.append(elapsed.value * 1e3 / REPEATS)
        self._cuda("cuModuleUnload", module)
        return min(times)


class StopwatchWithArrays(Stopwatch):
    """Operands are uniform in [0.5, 2], or have the bits of such float32 values."""

    def __init__(self) -> None:
        super().__init__()
        runtime.locate_nvrtc()
        self._arenas = {name: _arena(name) for name in ("float32", "bfloat16", "float16")}
        self._results = _arena("float32")

    def times(self, calls: Sequence[Call]) -> Iterator[float | None]:
        """Microseconds, or None for a kernel that does not compile. The rest compile meanwhile."""
        pool = ThreadPoolExecutor()
        try:
            for call, cubin in zip(calls, pool.map(self._compile, calls), strict=True):
                yield cubin and self.time(call.attributes, cubin, self._addresses(call))
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile(self, call: Call) -> Any:
        try:
            return _native.compile(call.attributes["source"], self._capability, True)
        except RuntimeError:
            return None

    def _addresses(self, call: Call) -> np.ndarray:
        buffers = call.attributes["buffers"].reshape(-1, 2).tolist()
        ends: dict[int, int] = {}
        addresses = []
        for i, (code, count) in enumerate(buffers):
            dtype, is_operand = _TYPES[code], i < len(buffers) - len(call.results)
            arena = self._arenas.get(dtype.name, self._arenas["float32"])
            first = (arena if is_operand else self._results).unsafe_buffer_pointer()
            addresses.append(ends.get(first, first))
            ends[first] = addresses[-1] + -(-count * dtype.itemsize // 512) * 512
            assert ends[first] - first <= ARENA_BYTES
        return np.uint64(addresses)


def _arena(dtype: str) -> jax.Array:
    pool = np.random.default_rng(0).uniform(0.5, 2, 2**20).astype(jax.numpy.dtype(dtype))
    return jax.numpy.tile(pool, (ARENA_BYTES // pool.nbytes, 1)).block_until_ready()
