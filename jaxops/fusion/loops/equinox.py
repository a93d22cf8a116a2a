"""Equinox's loops, on which diffrax's solvers are built. Neither library is imported.

Under `vmap` such a loop goes on until the whole batch is done, and selects the old carries for each
element that is. So every element gets what it would alone, and may as well stop by itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

# These reduce a batch too. For one element they are plain reductions.
OVER_THE_BATCH: dict[str, Callable[..., Any]] = {
    "unvmap_any": jnp.any,
    "unvmap_all": jnp.all,
    "unvmap_max": jnp.max,
}
# These differ from JAX's own operations only in how they are transformed.
_MARKERS = "select_if_vmap", "maybe_set", "vprim", "nonbatchable"


def is_its_loop(eqn: JaxprEqn) -> bool:
    test = eqn.params["cond_jaxpr"].eqns if eqn.primitive.name == "while" else ()
    marks = (x.params.get("msg", "") for x in test if x.primitive.name == "nonbatchable")
    return any("equinox.internal.while_loop" in each for each in marks)


def definition_of(eqn: JaxprEqn) -> Callable[..., Any] | None:
    is_marker = eqn.primitive.name in _MARKERS
    return functools.partial(eqn.primitive.impl, **eqn.params) if is_marker else None
