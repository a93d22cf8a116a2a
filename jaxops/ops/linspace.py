"""linspace."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops.ir import scalar
from jaxops.ir.graph import Op, Value
from jaxops.ir.types import F32, F64, FLOATS, INTEGERS, U32, U64, DType, Type, register
from jaxops.lowering.fusion import Implementation
from jaxops.lowering.space import Space
from jaxops.ops import arguments, promotion
from jaxops.ops.operator import Operator
from jaxops.translate.operator import Function

LINSPACE = Operator("linspace")

MOST_POINTS = 2**59  # XLA counts an array's bytes in 63 bits.

_ROLES = "start", "stop"
_HEADER = "ops/linspace.cuh"


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    *,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    implementation: Implementation = None,
) -> Any:
    """`num` evenly spaced points between each pair of ends, along a new axis.

    Float points are computed in float64 from the nearer end: the ends are exact, and no point
    steps backwards. Integer points are exact, and truncated toward zero.

    Args:
        start, stop: Scalars or arrays, which get gradients. They are converted to `dtype` first.
            For an integer `dtype`, a Python or NumPy end must fit it, and a JAX array saturates.
        num: A concrete integer of at least 1.
        endpoint: If false, the points are the first `num` of `num + 1`.
        retstep: If true, it returns the points and the distance between neighbours, as a float.
        dtype: By default the ends' type, or a float if they are integers.
        axis: Where in the result the new axis is.
        implementation: "cuda", "xla", or None for "cuda" on an NVIDIA GPU and "xla" elsewhere.
    """
    if dtype is not None:
        dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
        promotion.check_type("linspace", "the dtype", dtype)
    given = start, stop
    if dtype is not None and dtype in INTEGERS:
        start, stop = _integer_end("start", start, dtype), _integer_end("stop", stop, dtype)
    else:
        start, stop = _float_end(start), _float_end(stop)
    start, stop = arguments.screen("linspace", (start, stop), implementation, _ROLES)
    if type(num) is not int or not 1 <= num <= MOST_POINTS:
        num = _count(num)
    endpoint = arguments.check_flag("linspace", "endpoint", endpoint)
    axis = arguments.check_axis("linspace", axis) or 0
    points = _linspace(start, stop, num, endpoint, dtype, axis, implementation)
    if not arguments.check_flag("linspace", "retstep", retstep):
        return points
    ends = arguments.screen_for_floats("linspace", given, None)
    return points, _step(*ends, num - endpoint, points.dtype)


def _count(num: Any) -> Any:
    if jax.export.is_symbolic_dim(num):
        return num
    array = None if isinstance(num, jax.core.Tracer) else np.asarray(num)
    if array is None or array.size != 1 or type(array.item()) is not int:
        remedy = "Under jit, make it a static argument"
        if array is not None:
            remedy = "It is the number of points, and not the step: write int(...)"
        raise TypeError(f"jaxops.linspace: num must be a concrete integer, not {num!r}. {remedy}.")
    if not 1 <= array.item() <= MOST_POINTS:
        raise ValueError(
            f"jaxops.linspace: num, the number of points, must be at least 1 and at most 2**59, "
            f"not {num}."
        )
    return array.item()


def _float_end(end: Any) -> Any:
    return arguments.as_float(end) if type(end) is int and not 0 <= end < 128 else end


def _integer_end(role: str, end: Any, dtype: DType) -> Any:
    """Converts an end that is on the host, where no bit of it has been lost yet."""
    end = arguments.as_operand("linspace", role, end)
    if isinstance(end, jax.Array) or np.iscomplexobj(end):
        return end
    limits, array = np.iinfo(dtype), np.asarray(end)
    for value in (np.min(array), np.max(array)) if array.size else ():
        whole = isinstance(value, int | np.integer) or math.isfinite(value)
        if not whole or not limits.min <= int(value) <= limits.max:
            raise ValueError(
                f"jaxops.linspace: {role}={value} does not fit {dtype}, which holds "
                f"{limits.min} to {limits.max}. Choose a wider dtype."
            )
    return array.astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _linspace(
    start: Array,
    stop: Array,
    num: int,
    endpoint: bool,
    dtype: DType | None,
    axis: int,
    implementation: Implementation,
) -> Array:
    promotion.check_operand_types("linspace", [start, stop])
    if dtype is None:
        dtype = promotion.float_type("linspace", [start, stop])

    ends = promotion.align("linspace", [start, stop])
    if not -(rank := ends[0].ndim + 1) <= axis < rank:
        raise ValueError(
            f"jaxops.linspace: axis={axis} is not from {-rank} to {rank - 1}. The result has one "
            "axis more than start and stop."
        )
    axis %= rank
    space = Space.spanned_by(ends).insert(axis, num)
    operands = [lax.reshape(end, (*end.shape[:axis], 1, *end.shape[axis:])) for end in ends]
    # As an operand, the count needs no kernel of its own. With x64 off, a 64-bit one cannot be.
    intervals = jax.core.max_dim(num - endpoint, 1)
    huge = isinstance(intervals, int) and intervals >= 2**31
    if not huge:
        operands.append(jnp.full((1,) * len(space.shape), intervals, U32))
    function = _function(tuple(map(Type.of, operands)), dtype, intervals if huge else None)
    return LINSPACE(function, operands, implementation, space, axis)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _step(start: Array, stop: Array, intervals: int, dtype: DType) -> Array:
    if dtype in INTEGERS:
        dtype = promotion.float_for(dtype)
    wide = register(dtype)
    start, stop = (end.astype(wide) for end in promotion.align("linspace", [start, stop]))
    count = jnp.array(float(intervals) if isinstance(intervals, int) else intervals).astype(wide)
    span = stop - start
    step = jnp.where(jnp.isinf(span), stop / count - start / count, span / count)
    return jnp.where(count == 0, jnp.nan, step).astype(dtype)


@functools.cache
def _function(inputs: tuple[Type, ...], dtype: DType, intervals: int | None) -> Function:
    def prepare(start: Value, stop: Value, *counts: Value) -> list[Value]:
        n, i = counts if intervals is None else (start.constant(intervals, U64), *counts)
        fit = scalar.saturate if dtype in INTEGERS else scalar.convert
        return [fit(start, dtype), fit(stop, dtype), i, n]

    def gradients(g: Value, start: Value, stop: Value, i: Value, n: Value) -> list[Value | None]:
        return [_gradient(False)(g, i, n), _gradient(True)(g, i, n), None][: len(inputs)]

    count = U32 if intervals is None else U64
    return Function(inputs, Type(dtype), _value(dtype), gradients, prepare=prepare, position=count)


# These take the same steps as the header, which gives the reasons.
def _float_point(start: Array, stop: Array, i: Array, n: Array) -> Array:
    a, b, unit = start.astype(F64), stop.astype(F64), jnp.ones((), F64)
    if start.dtype == F64:
        size = jnp.maximum(jnp.abs(a), jnp.abs(b))
        unit = jnp.where(size > 2.0**1000, 4, jnp.where(size < 2.0**-900, 2.0**-200, unit))
        a, b = a / unit, b / unit
    early = i < n - i
    steps = jnp.where(early, i, n - i)
    step = (b - a) / n.astype(F64)
    point = jnp.where(early, a, b) + steps.astype(F64) * jnp.where(early, step, -step)
    point = (jnp.where(i == n - i, (a + b) / 2, point) * unit).astype(start.dtype)
    point = jnp.where(jnp.isfinite(start) & jnp.isfinite(stop), point, start + stop)
    return jnp.where(steps == 0, jnp.where(early, start, stop), point)


def _integer_point(start: Array, stop: Array, i: Array, n: Array) -> Array:
    rising = start <= stop
    a, b, i, n = (x.astype(U64) for x in (start, stop, i, n))
    span = jnp.where(rising, b - a, a - b)
    spare = span % n
    carried = (i.astype(F64) * (spare.astype(F64) / n.astype(F64)) + 0.5).astype(U64)
    rest = spare * i - carried * n
    whole = span // n * i + carried - (rest >= n)
    point = jnp.where(rising, a + whole, a - whole).astype(start.dtype)
    return jnp.where(rest == 0, point, jnp.where(rising, point + (point < 0), point - (point > 0)))


def _point(start: Array, stop: Array, i: Array, n: Array) -> Array:
    return (_float_point if start.dtype in FLOATS else _integer_point)(start, stop, i, n)


def _value(dtype: DType) -> Op:
    has_fast_path = register(dtype) == F32
    cuda = "linspace::value<Fast>({args}, fast)"
    return Op(
        "linspace",
        cuda,
        _point,
        _HEADER,
        cost=8 if has_fast_path else 25,
        has_fast_path=has_fast_path,
    )


@functools.cache
def _gradient(of_stop: bool) -> Op:
    def xla(g: Array, i: Array, n: Array) -> Array:
        return g * ((i if of_stop else n - i).astype(F64) / n.astype(F64)).astype(g.dtype)

    return Op("", f"linspace::gradient<{of_stop:d}>({{args}})", xla, _HEADER, cost=5)
