"""Equations that a kernel holds as simpler ones.

Until it is batched or differentiated, a region's jaxpr keeps them as they are, for `checkify` to
see, and for XLA if no kernel pays.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from jaxops.jaxpr import sources
from jaxops.translate.expansions import contraction, picking


def expansion_of(eqn: JaxprEqn) -> Callable[..., Array] | None:
    """A function of the equation and its operands."""
    if picking.is_pick(eqn):
        return picking.as_masked_sum
    if contraction.matrix_side(eqn) is not None:
        return contraction.as_sum
    return picking.as_largest_key if picking.is_place(eqn) else None


def for_kernel(eqn: JaxprEqn) -> Any:
    """For `flatten`: the jaxpr that takes its place, or None."""
    if (function := expansion_of(eqn)) is None:
        return None
    with sources.in_place_of(eqn), jax.enable_x64(True):  # The types are already settled.
        return jax.make_jaxpr(lambda *xs: function(eqn, *xs))(*(atom.aval for atom in eqn.invars))


def for_derivative(eqn: JaxprEqn) -> Any:
    """The same of those that have one."""
    return None if picking.is_place(eqn) else for_kernel(eqn)
