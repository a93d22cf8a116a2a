"""Runs elementwise equations on arrays of any shapes that broadcast, whatever their own were.

So one formula serves a single score, from which a kernel is made, all the scores, and a row.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxops.autodiff.jvp import linearised, replacing
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import F32, HALVES
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Flat, Var
from jaxops.lowering.space import Space, varying_alike
from jaxops.translate.operator import OperatorFusion
from jaxops.translate.primitives import Kind, Stores, rule_of

REARRANGING = Kind.RESHAPE | Kind.TRANSPOSE | Kind.REPETITION
_NOT_IDENTITIES = "stop_gradient", "sharding_constraint", "device_put"


def is_identity(eqn: JaxprEqn) -> bool:
    """Whether each element of its result is one of its operand's, with nothing more to it."""
    rule = rule_of(eqn)
    is_alias = rule.stores is Stores.ALIAS and eqn.primitive.name not in _NOT_IDENTITIES
    return len(eqn.invars) == 1 and (rule.kind in REARRANGING or is_alias)


def is_elementwise(eqn: JaxprEqn) -> bool:
    if len(eqn.outvars) != 1 or flat.needs_x64(eqn) or eqn.effects:
        return False
    if (body := compat.rule_body(eqn)) is None:
        return rule_of(eqn).kind is Kind.ELEMENTWISE
    return eqn.primitive.name == "custom_jvp_call" and _holds_only_elementwise(flat.flatten(body))


def _holds_only_elementwise(body: Flat) -> bool:
    def broadcasts_as_numpy(eqn: Any) -> bool:
        axes, rank = eqn.params.get("broadcast_dimensions"), eqn.outvars[0].aval.ndim
        if axes is None:
            return rule_of(eqn).kind not in REARRANGING
        return list(axes) == list(range(rank - len(axes), rank))

    eqns = (each.eqn for each in body.equations)
    return all(broadcasts_as_numpy(x) if is_identity(x) else is_elementwise(x) for x in eqns)


def is_literal(var: Var) -> bool:
    return var.value is not None and not var.aval.shape and not isinstance(var.value, jax.Array)


def is_zero(var: Var) -> bool:
    """Whether it is a literal 0, however it has been converted and broadcast."""
    while (maker := var.producer) and (
        is_identity(maker.eqn) or maker.eqn.primitive is lax.convert_element_type_p
    ):
        var = maker.inputs[0]
    return is_literal(var) and var.value == 0


def run(body: Flat, args: Sequence[Any], is_wide: bool = False) -> list[Any]:
    return body.run(args, functools.partial(bind, is_wide=is_wide))


def bind(eqn: JaxprEqn, args: Sequence[Any], is_wide: bool = False) -> list[Any]:
    """With `is_wide`, float32 takes the place of the 16-bit floats."""

    def held(dtype: Any) -> Any:
        return F32 if is_wide and dtype in HALVES else dtype

    types = (held(atom.aval.dtype) for atom in eqn.invars)  # type: ignore[attr-defined]
    xs = [_as(x, dtype) for x, dtype in zip(args, types, strict=True)]
    if is_identity(eqn):
        return xs
    if eqn.primitive is lax.convert_element_type_p:
        return [lax.convert_element_type(xs[0], held(eqn.params["new_dtype"]))]
    if any(x.shape for x in xs):
        xs = varying_alike(jnp.broadcast_arrays(*xs))
    if compat.rule_body(eqn) is not None:
        return [_with_rule(eqn, is_wide)(*xs)]
    if isinstance(fusion := eqn.params.get("fusion"), OperatorFusion):
        return _operator(fusion, xs)
    return [eqn.primitive.bind(*xs, **eqn.params)]


def _as(x: Any, dtype: Any) -> Any:
    if not isinstance(x, jax.Array):
        return np.asarray(x, dtype)
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def _operator(fusion: OperatorFusion, xs: Sequence[Array]) -> list[Array]:
    """XLA can merge a built-in one's definition with what lies around it."""
    implementation = fusion.implementation or (None if fusion.function.in_jax else "xla")
    space = Space.spanned_by(xs)
    return replace(fusion, space=space, packs=False, implementation=implementation).bind(xs)


def _with_rule(eqn: JaxprEqn, is_wide: bool) -> Any:
    body, avals = flat.flatten(compat.rule_body(eqn)), [atom.aval for atom in eqn.invars]

    def spread(y: Any, xs: Sequence[Any]) -> Array:
        return jnp.broadcast_to(y, jnp.shape(xs[0]))

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        both, moved = linearised(lambda *xs: flat.bind(eqn, xs), avals, moving)
        if not _holds_only_elementwise(both):
            raise UnsupportedError(f"the custom rule of {flat.label_of(eqn)} is not elementwise")
        y, *pushed = run(both, [*primals, *(tangents[i] for i in moving)], is_wide)
        zero = ad.zeros_like_aval(jax.typeof(y).to_tangent_aval())
        return spread(y, primals), spread(replacing([zero], moved, pushed)[0], primals)

    function = jax.custom_jvp(lambda *xs: spread(run(body, xs, is_wide)[0], xs))
    function.defjvp(rule, symbolic_zeros=True)
    return function
