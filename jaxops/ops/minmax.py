"""maximum and minimum."""

import functools
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.ir import scalar
from jaxops.ir.graph import Op, Value
from jaxops.ir.types import BOOL, FLOATS, U2, U4, U8, U32, Type, register
from jaxops.lowering.fusion import Implementation
from jaxops.ops import arguments, promotion
from jaxops.ops.operator import Operator
from jaxops.translate.operator import Function

Ties = Literal["all", "split", "first"]

MAXIMUM, MINIMUM = Operator("maximum"), Operator("minimum")
MOST_INPUTS = 128  # Their addresses, and their gradients', must fit a kernel's 4 KB of arguments.
MOST_MASKED = 8

_TIES = get_args(Ties)
_HEADER = "ops/minmax.cuh"


def maximum(*xs: ArrayLike, ties: Ties = "split", implementation: Implementation = None) -> Array:
    """The elementwise largest of 1 to 128 arrays, in one pass. NaN propagates, and +0 beats -0.

    Args:
        ties: What each input that equals the result gets: an equal share of the cotangent
            ("split"), as in JAX and PyTorch; all of it if it is the "first"; or "all" of it, as in
            Caffe2, where `maximum(x, x)` has derivative 2.
        implementation: "cuda", "xla", or None for "cuda" on an NVIDIA GPU and "xla" elsewhere.
    """
    return _maximum(ties, implementation, *_screen("maximum", xs, ties, implementation))


def minimum(*xs: ArrayLike, ties: Ties = "split", implementation: Implementation = None) -> Array:
    """The elementwise smallest of 1 to 128 arrays, in one pass. NaN propagates, and -0 beats +0.

    The arguments are those of `maximum`.
    """
    return _minimum(ties, implementation, *_screen("minimum", xs, ties, implementation))


def _screen(
    name: str, xs: Sequence[ArrayLike], ties: Ties, implementation: Implementation
) -> Sequence[ArrayLike]:
    if not 1 <= len(xs) <= MOST_INPUTS:
        raise ValueError(
            f"jaxops.{name}: takes 1 to {MOST_INPUTS} inputs, not {len(xs)}. "
            "For more, nest calls, or stack the inputs and reduce."
        )
    arguments.check_option(name, "ties", ties, _TIES)
    return arguments.screen(name, xs, implementation)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _maximum(ties: Ties, implementation: Implementation, *xs: Array) -> Array:
    return _apply(MAXIMUM, xs, ties, implementation)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _minimum(ties: Ties, implementation: Implementation, *xs: Array) -> Array:
    return _apply(MINIMUM, xs, ties, implementation)


def _apply(op: Operator, xs: Sequence[Array], ties: Ties, implementation: Implementation) -> Array:
    result = promotion.result_type(op.name, xs)
    function = _function(op is MAXIMUM, tuple(map(Type.of, xs)), result, ties)
    return op(function, promotion.align(op.name, xs), implementation)


@functools.cache
def _function(largest: bool, inputs: tuple[Type, ...], result: Type, ties: Ties) -> Function:
    extreme = functools.partial(value, largest)
    if len(inputs) > MOST_MASKED:
        unmasked = functools.partial(_gradients_from_inputs, largest, ties)
        return Function(inputs, result, value=extreme, gradients=unmasked)
    return Function(
        inputs,
        result,
        value=extreme,
        mask=functools.partial(mask, largest, ties),
        gradients=functools.partial(gradients, len(inputs), ties),
    )


def value(largest: bool, *xs: Value) -> Value:
    return _value(largest, len(xs))(*xs)


@functools.cache
def _value(largest: bool, count: int) -> Op:
    def xla(*xs: Array) -> Array:
        return functools.reduce(functools.partial(extreme_of_two, largest), xs)

    cuda = f"minmax::value<{largest:d}>({{args}})"
    name, positive = ("maximum", tuple(range(count))) if largest else ("minimum", ())
    return Op(name, cuda, xla, _HEADER, count, positive=positive, decides=True, inexact=False)


def extreme_of_two(largest: bool, a: Array, b: Array) -> Array:
    extreme = (jnp.maximum if largest else jnp.minimum)(a, b)
    if a.dtype not in FLOATS:
        return extreme
    # XLA does not promise to order the zeros.
    return jnp.where(a == b, jnp.where(jnp.signbit(a) == largest, b, a), extreme)


def mask(largest: bool, ties: Ties, *xs: Value) -> Value:
    return _mask(largest, ties, len(xs))(
        *xs, dtype=U2 if len(xs) <= 2 else U4 if len(xs) <= 4 else U8
    )


@functools.cache
def _mask(largest: bool, ties: Ties, count: int) -> Op:
    def xla(*xs: Array) -> Array:
        result = functools.reduce(jnp.maximum if largest else jnp.minimum, xs)
        bits = sum((x == result).astype(U32) << i for i, x in enumerate(xs))
        return jnp.asarray(bits & -bits if ties == "first" else bits)

    cuda = f"minmax::mask<{largest:d}, {ties == 'first':d}>({{args}})"
    return Op("", cuda, xla, _HEADER, cost=2 * count, decides=True)


def gradients(count: int, ties: Ties, g: Value, bits: Value) -> list[Value]:
    return [_gradient(i, count if ties == "split" else 1)(g, bits) for i in range(count)]


@functools.cache
def _gradient(i: int, sharers: int) -> Op:
    def xla(g: Array, bits: Array) -> Array:
        share = g / lax.population_count(bits).clip(1).astype(g.dtype) if sharers > 1 else g
        return jnp.where(bits >> i & 1, share, 0)

    return Op("", f"minmax::gradient<{i}, {sharers}>({{args}})", xla, _HEADER, cost=2)


def _gradients_from_inputs(largest: bool, ties: Ties, g: Value, *xs: Value) -> list[Value]:
    result, wide = value(largest, *xs), register(g.dtype)
    winners = [scalar.EQUAL(x, result, dtype=BOOL) for x in xs]
    if ties == "split":
        count = functools.reduce(scalar.ADD, (scalar.convert(each, wide) for each in winners))
        g = scalar.divide(wide)(g, count)
    elif ties == "first":
        taken = winners[0]
        for i, equal in enumerate(winners[1:], 1):
            winners[i], taken = scalar.AND_NOT(equal, taken), scalar.OR(taken, equal)
    return [scalar.WHERE(each, g, g.constant(0), dtype=g.dtype) for each in winners]
