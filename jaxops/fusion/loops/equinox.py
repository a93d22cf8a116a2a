"""Equinox's loops, on which diffrax's solvers are built. Neither library is imported.

Under `vmap` such a loop goes on until the whole batch is done, and selects the old carries for each
element that is. So every element gets what it would alone, and may as well stop by itself.
"""

import functools
import re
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
_PASSING_ON = re.compile(r"/jax/_src/|/equinox/_unvmap\.py")


def is_its_loop(eqn: JaxprEqn) -> bool:
    test = eqn.params["cond_jaxpr"].eqns if eqn.primitive.name == "while" else ()
    marks = (x.params.get("msg", "") for x in test if x.primitive.name == "nonbatchable")
    return any("equinox.internal.while_loop" in each for each in marks)


def is_of_one_element(eqn: JaxprEqn) -> bool:
    """Whether it is such a reduction of the libraries' own, which only saves work. A user's may be
    meant to couple the elements."""
    traceback = eqn.source_info.traceback
    if eqn.primitive.name not in OVER_THE_BATCH or not traceback:
        return False
    files = (frame.file_name for frame in traceback.frames)
    caller = next((x for x in files if not _PASSING_ON.search(x)), "")
    return "/equinox/" in caller or "/diffrax/" in caller


def definition_of(eqn: JaxprEqn) -> Callable[..., Any] | None:
    is_marker = eqn.primitive.name in _MARKERS
    return functools.partial(eqn.primitive.impl, **eqn.params) if is_marker else None
