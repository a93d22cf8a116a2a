"""Runs the real kernel source and launch plans on the CPU, through a handler of the tests' own.

While it is enabled, the CPU lowers as CUDA does: `implementation=None` and "cuda" are the custom
call. Compiled kernels are kept in build/emulator, by the digest of their source.
"""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import jax
from jax.interpreters import mlir

from jaxops.attention import primitive as attention
from jaxops.cuda import runtime
from jaxops.lowering import lower

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CXX = [os.environ.get("CXX", "c++"), "-std=c++20", "-w"]
KERNEL_FLAGS = ["-ffp-contract=off", "-fno-strict-aliasing", "-include", str(HERE / "cuda.h")]

_enabled = False


def enable(on=True):
    global _enabled
    if on:
        _install()
    if on != _enabled:
        _enabled = on
        jax.clear_caches()


def _lower(rules, *args, **params):
    return (rules.with_kernels if _enabled else rules.without_kernels)(*args, **params)


@functools.cache
def _install():
    # Naming another jaxlib's headers shows that a handler built against them loads on this one.
    headers = Path(os.environ.get("JAXOPS_TEST_FFI_HEADERS", jax.ffi.include_dir()))
    shim = sorted(HERE.glob("*.h"))
    sources = [HERE / "handler.cc", *shim, *sorted(ROOT.glob("lib/runtime/*.h"))]
    sources.append(headers / "xla/ffi/api/c_api.h")
    handler_digest, shim_digest = (
        hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
        for paths in (sources, shim)
    )
    folder = ROOT / "build/emulator" / shim_digest
    folder.mkdir(parents=True, exist_ok=True)

    shared = [*CXX, "-shared", "-fPIC"]
    path = folder / f"handler-{handler_digest}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        includes = [f"-I{ROOT / 'lib'}", f"-I{headers}"]
        subprocess.run([*shared, *includes, sources[0], "-o", draft], check=True)
        draft.rename(path)

    library = ctypes.CDLL(str(path))
    # Every kernel names its types alike, so none may share a symbol with another.
    compiler = shlex.join([*shared, "-fvisibility=hidden", "-pthread", *KERNEL_FLAGS])
    library.Configure(bytes(folder), compiler.encode())
    jax.ffi.register_ffi_target(runtime.TARGET, jax.ffi.pycapsule(library.Emulate), platform="cpu")
    for rules, primitives in (lower, [lower.LOWERED]), (attention, attention.ATTENTION):
        for primitive in primitives:
            mlir.register_lowering(primitive, functools.partial(_lower, rules), platform="cpu")
