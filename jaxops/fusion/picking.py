"""`take_along_axis` of one element a row, as a sum in which every other element is masked.

A kernel reads the whole row anyway, and the gradient is then a `where`, and no scatter.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.cuda.dtypes import FLOATS
from jaxops.fusion.flat import Equation

COST = 3


def axis_of(equation: Equation) -> int | None:
    """The axis that a gather picks along, if that is all that it does."""
    if equation.name != "gather":
        return None
    (array, indices), (result,) = equation.inputs, equation.outputs
    numbers, sizes = equation.eqn.params["dimension_numbers"], equation.eqn.params["slice_sizes"]
    if len(numbers.start_index_map) != 1 or set(sizes) != {1} or array.aval.dtype not in FLOATS:
        return None
    (axis,) = numbers.start_index_map
    paired = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    rows = [paired.get(other) for other in array.long_axes if other != axis]
    is_pick = axis in array.long_axes and rows == indices.long_axes
    return axis if is_pick and result.long_extents == indices.long_extents else None


def pick(eqn: Any, array: Array, indices: Array) -> Array:
    (axis,) = eqn.params["dimension_numbers"].start_index_map
    length, sharding = array.shape[axis], jax.typeof(array).sharding
    index = indices.reshape((*array.shape[:axis], 1, *array.shape[axis + 1 :]))
    index = index.astype("int32") if index.dtype.itemsize < 4 else index
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    index = index if fills else jnp.clip(index, 0, length - 1)

    placed = {"out_sharding": sharding} if any(sharding.spec.partitions) else {}
    chosen = lax.broadcasted_iota(index.dtype, array.shape, axis, **placed) == index
    picked = lax.expand_dims(lax.reduce_sum(jnp.where(chosen, array, 0), [axis]), [axis])
    if fills:
        picked = jnp.where((index >= 0) & (index < length), picked, eqn.params["fill_value"])
    return picked.reshape(eqn.outvars[0].aval.shape)
