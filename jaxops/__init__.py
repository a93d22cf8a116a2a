"""Exact, fast CUDA operators for JAX."""

from jaxops.api.elementwise import elementwise
from jaxops.api.explain import explain
from jaxops.api.fuse import fuse
from jaxops.cuda import runtime as _runtime
from jaxops.cuda.runtime import export_checks
from jaxops.ops.add import add
from jaxops.ops.clip import clip
from jaxops.ops.linspace import linspace
from jaxops.ops.minmax import maximum, minimum
from jaxops.ops.pow import pow

power = pow

__all__ = [
    "add",
    "clip",
    "elementwise",
    "explain",
    "export_checks",
    "fuse",
    "linspace",
    "maximum",
    "minimum",
    "pow",
    "power",
]

_runtime.register()
