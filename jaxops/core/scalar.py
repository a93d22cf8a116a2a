"""Scalar operations that belong to no one operator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.cuda.dtypes import BF16, F32, HALVES, DType, register, spell
from jaxops.cuda.program import Op, Value

ADD = Op("add", "plus({args})", jnp.add)
EQUAL = Op("eq", "{0} == {1}", jnp.equal)
AND_NOT = Op("", "{0} && !{1}", lambda a, b: a & ~b)
OR = Op("or", "decltype({0})({0} | {1})", jnp.bitwise_or)
WHERE = Op("where", "{0} ? {1} : {2}", jnp.where)


def divide(dtype: DType) -> Op:
    cuda = f"divide<{spell(dtype)}, Hasty>({{args}}, haste)"
    return Op("div", cuda, jnp.divide, cost=8, hasty=dtype == F32)


def convert(value: Value, dtype: DType) -> Value:
    """As XLA converts. A conversion to a 16-bit float rounds, though the register is wider."""
    if value.dtype == dtype:
        return value
    if dtype not in HALVES and register(value.dtype) == register(dtype):
        return value._replace(dtype=dtype)
    xla = functools.partial(_round if dtype in HALVES else _cast, dtype=dtype)
    return Op("convert", f"convert<{spell(dtype)}>({{0}})", xla, cost=2, positive=(0,))(
        value, dtype=dtype
    )


def widen(value: Value, dtype: DType) -> Value:
    """Moves a value into the register of `dtype`, without rounding it to 16 bits."""
    return convert(value, register(dtype))


def saturate(value: Value, dtype: DType) -> Value:
    """Converts to an integer type by clamping. Floats truncate, and NaN gives 0."""
    if value.dtype.kind not in "iu" or value.dtype == dtype:
        return convert(value, dtype)
    source, target = np.iinfo(value.dtype), np.iinfo(dtype)
    bounds = np.array([max(source.min, target.min), min(source.max, target.max)], value.dtype)
    op = Op("", f"saturate<{spell(dtype)}>({{0}})", lambda x: jnp.clip(x, *bounds).astype(dtype))
    return op(value, dtype=dtype)


def _cast(x: Array, dtype: DType) -> Array:
    return lax.convert_element_type(x, dtype)


def _round(x: Array, dtype: DType) -> Array:
    return _round_float32(_cast(x, F32), dtype)


# XLA may delete a conversion to 16 bits and back, but never a `reduce_precision`.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round_float32(x: Array, dtype: DType) -> Array:
    if dtype == BF16:
        return lax.reduce_precision(x, 8, 7)
    subnormal = jnp.round(x * 2.0**24) * 2.0**-24  # `reduce_precision` would flush these.
    return jnp.where(jnp.abs(x) < 2.0**-14, subnormal, lax.reduce_precision(x, 5, 10))


@_round_float32.defjvp
def _round_jvp(dtype: DType, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _round_float32(primals[0], dtype), tangents[0]
