"""pow and its derivatives of every order as JAX operations, computed in a wider type."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops.ir.types import BF16, F32, F64, FLOATS, HALVES, DType

Operands = tuple[Array, Array]


def value(dtype: DType, operands: Operands) -> Array:
    return _derivative(dtype, 0, 0, *operands)


def base_gradient(dtype: DType, g: Array, operands: Operands) -> Array:
    x, y = operands
    return _masked(g, y == 0) * _derivative(dtype, 1, 0, x, y)


def exponent_gradient(dtype: DType, g: Array, operands: Operands) -> Array:
    x, y = operands
    return _masked(g, (x == 0) & (y >= 0)) * _derivative(dtype, 0, 1, x, y)


def _masked(g: Array, where: Array) -> Array:
    """The derivative is 0 there already. A finite `g` stays, for the next derivative needs it."""
    return jnp.where(where & ~jnp.isfinite(g), 0, g)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _derivative(dtype: DType, m: int, n: int, x: Array, y: Array) -> Array:
    """`x ** y` differentiated `m` times in `x` and `n` in `y`: a factor times x ** (y - m)."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        wide = F32 if dtype in HALVES else F64
        base, exponent = jnp.asarray(x, wide), jnp.asarray(y).astype(wide)
        power = _magnitude(base, exponent - m)
        if y.dtype in FLOATS:
            whole = jnp.floor(exponent) == exponent
            odd = whole & jnp.isfinite(exponent) & ((jnp.abs(exponent) % 2 == 1) != m % 2)
        else:
            whole, odd = jnp.asarray(True), (y & 1) != m % 2
            if dtype == F64 and y.dtype.itemsize == 8:
                last = y & 4095
                left_out = (y - last).astype(wide) - exponent + last.astype(wide)
                power *= jnp.where(_is_normal(power), _magnitude(base, left_out), 1)

        if m or n:
            factor = _factor(m, n, base, exponent)
            product, vanishes = factor * power, power == 0
            if dtype in (BF16, F64):  # The wide type has no more range: go by the square root.
                root = _magnitude(base, (exponent - m) / 2)
                product = jnp.where(_is_normal(power), product, factor * root * root)
                vanishes &= (root == 0) | (base == 0) | jnp.isinf(base)
            vanishes = vanishes & ~jnp.isnan(factor) | (factor == 0)
            power = jnp.where(vanishes | (m == 0) & (base == 0) & (exponent >= 0), 0, product)

        # A logarithm makes a negative base NaN, and takes -0 for 0.
        negative = base < 0 if n else jnp.signbit(base)
        power = jnp.where(odd & negative, -power, power)
        unreal = ~whole & (base < 0) & jnp.isfinite(base)
        return jnp.where(unreal, jnp.nan, power).astype(x.dtype)


def _jvp(dtype: DType, m: int, n: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    terms = [
        _derivative(dtype, *order, *primals) * tangent
        for order, tangent in zip([(m + 1, n), (m, n + 1)], tangents, strict=True)
        if not isinstance(tangent, SymbolicZero) and tangent.dtype in FLOATS
    ]
    result = _derivative(dtype, m, n, *primals)
    return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)


_derivative.defjvp(_jvp, symbolic_zeros=True)


def _magnitude(x: Array, y: Array) -> Array:
    return jnp.where((jnp.abs(x) == 1) | (y == 0), 1, jnp.power(jnp.abs(x), y))


def _is_normal(x: Array) -> Array:
    return (x >= jnp.finfo(x.dtype).smallest_normal) & jnp.isfinite(x)


def _factor(m: int, n: int, x: Array, y: Array) -> Array:
    """By Leibniz's rule, a polynomial in log x whose coefficients are derivatives of the falling
    factorial y (y - 1) ... (y - m + 1). A zero coefficient drops its term, even if the log is not
    finite."""
    falling = np.polynomial.Polynomial.fromroots(range(m)) if m else np.polynomial.Polynomial([1])
    factor = jnp.zeros((), x.dtype)
    for j in range(n + 1):
        *lower, leading = (falling.deriv(j) * math.comb(n, j)).trim().coef.tolist()
        coefficient = functools.reduce(lambda total, c: total * y + c, reversed(lower), leading)
        factor = (jnp.where(factor == 0, 0, factor * jnp.log(x)) if j else factor) + coefficient
    return factor


def integer_value(x: Array, y: Array) -> Array:
    x, y = jnp.broadcast_arrays(x, y)
    unit = (x == 1) | (x == -1 if x.dtype.kind == "i" else False)
    reciprocal = jnp.where(unit, jnp.where(y & 1, x, 1), 0)

    def step(_: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    start = jnp.ones_like(x), x, y
    result, _, _ = lax.fori_loop(0, 8 * y.dtype.itemsize, step, start, unroll=True)
    return jnp.where(y < 0, reciprocal, result)
