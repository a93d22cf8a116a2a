"""`take_along_axis` of one element a row, as a sum in which every other element is masked.

A kernel reads the whole row anyway, and the gradient is then a `where`, and no scatter. A
region's jaxpr keeps the gather itself, so that `checkify` sees its indices.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxops.ir.domain import Axes
from jaxops.ir.types import FLOATS, DType, register
from jaxops.jaxpr import sources
from jaxops.jaxpr.flat import Var


def bits_of(dtype: DType) -> DType:
    return np.dtype(f"u{register(dtype).itemsize}")


def _sum_of_bits(x: Array, *, axes: Axes) -> Array:
    with jax.enable_x64(True):
        wide = x.astype(register(x.dtype))
        return lax.reduce_sum(wide.view(bits_of(x.dtype)), axes).view(wide.dtype).astype(x.dtype)


def _batch(operands: Any, batch_axes: Any, *, axes: Axes) -> tuple[Array, int]:
    x = jnp.moveaxis(operands[0], batch_axes[0], 0)
    return LONE_SUM.bind(x, axes=tuple(axis + 1 for axis in axes)), 0


# The sum of terms of which all but one are +0. It adds their bits, since +0 plus -0 would be +0.
LONE_SUM = Primitive("reduce_lone_sum")
LONE_SUM.def_impl(_sum_of_bits)
LONE_SUM.def_abstract_eval(
    lambda x, *, axes: lax.reduce_sum_p.abstract_eval(x, axes=axes, out_sharding=None)[0]
)
ad.defjvp(LONE_SUM, lambda tangent, _, *, axes: lax.reduce_sum(tangent, axes))
batching.primitive_batchers[LONE_SUM] = _batch
mlir.register_lowering(LONE_SUM, mlir.lower_fun(_sum_of_bits, multiple_results=False))


def is_pick(eqn: Any) -> bool:
    """Whether it is a gather that does nothing but pick along one axis."""
    if eqn.primitive is not lax.gather_p:
        return False
    array, indices, result = (Var(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    if len(numbers.start_index_map) != 1 or set(sizes) != {1} or array.aval.dtype not in FLOATS:
        return False
    (axis,) = numbers.start_index_map
    paired = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    rows = [paired.get(other) for other in array.long_axes if other != axis]
    return (
        axis in array.long_axes
        and rows == indices.long_axes
        and result.long_extents == indices.long_extents
    )


def as_masked_sum(eqn: JaxprEqn) -> Any:
    """For `flatten`: the jaxpr that takes the place of such a gather, or None."""
    if not is_pick(eqn):
        return None
    with sources.in_place_of(eqn), jax.enable_x64(True):  # The types are already settled.
        return jax.make_jaxpr(lambda *xs: _pick(eqn, *xs))(*(atom.aval for atom in eqn.invars))


def _pick(eqn: Any, array: Array, indices: Array) -> Array:
    (axis,) = eqn.params["dimension_numbers"].start_index_map
    length, sharding = array.shape[axis], jax.typeof(array).sharding
    index = indices.reshape((*array.shape[:axis], 1, *array.shape[axis + 1 :]))
    index = index.astype("int32") if index.dtype.itemsize < 4 else index
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    index = index if fills else jnp.clip(index, 0, length - 1)

    placed = {"out_sharding": sharding} if any(sharding.spec.partitions) else {}
    chosen = lax.broadcasted_iota(index.dtype, array.shape, axis, **placed) == index
    picked = lax.expand_dims(LONE_SUM.bind(jnp.where(chosen, array, 0), axes=(axis,)), [axis])
    if fills:
        picked = jnp.where((index >= 0) & (index < length), picked, eqn.params["fill_value"])
    return picked.reshape(eqn.outvars[0].aval.shape)
