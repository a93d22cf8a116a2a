"""Connects the native module to JAX and to NVRTC. It starts no backend and needs no driver."""

import atexit
import contextlib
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

# Where NVIDIA's wheels put the library in the package `nvidia`, by major CUDA version.
_NVRTC_WHEELS = {13: "cu13/lib/libnvrtc.so.13", 12: "cuda_nvrtc/lib/libnvrtc.so.12"}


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


def cuda_plugins() -> list[int]:
    """The major CUDA versions for which JAX's plugin is installed."""
    return [major for major in _NVRTC_WHEELS if importlib.util.find_spec(f"jax_cuda{major}_plugin")]


def nvrtc_from_wheel(major: int) -> Path | None:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or ()
    paths = (Path(folder, _NVRTC_WHEELS[major]) for folder in folders)
    return next(filter(Path.exists, paths), None)


def locate_nvrtc() -> None:
    """Tells the native module where NVRTC is. If it is nowhere, compiling reports the remedy."""
    # The plugin's CUDA version is one that the driver runs; a newer NVRTC's code might not load.
    wheels = filter(None, map(nvrtc_from_wheel, cuda_plugins() or _NVRTC_WHEELS))
    if path := os.environ.get("JAXOPS_NVRTC") or next(wheels, None) or _nvrtc_from_toolkit():
        _native.use_nvrtc(str(path))


def _nvrtc_from_toolkit() -> str | None:
    """The last resort, since this search opens the library."""
    from cuda import pathfinder

    try:
        return pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except (RuntimeError, OSError):
        return None


def prefetch(digest: str, source: str) -> None:
    """Starts NVRTC on a kernel in the background, if JAX has started a GPU."""
    with contextlib.suppress(RuntimeError):  # If it matters, running the kernel will report it.
        _native.prefetch(digest, source)


def register() -> None:
    """Runs at import, since a deserialised export reaches the handlers with no lowering of ours."""
    # Registering a handler that is too new would break the start of the whole backend.
    if _incompatibility() is None:
        jax.ffi.register_ffi_target(TARGET, _native.handlers(), platform="CUDA")
    if cuda_plugins():
        locate_nvrtc()
    atexit.register(_native.settle)


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs for a function that uses jaxops.

    JAX exports only custom calls that it knows to be stable. Ours are: every later jaxops runs a
    module exported now. The process that calls the module must `import jaxops`.
    """
    return (jax.export.DisabledSafetyCheck.custom_call(TARGET),)
