"""A short `scan` that JAX unrolls is straight code to XLA, and so it is to a region."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxops.jaxpr import flat, sources
from jaxops.translate import limits
from jaxops.translate.region import unfused_body


def is_unrolled(eqn: JaxprEqn) -> bool:
    """Whether JAX leaves no loop of it."""
    if eqn.primitive is not lax.scan_p or not isinstance(steps := eqn.params["length"], int):
        return False
    return 1 < steps <= (eqn.params["unroll"] or steps)


def straight_body(eqn: JaxprEqn) -> Any:
    """For `flatten`: the jaxpr that takes the place of a call or of such a scan, or None."""
    if not is_unrolled(eqn) or eqn.effects or flat.needs_x64(eqn):
        return unfused_body(eqn)
    if eqn.params["length"] * sum(1 for _ in flat.nested(eqn)) > limits.OPERATIONS:
        return None
    return as_straight_code(eqn)


def as_straight_code(eqn: JaxprEqn) -> Any:
    """The jaxpr of a scan's steps, or None if that would have other types."""
    with sources.in_place_of(eqn):
        closed = jax.make_jaxpr(lambda *xs: _steps(eqn, *xs))(*(x.aval for x in eqn.invars))
    return closed if closed.out_avals == [y.aval for y in eqn.outvars] else None


def unstacked(eqn: JaxprEqn, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[int, int]:
    """How many of a loop's operands, and of its results, have no axis of time that the body's lack.

    They come first, and each run ends with the carries.
    """

    def count(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    return count(eqn.invars, inputs), count(eqn.outvars, outputs)


def _steps(eqn: Any, *args: Array) -> list[Array]:
    body, direction = eqn.params["jaxpr"], -1 if eqn.params["reverse"] else 1
    end, count = unstacked(eqn, body.jaxpr.invars, body.jaxpr.outvars)
    carries, stacked = list(args[end - count : end]), []
    for t in range(eqn.params["length"])[::direction]:
        xs = (lax.index_in_dim(x, t, keepdims=False) for x in args[end:])
        results = jaxpr_as_fun(body)(*args[: end - count], *carries, *xs)
        carries = results[:count]
        stacked.append(results[count:])
    return [*carries, *map(jnp.stack, zip(*stacked[::direction], strict=True))]
