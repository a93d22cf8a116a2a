"""The elementwise primitives that take more than a line in the table: each as a graph's nodes."""

import functools
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

from jaxops.ir import scalar
from jaxops.ir.graph import Op, UnsupportedError, Value
from jaxops.ir.scalar import DECIDING, of_lax
from jaxops.ir.types import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    FLOAT8S,
    INTEGERS,
    U32,
    DType,
    register,
    spell,
)

BITS = "kernels/bits.cuh"


def multiply(a: Value, b: Value) -> Value:
    """XLA makes a `where` of a product with booleans that are not broadcast. So 0 * inf is 0."""
    for x, factor in (a, b), (b, a):
        is_cast = factor.node.op is scalar.conversion(factor.dtype)
        if is_cast and factor.args[0].dtype == BOOL and not x.dims & ~factor.dims:
            return scalar.WHERE(factor.args[0], x, x.constant(0), dtype=x.dtype)
    return scalar.MUL(a, b)


def convert(x: Value, new_dtype: DType) -> Value:
    """A float16 that has overflowed stays infinite in a wider type."""
    if new_dtype in FLOAT8S and x.dtype not in (BF16, F16, F32):  # They would be rounded twice.
        raise UnsupportedError(f"no kernel has a cast from {x.dtype} to float8")
    is_widened = x.dtype == F16 and new_dtype in (BF16, F32, F64)
    return scalar.convert(scalar.rounded(x) if is_widened else x, new_dtype)


def bit_cast(x: Value, new_dtype: DType) -> Value:
    """A register would not keep the bits of a float16 NaN, nor a store those of any narrow one."""
    is_whole = x.dtype.itemsize >= 4 or {x.dtype, new_dtype} <= {*INTEGERS}
    if x.dtype.itemsize == new_dtype.itemsize and is_whole:
        return scalar.bit_cast(new_dtype)(x, dtype=new_dtype)
    if x.dtype != BF16 or new_dtype not in INTEGERS or new_dtype.itemsize != 2:
        raise UnsupportedError(f"no kernel has a bit cast from {x.dtype} to {new_dtype}")
    bits = scalar.bit_cast(U32)(x, dtype=U32)
    return scalar.convert(SHIFTS["shift_right_logical"](bits, bits.constant(16)), new_dtype)


def _in_own_type(function: Callable[..., Array], dtype: DType, *xs: Array) -> Array:
    return function(*(jnp.asarray(x).astype(dtype) for x in xs)).astype(register(dtype))


def next_after(dtype: DType) -> Op:
    cuda, xla = f"next_after<{spell(dtype)}>({{args}})", partial(_in_own_type, lax.nextafter, dtype)
    return Op("nextafter", cuda, xla, BITS, 8, **DECIDING)


@functools.cache
def precision(dtype: DType, exponent: int, mantissa: int) -> Op:
    cuda = f"reduce_precision<{spell(dtype)}, {exponent}, {mantissa}>({{0}})"
    xla = partial(_in_own_type, lambda x: lax.reduce_precision(x, exponent, mantissa), dtype)
    return Op("reduce_precision", cuda, xla, BITS, 8, **DECIDING)


def in_total_order(primitive: Primitive, operator: str) -> Op:
    cuda = f"total_order({{0}}) {operator} total_order({{1}})"
    return Op(primitive.name, cuda, primitive.bind, BITS, 5, **DECIDING)


def select(which: Value, chosen: Value, *others: Value) -> Value:
    for k, case in enumerate(others, start=1):
        is_taken = which if which.dtype == BOOL else AT_LEAST(which, which.constant(k), dtype=BOOL)
        chosen = scalar.WHERE(is_taken, case, chosen, dtype=case.dtype)
    return chosen


def integer_pow(x: Value, y: int) -> Value:
    if y < 0:
        return scalar.divide(x.dtype)(x.constant(1), integer_pow(x, -y))
    if y < 2:
        return x if y else x.constant(1)
    square = SQUARE(integer_pow(x, y // 2))
    return scalar.MUL(square, x) if y % 2 else square


def polynomial(x: Value, *coefficients: Value) -> Value:
    return functools.reduce(lambda y, c: scalar.ADD(scalar.MUL(y, x), c), reversed(coefficients))


def lax_pow(accuracy: DType, operands: tuple[Array, Array]) -> Array:
    return lax.pow(*operands)


def approximable(name: str, cuda: str, cost: int, dtype: DType, **traits: bool) -> Op:
    approximate = approximable(name, cuda, cost, BF16, **traits) if dtype == F32 else None
    return of_lax(name, f"{cuda}<{spell(dtype)}>({{0}})", cost, approximate=approximate, **traits)


def logarithm(dtype: DType) -> Op:
    cuda = f"logarithm<{spell(dtype)}, Fast>({{0}}, fast)"
    return of_lax("log", cuda, 16, has_fast_path=dtype == F32)


SQUARE = of_lax("square", "times({0}, {0})", is_product=True)
AT_LEAST = of_lax("ge", "{0} >= {1}", **DECIDING)
SHIFTS = {
    name: of_lax(name, name + "({args})", 2, **DECIDING)
    for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")
}
ROUNDINGS = {
    method: Op("round", cuda, partial(lax.round, rounding_method=method), cost=2, **DECIDING)
    for method, cuda in {
        lax.RoundingMethod.TO_NEAREST_EVEN: "rint({0})",
        lax.RoundingMethod.AWAY_FROM_ZERO: "round({0})",
    }.items()
}
