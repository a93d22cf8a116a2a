"""clip."""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.ir import scalar
from jaxops.ir.graph import Op, Value
from jaxops.ir.types import INTEGERS, U2, U4, U32, Type
from jaxops.lowering.fusion import Implementation
from jaxops.ops import arguments, minmax, promotion
from jaxops.ops.operator import Operator
from jaxops.translate.operator import Function

AtBounds = Literal["zero", "pass", "split"]

CLIP = Operator("clip")

_AT_BOUNDS = get_args(AtBounds)
_ROLES = "x", "min", "max"
_HEADER = "ops/clip.cuh"
_NOBODY, _X, _MIN, _MAX = range(4)  # Who gets the cotangent, as in the header.


def clip(
    x: ArrayLike,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    at_bounds: AtBounds = "zero",
    implementation: Implementation = None,
) -> Array:
    """`minimum(maximum(x, min), max)`, so `max` wins where the bounds cross. NaN propagates.

    Args:
        min, max: Arrays or scalars, which get gradients too, or None for no bound. A Python integer
            saturates to the range of an integer result.
        at_bounds: What `x` gets of the cotangent where it equals a bound: "zero", as in Paddle 2
            and Caffe2; all of it ("pass"), as in PyTorch up to 2.13; or half ("split"), as in JAX.
        implementation: "cuda", "xla", or None for "cuda" on an NVIDIA GPU and "xla" elsewhere.
    """
    arguments.check_option("clip", "at_bounds", at_bounds, _AT_BOUNDS)
    # False stands in for a missing bound, since it promotes to any type.
    given = (x, False if min is None else min, False if max is None else max)
    x, low, high = arguments.screen("clip", given, implementation, _ROLES, saturate_from=1)
    low, high = None if min is None else low, None if max is None else high
    return _clip(x, low, high, at_bounds, implementation)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _clip(
    x: Array,
    low: Array | None,
    high: Array | None,
    at_bounds: AtBounds,
    implementation: Implementation,
) -> Array:
    operands = [each for each in (x, low, high) if each is not None]
    result = promotion.result_type("clip", operands)
    function = _function(tuple(map(Type.of, operands)), result, high is None, at_bounds)
    return CLIP(function, promotion.align("clip", operands), implementation)


@functools.cache
def _function(inputs: tuple[Type, ...], result: Type, from_below: bool, rule: AtBounds) -> Function:
    def prepare(x: Value, *bounds: Value) -> list[Value]:
        fit = scalar.saturate if result.dtype in INTEGERS else scalar.convert
        return [scalar.convert(x, result.dtype), *(fit(bound, result.dtype) for bound in bounds)]

    clipping = functools.partial(Function, inputs, result, prepare=prepare)
    if len(inputs) == 3 and rule == "split":
        return clipping(value=_VALUE, mask=_split_mask, gradients=_split_gradients)
    if len(inputs) == 3:
        return clipping(value=_VALUE, mask=_mask(rule == "pass"), gradients=_gradients)

    # With fewer bounds it is a maximum or a minimum, in which a tie goes to whichever is first.
    ties: minmax.Ties = "split" if rule == "split" else "first"
    order = -1 if rule == "zero" else 1
    return clipping(
        value=functools.partial(minmax.value, from_below),
        mask=lambda *xs: minmax.mask(from_below, ties, *xs[::order]),
        gradients=lambda g, bits: minmax.gradients(len(inputs), ties, g, bits)[::order],
    )


def _xla_value(x: Array, low: Array, high: Array) -> Array:
    return minmax.extreme_of_two(False, minmax.extreme_of_two(True, x, low), high)


_VALUE = Op(
    "clip",
    "clip::value({args})",
    _xla_value,
    _HEADER,
    cost=2,
    positive=(1,),
    decides=True,
    inexact=False,
)


@functools.cache
def _mask(passes: bool) -> functools.partial[Value]:
    def xla(x: Array, low: Array, high: Array) -> Array:
        raised = jnp.maximum(x, low)
        inside = (low <= x) & (x <= high) if passes else (low < x) & (x < high)
        outside = jnp.where(raised >= high, _MAX, jnp.where(raised < high, _MIN, _NOBODY))
        return jnp.where(inside, _X, outside).astype(U32)

    op = Op("", f"clip::mask<{passes:d}>({{args}})", xla, _HEADER, cost=7, decides=True)
    return functools.partial(op, dtype=U2)


@functools.cache
def _gradient(receiver: int) -> Op:
    def xla(g: Array, mask: Array) -> Array:
        return jnp.where(mask == receiver, g, 0)

    return Op("", f"clip::gradient<{receiver}>({{args}})", xla, _HEADER, cost=2, inexact=False)


def _gradients(g: Value, mask: Value) -> list[Value]:
    return [_gradient(receiver)(g, mask) for receiver in (_X, _MIN, _MAX)]


# "split" is a maximum and then a minimum that each split ties, with their masks side by side.
_JOIN = Op("", "{0} | {1} << 2", lambda first, second: first | second << 2)
_FIRST = Op("", "{0} & 3", lambda bits: bits & 3)
_SECOND = Op("", "{0} >> 2", lambda bits: bits >> 2)


def _split_mask(x: Value, low: Value, high: Value) -> Value:
    second = minmax.mask(False, "split", minmax.value(True, x, low), high)
    return _JOIN(minmax.mask(True, "split", x, low), second, dtype=U4)


def _split_gradients(g: Value, mask: Value) -> list[Value]:
    of_raised, of_high = minmax.gradients(2, "split", g, _SECOND(mask))
    return [*minmax.gradients(2, "split", of_raised, _FIRST(mask)), of_high]
