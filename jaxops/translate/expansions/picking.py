"""One element of each row, or its place, as a plain reduction.

`take_along_axis` and `x[..., k]` become a sum in which every other element is masked. A kernel
reads the whole row anyway, and the gradient is then a `where`, and no scatter. `argmax` becomes the
maximum of keys.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops.ir.domain import Axes
from jaxops.ir.types import FLOAT8S, FLOATS, DType, register
from jaxops.jaxpr.flat import Var
from jaxops.translate import limits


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
    """Whether it does nothing but pick along one axis. A slice of a short one is unrolled."""
    if eqn.primitive is lax.slice_p:
        array, result = (Var(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
        *rows, length = array.long_extents or (1,)
        is_last = array.long_axes[:-1] == result.long_axes and tuple(rows) == result.long_extents
        is_long = isinstance(length, int) and length > limits.UNROLLED
        return is_last and is_long and array.aval.dtype in FLOATS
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
    partners = [paired.get(other) for other in array.long_axes if other != axis]
    return (
        axis in array.long_axes
        and partners == indices.long_axes
        and result.long_extents == indices.long_extents
    )


def is_place(eqn: Any) -> bool:
    """Whether it is an `argmax` or an `argmin` whose value and index each fit 32 bits."""
    if eqn.primitive not in (lax.argmax_p, lax.argmin_p):
        return False
    array = eqn.invars[0].aval
    length = array.shape[eqn.params["axes"][0]]
    is_narrow = array.dtype.itemsize <= 4 and array.dtype not in FLOAT8S
    return is_narrow and isinstance(length, int) and length < 2**32


def _counting(array: Array, axis: int, dtype: Any) -> Array:
    sharding = jax.typeof(array).sharding
    placed = {"out_sharding": sharding} if any(sharding.spec.partitions) else {}
    return lax.broadcasted_iota(dtype, array.shape, axis, **placed)


def as_masked_sum(eqn: Any, array: Array, indices: Array | None = None) -> Array:
    def at(index: Any, axis: int) -> Array:
        chosen = _counting(array, axis, index.dtype) == index
        return lax.expand_dims(LONE_SUM.bind(jnp.where(chosen, array, 0), axes=(axis,)), [axis])

    if indices is None:
        axis = Var(jax.typeof(array)).long_axes[-1]
        counter = np.int32 if array.shape[axis] < 2**31 else np.int64
        return at(counter(eqn.params["start_indices"][axis]), axis)

    (axis,) = eqn.params["dimension_numbers"].start_index_map
    length = array.shape[axis]
    index = indices.reshape((*array.shape[:axis], 1, *array.shape[axis + 1 :]))
    index = index.astype("int32") if index.dtype.itemsize < 4 else index
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        is_inside = (index >= 0) & (index < length)
        picked = jnp.where(is_inside, at(index, axis), eqn.params["fill_value"])
    else:
        picked = at(jnp.clip(index, 0, length - 1), axis)
    return picked.reshape(eqn.outvars[0].aval.shape)


def as_largest_key(eqn: Any, array: Array) -> Array:
    """A key's upper half orders the values, with NaN first. Its lower half prefers the earliest."""
    sign, (axis,) = np.uint32(2**31), eqn.params["axes"]
    if array.dtype in FLOATS:
        bits = jnp.where(array == 0, 0, array).astype("float32").view("uint32")  # -0 is 0.
        rank = jnp.where(bits >= sign, ~bits, bits | sign)
    else:
        rank = array.astype("uint32") ^ (sign * (array.dtype.kind == "i"))
    rank = rank if eqn.primitive is lax.argmax_p else ~rank
    rank = jnp.where(array != array, ~np.uint32(0), rank)
    keys = rank.astype("uint64") << 32 | (~_counting(array, axis, "uint32")).astype("uint64")
    return (~keys.max(axis).astype("uint32")).astype(eqn.params["index_dtype"])
