"""Scalar operations that belong to no one operator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.ir.graph import Constant, Load, Op, Reducer, Value
from jaxops.ir.indexing import Gather, Scatter
from jaxops.ir.types import BF16, F32, FLOAT8S, FLOATS, HALVES, DType, register, spell


def _keeping_axes(reduce: Any) -> Any:
    return lambda x, axes: lax.expand_dims(reduce(x, axes), axes)


def _extreme_across(extreme: Any, x: Array, names: Any) -> Array:
    """Collectives may drop a NaN, so they get integers in the same order, of which NaN wins."""
    if x.dtype not in FLOATS:
        return extreme(x, names)
    wide = x.astype(register(x.dtype))
    limits = np.iinfo(f"i{wide.itemsize}")

    def ordered(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    winner = limits.max if extreme is lax.pmax else limits.min
    keys = jnp.where(jnp.isnan(wide), winner, ordered(wide.view(limits.dtype)))
    return ordered(extreme(keys, names)).view(wide.dtype).astype(x.dtype)


def of_lax(name: str, cuda: str, cost: int = 1, **traits: Any) -> Op:
    """A JAX that lacks the function has no such primitive either."""
    return Op(name, cuda, lambda *xs: getattr(lax, name)(*xs), cost=cost, **traits)


DECIDING: dict[str, Any] = {"decides": True, "inexact": False}  # The traits of a step function.

# An added epsilon, or a floor, is how a program keeps a power's base above 0.
ADD = Op("add", "plus({args})", jnp.add, positive=(0, 1))
MAXIMUM = of_lax("max", "maximum({args})", positive=(0, 1), **DECIDING)
MINIMUM = of_lax("min", "minimum({args})", **DECIDING)
SUB = of_lax("sub", "minus({args})")
MUL = of_lax("mul", "times({args})", is_product=True)
NEG = of_lax("neg", "negate({0})", inexact=False)
ABS = of_lax("abs", "magnitude({0})", **DECIDING)
LESS = of_lax("lt", "{0} < {1}", **DECIDING)
EQUAL = Op("eq", "{0} == {1}", jnp.equal, decides=True)
AND_NOT = Op("", "{0} && !{1}", lambda a, b: a & ~b)
AND = Op("and", "decltype({0})({0} & {1})", lax.bitwise_and)
OR = Op("or", "decltype({0})({0} | {1})", jnp.bitwise_or)
FMA = Op("", "fma({args})", lambda a, b, c: lax.add(lax.mul(a, b), c))
WHERE = Op("where", "{0} ? {1} : {2}", jnp.where, inexact=False)

SUM = Reducer("sum", "Plus", _keeping_axes(lax.reduce_sum), lax.psum, ADD)
PRODUCT = Reducer(
    "prod",
    "Times",
    _keeping_axes(lax.reduce_prod),
    lambda x, names: lax.reduce_prod(lax.all_gather(x, names), [0]),
    MUL,
)
MAX, MIN = (
    Reducer(op.name, cuda, _keeping_axes(xla), functools.partial(_extreme_across, across), op)
    for op, cuda, xla, across in [
        (MAXIMUM, "Extreme<true>", lax.reduce_max, lax.pmax),
        (MINIMUM, "Extreme<false>", lax.reduce_min, lax.pmin),
    ]
)


@functools.cache
def divide(dtype: DType) -> Op:
    cuda = f"divide<{spell(dtype)}, Fast>({{args}}, fast)"
    approximate = divide(BF16) if dtype == F32 else None
    return Op("div", cuda, jnp.divide, cost=8, has_fast_path=dtype == F32, approximate=approximate)


@functools.cache
def exponential(dtype: DType) -> Op:
    approximate = exponential(BF16) if dtype == F32 else None
    return Op(
        "exp",
        f"exponential<{spell(dtype)}>({{0}})",
        lax.exp,
        cost=9,
        positive=True,
        approximate=approximate,
    )


@functools.cache
def conversion(dtype: DType, name: str = "convert") -> Op:
    function = _round if dtype in HALVES else _round_to_8_bits if dtype in FLOAT8S else _cast
    xla = functools.partial(function, dtype=dtype)
    cuda, decides = f"convert<{spell(dtype)}>({{0}})", dtype not in FLOATS
    return Op(name, cuda, xla, cost=2, positive=(0,), decides=decides, inexact=False)


@functools.cache
def bit_cast(dtype: DType, decides: bool = True) -> Op:
    xla = functools.partial(lax.bitcast_convert_type, new_dtype=dtype)
    cuda = f"bit_cast<{spell(dtype)}>({{0}})"
    return Op("bitcast" * decides, cuda, xla, cost=0, decides=decides, inexact=False)


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return FMA(a, b, c) if a.dtype in FLOATS else ADD(MUL(a, b), c)


def convert(value: Value, dtype: DType) -> Value:
    """As XLA converts. A conversion to a narrow float rounds, though the register is wider."""
    if value.dtype == dtype:
        return value
    if dtype not in (*HALVES, *FLOAT8S) and register(value.dtype) == register(dtype):
        return value._replace(dtype=dtype)
    return conversion(dtype)(value, dtype=dtype)


def rounded(value: Value) -> Value:
    """A 16-bit value as an array would hold it. Its register has more bits."""
    op, dtype = value.node.op, value.dtype
    is_stored = isinstance(op, Load | Constant | Gather | Scatter)
    if dtype not in HALVES or is_stored or is_rounding(op, dtype):
        return value
    return conversion(dtype, "")(value)


def is_rounding(op: object, dtype: DType) -> bool:
    return dtype in (*HALVES, *FLOAT8S) and op in (conversion(dtype), conversion(dtype, ""))


def widen(value: Value, dtype: DType) -> Value:
    """Moves a value into the register of `dtype`, without rounding it to 16 bits."""
    return convert(value, register(dtype))


def saturate(value: Value, dtype: DType) -> Value:
    """Converts to an integer type by clamping. Floats truncate, and NaN gives 0."""
    if value.dtype.kind not in "iu" or value.dtype == dtype:
        return convert(value, dtype)
    return _saturation(value.dtype, dtype)(value, dtype=dtype)


@functools.cache
def _saturation(before: DType, after: DType) -> Op:
    source, target = np.iinfo(before), np.iinfo(after)
    bounds = np.array([max(source.min, target.min), min(source.max, target.max)], before)
    return Op("", f"saturate<{spell(after)}>({{0}})", lambda x: jnp.clip(x, *bounds).astype(after))


def _cast(x: Array, dtype: DType) -> Array:
    return lax.convert_element_type(x, dtype)


def _round(x: Array, dtype: DType) -> Array:
    return _round_float32(_cast(x, F32), dtype)


def _round_to_8_bits(x: Array, dtype: DType) -> Array:
    """`reduce_precision` knows neither their subnormals nor a type with no infinity."""
    return _cast(lax.optimization_barrier(_cast(x, dtype)), F32)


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
