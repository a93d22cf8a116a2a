"""Connects the native module to JAX and to NVRTC. It starts no backend and needs no driver."""

import functools
import importlib.util
import os
import re
from pathlib import Path

import jax

try:
    from jaxops import _native
except ImportError as error:
    raise ImportError(
        "jaxops: the compiled module is missing or does not load. In a checkout, Python imports "
        "the source folder: run `pip install -e .` there, or start Python from another folder."
    ) from error

TARGET = "jaxops_kernel"


def installed_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


@functools.cache
def _incompatibility() -> str | None:
    built, installed = _native.FFI_VERSION, installed_ffi_version()
    if built[0] == installed[0] and built <= installed:
        return None
    return (
        f"jaxops: it was built for version {built[0]}.{built[1]} of XLA's FFI, and this jaxlib has "
        f"{installed[0]}.{installed[1]}. Upgrade jax, or reinstall jaxops with "
        "`pip install --no-build-isolation` to build it against this jaxlib."
    )


def require_handlers() -> None:
    if reason := _incompatibility():
        raise RuntimeError(reason)


def locate_nvrtc() -> None:
    """Tells the native module where NVRTC is. If it is nowhere, compiling reports the remedy."""
    if path := os.environ.get("JAXOPS_NVRTC"):
        _native.use_nvrtc(path)
        return
    from cuda import pathfinder

    try:
        path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except (RuntimeError, OSError):
        return
    if path:
        _native.use_nvrtc(path)


def register() -> None:
    """Runs at import, since a deserialised export reaches the handlers with no lowering of ours."""
    # Registering a handler that is too new would break the start of the whole backend.
    if _incompatibility() is None:
        jax.ffi.register_ffi_target(TARGET, _native.handlers(), platform="CUDA")
    if any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        locate_nvrtc()


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs for a function that uses jaxops.

    JAX exports only custom calls that it knows to be stable. Ours are: every later jaxops runs a
    module exported now. The process that calls the module must `import jaxops`.
    """
    return (jax.export.DisabledSafetyCheck.custom_call(TARGET),)
