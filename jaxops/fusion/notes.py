"""Notes for `explain`, as equations that do nothing. They outlive `jit`'s cache of a trace."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from jaxops.ir.domain import is_large
from jaxops.jaxpr import flat, sources
from jaxops.jaxpr.flat import Equation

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
    eqns = [each.eqn for each in equations]
    _note(eqns, [x for x in _arrays(eqns) if is_large(x.shape)], reason)


def of_loop(eqn: JaxprEqn, reason: str) -> None:
    """Its steps are slow at any size."""
    _note([eqn], [x for x in _arrays([eqn]) if not jax.export.is_symbolic_dim(x.size)], reason)


def of_loops_in(eqn: JaxprEqn, reason: str) -> None:
    for loop in filter(flat.is_loop, flat.nested(eqn)):
        of_loop(loop, reason)


def repeat(jaxpr: Any) -> None:
    """Makes those of a jaxpr again, since that is dropped."""
    for eqn in (inner for outer in jaxpr.eqns for inner in flat.nested(outer)):
        if eqn.primitive is LEFT_TO_XLA:
            flat.bind(eqn, [])


def _arrays(eqns: Sequence[JaxprEqn]) -> list[ShapedArray]:
    avals = (atom.aval for eqn in eqns for atom in (*eqn.invars, *eqn.outvars))
    return [aval for aval in avals if isinstance(aval, ShapedArray)]


def _note(eqns: Sequence[JaxprEqn], arrays: Sequence[ShapedArray], reason: str) -> None:
    if largest := max(arrays, key=lambda x: prod(x.shape), default=None):
        values = tuple(map(flat.label_of, eqns)), largest.dtype, largest.shape, reason
        with sources.in_place_of(eqns[0]):
            LEFT_TO_XLA.bind(**dict(zip(FIELDS, values, strict=True)))
