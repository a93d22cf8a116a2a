"""add."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.ir.graph import Op
from jaxops.ir.types import Type
from jaxops.lowering.fusion import Implementation
from jaxops.ops import arguments, promotion
from jaxops.ops.operator import Operator
from jaxops.translate.operator import Function

ADD = Operator("add")

_VALUE = Op("add", "add::value({args})", jnp.add, "ops/add.cuh", positive=(0, 1))


def add(
    x: ArrayLike, y: ArrayLike, *, axis: int | None = None, implementation: Implementation = None
) -> Array:
    """`x + y`. Integers wrap, and a broadcast operand's gradient is summed in at least float32.

    Args:
        axis: None or -1 broadcasts as NumPy does. Otherwise the operand of lower rank (`y` if the
            ranks are equal) loses its trailing dimensions of size 1, and is laid against the other
            from this dimension on.
        implementation: "cuda", "xla", or None for "cuda" on an NVIDIA GPU and "xla" elsewhere.
    """
    x, y = arguments.screen("add", (x, y), implementation, ("x", "y"))
    return _add(x, y, arguments.check_axis("add", axis), implementation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _add(x: Array, y: Array, axis: int | None, implementation: Implementation) -> Array:
    function = _function(Type.of(x), Type.of(y), promotion.result_type("add", [x, y]))
    return ADD(function, promotion.align_at("add", x, y, axis), implementation)


@functools.cache
def _function(x: Type, y: Type, result: Type) -> Function:
    return Function([x, y], result, value=_VALUE, gradients=lambda g, x, y: (g, g))
