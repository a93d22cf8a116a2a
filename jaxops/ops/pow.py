"""pow."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops.ir import power, scalar
from jaxops.ir.graph import Op, Value
from jaxops.ir.types import BOOL, FLOATS, INTEGERS, U8, DType, Type
from jaxops.lowering.fusion import Implementation
from jaxops.ops import arguments, pow_xla, promotion
from jaxops.ops.operator import Operator
from jaxops.translate.operator import Function

POW = Operator("pow")

# Python exponents that are compiled into the kernel, which then multiplies.
_SMALL = frozenset(range(5))


def pow(
    x: ArrayLike, y: ArrayLike, *, axis: int | None = None, implementation: Implementation = None
) -> Array:
    """`x ** y`, with C99's special cases for floats, and exact and wrapping for integers.

    The exponent is not rounded to a 16-bit base's type, and an integer exponent keeps its parity.
    A negative integer power is 0, except of 1 and -1.

    Args:
        axis: As in `add`.
        implementation: "cuda", "xla", or None for "cuda" on an NVIDIA GPU and "xla" elsewhere.
    """
    x, exponent = arguments.screen("pow", (x, y), implementation, ("x", "y"))
    constant = None
    if type(y) is int or type(y) is float:
        # An integer too wide for `jit` has become a float, which would lose its parity.
        wide = type(y) is int and type(exponent) is float
        constant = int(y) if wide or y in _SMALL else None
    return _pow(x, exponent, constant, arguments.check_axis("pow", axis), implementation)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _pow(
    x: Array, y: Array, constant: int | None, axis: int | None, implementation: Implementation
) -> Array:
    base, exponent = Type.of(x), Type.of(y)
    # Like jnp.power, this takes a float base with an integer exponent even under strict promotion.
    mixed = base.dtype in FLOATS and exponent.dtype in INTEGERS
    with jax.numpy_dtype_promotion("standard" if mixed else jax.numpy_dtype_promotion.value):
        result = promotion.result_type("pow", [x, y])
    operands = promotion.align_at("pow", x, y, axis)
    if constant is not None:
        return POW(_function((base,), result, constant), operands[:1], implementation)
    return POW(_function((base, exponent), result, None), operands, implementation)


@functools.cache
def _function(inputs: tuple[Type, ...], result: Type, constant: int | None) -> Function:
    dtype = result.dtype

    def prepare(x: Value, y: Value | None = None) -> list[Value]:
        if y is None:
            y = x.constant(*_constant(constant, dtype))
        elif y.dtype in FLOATS:
            y = scalar.widen(y, dtype)
        elif y.dtype == BOOL:
            y = scalar.convert(y, U8)
        return [scalar.convert(x, dtype), y]

    def value(x: Value, y: Value) -> Value:
        if dtype in INTEGERS:
            return _INTEGER_VALUE(x, y)
        return power.value(dtype, pow_xla.value, x, y)

    def gradients(g: Value, x: Value, y: Value) -> list[Value]:
        shared = power.analyse(dtype, x, y)
        of_x = _gradient("base", dtype, pow_xla.base_gradient)
        of_y = _gradient("exponent", dtype, pow_xla.exponent_gradient)
        return [of_x(g, shared), of_y(g, shared)][: len(inputs)]

    return Function(inputs, result, value=value, gradients=gradients, prepare=prepare)


def _constant(y: Any, result: DType) -> tuple[int, DType]:
    if y in _SMALL:
        return y, result
    # Beyond 64 bits every power is 0, 1 or infinite, and only the sign and the parity matter.
    limit = 2**63 - 2
    return y if abs(y) <= limit else (limit + y % 2) * (1 if y > 0 else -1), np.dtype("int64")


@functools.cache
def _gradient(operand: str, dtype: DType, xla: Any) -> Op:
    cuda = f"pow::{operand}_gradient({{args}}, fast)"
    return Op("", cuda, functools.partial(xla, dtype), power.HEADER, cost=12)


_INTEGER_VALUE = Op("pow", "pow::integer_value({args})", pow_xla.integer_value, power.HEADER, 30)
