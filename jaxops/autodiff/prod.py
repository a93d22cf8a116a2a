"""The derivative of `prod` as reductions. JAX's own is a tree of slices, which no kernel holds."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops.ir.domain import Axes
from jaxops.ir.types import F32, HALVES
from jaxops.jaxpr import flat, sources


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    """Float64 keeps JAX's rule, since no wider type holds a product that leaves its range."""
    if eqn.primitive is not lax.reduce_prod_p or jax.typeof(args[0]).dtype not in (*HALVES, F32):
        return flat.bind(eqn, args)
    with sources.in_place_of(eqn):
        return [_product(args[0], eqn.params["axes"])]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _product(x: Array, axes: Axes) -> Array:
    return lax.reduce_prod(x, axes)


@_product.defjvp
def _product_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (t,) = primals, tangents
    return lax.reduce_prod(x, axes), lax.reduce_sum(t * _others(x, axes), axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _others(x: Array, axes: Axes) -> Array:
    """For each element, the product of the others. Those that cannot be divided out are counted."""

    def is_among_others(is_such: Array) -> Array:
        own = is_such.astype("int32")
        return own.sum(axes, "int32", keepdims=True) > own

    with jax.enable_x64(True):
        is_zero, is_infinite, is_nan = x == 0, jnp.isinf(x), jnp.isnan(x)
        factors = jnp.where(is_zero | is_nan, 1, jnp.where(is_infinite, jnp.sign(x), x))
        wide = factors.astype("float64")
        others = (wide.prod(axes, keepdims=True) / wide).astype(F32)
        has_zero, has_infinity = is_among_others(is_zero), is_among_others(is_infinite)
        others = jnp.where(has_zero, 0, jnp.where(has_infinity, others * jnp.inf, others))
        is_lost = is_among_others(is_nan) | (has_zero & has_infinity)
        return jnp.where(is_lost, jnp.nan, others).astype(x.dtype)


@_others.defjvp
def _others_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Higher derivatives are JAX's."""
    gradient = jax.grad(lambda x: lax.reduce_prod(x, axes).sum())
    return jax.jvp(gradient, primals, tangents)
