"""Connects the native module to JAX and to NVRTC. It starts no backend and needs no driver."""

import atexit
import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxops.cuda.device import H200, Device
from jaxops.jaxpr import compat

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


def _xla_accepts_handlers() -> bool:
    """No header says how old a handler may be, so this offers ours to XLA under a spare name."""
    try:
        compat.register_at_once("jaxops_version_check", _native.handlers())
    except RuntimeError:
        return False
    except (ImportError, AttributeError, TypeError):
        pass  # That function is private. If it has moved, the backend gives XLA's answer.
    return True


@functools.cache
def _incompatibility() -> str | None:
    built, installed = _native.FFI_VERSION, installed_ffi_version()
    if built <= installed and _xla_accepts_handlers():
        return None
    outdated = "jax" if built > installed else "jaxops"
    return (
        f"jaxops: it was built for version {built[0]}.{built[1]} of XLA's FFI, and this jaxlib has "
        f"{installed[0]}.{installed[1]}. Upgrade {outdated}, or reinstall jaxops with "
        "`pip install --no-build-isolation` to build it against this jaxlib."
    )


def require_handlers() -> None:
    if reason := _incompatibility():
        raise RuntimeError(reason)


def checksum(attributes: Mapping[str, Any]) -> int:
    """Ties a call's launches to its source. lib/runtime/record.h computes the same FNV-1a."""
    total = 0xCBF29CE484222325
    parts = [attributes[key] for key in ("name", "digest", "stages", "geometry", "buffers")]
    if "tensors" in attributes:
        parts += attributes["tensors"], [attributes["shared_bytes"]]
    for part in parts:
        for word in len(part), *map(ord if isinstance(part, str) else int, part):
            total = (total ^ word) * 0x100000001B3 % 2**64
    return total - (total >> 63 << 64)  # As a signed word.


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
    # Code from an NVRTC that is newer than the driver does not load. One plugin tells the driver's
    # CUDA version. Of two, JAX may load either, so the native module asks the driver.
    wheels = filter(None, map(nvrtc_from_wheel, cuda_plugins() or _NVRTC_WHEELS))
    if path := os.environ.get("JAXOPS_NVRTC"):
        _native.use_nvrtc(path)
    elif paths := list(map(str, wheels)):
        _native.use_nvrtc(*paths)
    elif path := _nvrtc_from_toolkit():
        _native.use_nvrtc(path)


def _nvrtc_from_toolkit() -> str | None:
    """The last resort, since this search opens the library."""
    from cuda import pathfinder

    try:
        return pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except (RuntimeError, OSError):
        return None


def require_to_compile(name: str, source: str, device: Device) -> None:
    """Raises NVRTC's errors in a user's operator now, while the traceback leads to the user."""
    try:
        errors = _errors(source, device.capability or H200.capability)
    except RuntimeError:  # NVRTC is missing. If that matters, running the kernel will report it.
        return
    if errors:
        raise ValueError(
            f"jaxops.elementwise({name}): its source does not compile. In NVRTC's message, "
            f"{name}(1) is the first line of that source.\n{errors}"
        )


_errors = functools.lru_cache(maxsize=1024)(_native.errors)


def prefetch(attributes: Mapping[str, Any], device: Device) -> None:
    """Starts NVRTC on a kernel in the background, if JAX has started such a GPU."""
    any_alignment = bool(attributes["version"] == 1)
    with contextlib.suppress(RuntimeError):  # If it matters, running the kernel will report it.
        _native.prefetch(
            attributes["digest"], attributes["source"], device.capability, any_alignment
        )


def register() -> None:
    """Runs at import, since a deserialised export reaches the handlers with no lowering of ours."""
    # Registering a handler that is too new or too old would break the start of the whole backend.
    if _incompatibility() is None:
        jax.ffi.register_ffi_target(TARGET, _native.handlers(), platform="CUDA")
    if cuda_plugins() or os.environ.get("JAXOPS_NVRTC"):
        locate_nvrtc()
    atexit.register(_native.settle)


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs for a function that uses jaxops.

    JAX exports only custom calls that it knows to be stable. Ours are: every later jaxops runs a
    module exported now, for as long as JAX reads it, which JAX promises for six months. The process
    that calls the module must `import jaxops`.
    """
    return (jax.export.DisabledSafetyCheck.custom_call(TARGET),)
