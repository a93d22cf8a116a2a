"""Notes for `explain`, as equations that do nothing. They outlive `jit`'s cache of a trace."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops.fusion import sources
from jaxops.fusion.flat import Equation
from jaxops.fusion.region_pass import is_large

LEFT_TO_XLA = Primitive("jaxops_left_to_xla")
LEFT_TO_XLA.multiple_results = True
FIELDS = "operations", "dtype", "shape", "reason"


def _nothing(*_: Any, **__: Any) -> list[Any]:
    return []


LEFT_TO_XLA.def_impl(_nothing)
LEFT_TO_XLA.def_abstract_eval(_nothing)
mlir.register_lowering(LEFT_TO_XLA, _nothing)


def of_equations(equations: Sequence[Equation], reason: str) -> None:
    """Notes why they are left to XLA, if one has a large array."""
    _note(equations, [x for x in _arrays(equations) if is_large(x.shape)], reason)


def of_loop(equation: Equation, reason: str) -> None:
    """Its steps are slow at any size."""
    arrays = _arrays([equation])
    _note([equation], [x for x in arrays if not jax.export.is_symbolic_dim(x.size)], reason)


def _arrays(equations: Sequence[Equation]) -> list[ShapedArray]:
    avals = (var.aval for each in equations for var in (*each.inputs, *each.outputs))
    return [aval for aval in avals if isinstance(aval, ShapedArray)]


def _note(equations: Sequence[Equation], arrays: Sequence[ShapedArray], reason: str) -> None:
    if largest := max(arrays, key=lambda x: prod(x.shape), default=None):
        values = tuple(each.label for each in equations), largest.dtype, largest.shape, reason
        with sources.in_place_of(equations[0].eqn):
            LEFT_TO_XLA.bind(**dict(zip(FIELDS, values, strict=True)))
