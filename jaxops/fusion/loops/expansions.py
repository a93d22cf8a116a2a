"""What takes the place of an equation in a loop's body, before its axes are inferred."""

import functools
from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.extend.random import threefry_prng_impl as threefry

from jaxops.fusion.loops import equinox, unrolling
from jaxops.jaxpr import compat, flat, sources
from jaxops.lowering.space import varying_over
from jaxops.translate import limits
from jaxops.translate.small import keys

_UPDATES = {lax.scatter_add_p: lax.add, lax.scatter_sub_p: lax.sub}


def flatten(closed: Any) -> flat.Flat:
    return flat.flatten(closed, _body_of)


def _body_of(eqn: JaxprEqn) -> Any:
    """A `checkpoint` has nothing to add, since a loop's gradient works each step out again."""
    params = compat.inner_params(eqn)
    if compat.name_of(eqn) == "checkpoint" and not params.get("differentiated"):
        return compat.as_closed(params["jaxpr"])
    if eqn.primitive is lax.scan_p and _is_short(eqn) and not flat.needs_x64(eqn):
        return unrolling.as_straight_code(eqn)
    if params.get("branches_platforms") == (("mosaic",), None):  # As in `jnp.diag`.
        default = jaxpr_as_fun(params["branches"][-1])
        return jax.make_jaxpr(lambda _, *xs: default(*xs))(*(atom.aval for atom in eqn.invars))
    definitions = _of_random_numbers, _as_store, compat.definition_of, equinox.definition_of
    if function := next(filter(None, (each(eqn) for each in definitions)), None):
        with sources.in_place_of(eqn), flat.with_types_of(eqn):
            return jax.make_jaxpr(function)(*(atom.aval for atom in eqn.invars))
    return unrolling.straight_body(eqn)


def _is_short(scan: Any) -> bool:
    """Only as straight code can it be in the gradient's kernel, or scan or stack anything."""
    steps, body = scan.params["length"], scan.params["jaxpr"].jaxpr
    if not isinstance(steps, int) or not 0 < steps <= limits.STRAIGHT_STEPS:
        return False
    ends = unrolling.unstacked(scan, body.invars, body.outvars)
    has_streams = ends != (len(body.invars), len(body.outvars))
    return has_streams or steps * sum(1 for _ in flat.nested(scan)) <= limits.STRAIGHT_OPERATIONS


def _as_store(eqn: Any) -> Callable[..., Any] | None:
    """An update at one index is a read and a store, which a counter can follow."""
    if (combine := _UPDATES.get(eqn.primitive)) is None or eqn.invars[1].aval.ndim != 1:
        return None
    numbers, extents = eqn.params["dimension_numbers"], iter(eqn.invars[2].aval.shape)
    dropped, rank = numbers.inserted_window_dims, eqn.invars[0].aval.ndim
    sizes = [1 if axis in dropped else next(extents) for axis in range(rank)]
    options = {"mode": eqn.params["mode"], "unique_indices": True}

    def stored(array: Array, index: Array, update: Array) -> Array:
        old = lax.gather(array, index, lax.GatherDimensionNumbers(*numbers), sizes, **options)
        return lax.scatter(array, index, combine(old, update), numbers, **options)

    return stored


def _of_random_numbers(eqn: Any) -> Callable[..., Any] | None:
    """JAX's own definitions, so the bits are its own under any setting."""
    name, params = eqn.primitive.name, eqn.params
    if name == "iota_2x32_shape" and isinstance(size := prod(params["shape"]), int):
        return functools.partial(_counters, params["shape"]) if size <= 2**32 else None
    if keys.threefry_key() not in (
        getattr(x.aval, "dtype", 0) for x in (*eqn.invars, *eqn.outvars)
    ):
        return None
    definitions: dict[str, Callable[..., Array]] = {
        "random_seed": threefry.seed,
        "random_split": lambda key: threefry.split(key, params["shape"]),
        "random_fold_in": threefry.fold_in,
        "random_bits": lambda key: threefry.random_bits(key, params["bit_width"], params["shape"]),
        "random_clone": lambda key: key,
    }
    return functools.partial(_of_each_key, eqn, definitions[name]) if name in definitions else None


def _counters(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The high and the low word of each element's number."""
    return jnp.zeros(shape, "uint32"), lax.iota("uint32", prod(shape)).reshape(shape)


def _of_each_key(eqn: Any, function: Callable[..., Array], *args: Array) -> Array:
    args = tuple(jnp.broadcast_arrays(*args)) if len(args) > 1 else args
    for _ in args[0].shape:
        function = jax.vmap(function)
    words, like = function(*map(keys.as_words, args)), eqn.outvars[0].aval
    return keys.from_words(varying_over(words, like.manual_axis_type.varying), like)
