"""The result's type and shape: promotion, broadcasting and `axis`. These run while tracing."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.ir.domain import Shape
from jaxops.ir.types import BOOL, F32, F64, FLOATS, INTEGERS, DType, Type


def check_type(name: str, role: str, dtype: DType, also: tuple[DType, ...] = ()) -> None:
    if dtype not in (*FLOATS, *INTEGERS, *also):
        raise TypeError(
            f"jaxops.{name}: {role} {dtype} is not supported. Convert with .astype to float16, "
            "bfloat16, float32, float64 or an integer type of 8 to 64 bits."
        )


def check_operand_types(name: str, operands: Sequence[Array]) -> None:
    for x in operands:
        check_type(name, "an operand of type", Type.of(x).dtype, also=(BOOL,))


def result_type(name: str, operands: Sequence[Array]) -> Type:
    check_operand_types(name, operands)
    result = Type(*jax.dtypes.result_type(*operands, return_weak_type_flag=True))
    check_type(name, "the result type", result.dtype)
    return result


def float_type(name: str, operands: Sequence[Array]) -> DType:
    check_operand_types(name, operands)
    dtype = jnp.result_type(*operands)
    return dtype if dtype in FLOATS else float_for(dtype)


def as_in_hypot(name: str, operands: Sequence[Array]) -> Type:
    """Whether the type is weak depends on JAX's version, and on which operands are scalars."""

    def hypot(first: Array, *rest: Array) -> Array:
        return jnp.hypot(first, functools.reduce(jnp.add, rest or [first]))

    def point(x: Array) -> jax.ShapeDtypeStruct:
        of = Type.of(x)
        return jax.ShapeDtypeStruct((1,) if x.ndim else (), of.dtype, weak_type=of.weak)

    return Type(float_type(name, operands), jax.eval_shape(hypot, *map(point, operands)).weak_type)


def float_for(integer: DType) -> DType:
    """The one that `jax.numpy` promotes it to."""
    return F64 if integer.itemsize == 8 else F32


def _broadcasts(shapes: Sequence[Shape]) -> bool:
    try:
        lax.broadcast_shapes(*shapes)
    except (ValueError, TypeError):
        return False
    return True


def _laid(shape: Shape, against: Shape, axis: int) -> Shape | None:
    """`shape` with the rank of `against`, starting at `axis`, or None if it does not fit there."""
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    after = len(against) - axis - len(shape)
    laid = (1,) * axis + shape + (1,) * after
    return laid if axis >= 0 and after >= 0 and _broadcasts([laid, against]) else None


def align(name: str, operands: Sequence[Array], hint: str = "") -> list[Array]:
    """Gives the operands one rank, by NumPy's rule. Nothing is broadcast in memory."""
    shapes = [jnp.shape(x) for x in operands]
    if not _broadcasts(shapes):
        raise ValueError(
            f"jaxops.{name}: the shapes {', '.join(map(str, dict.fromkeys(shapes)))} do not "
            f"broadcast. Counted from the last, dimensions must be equal or 1.{hint}"
        )
    if jax.numpy_rank_promotion.value != "allow":
        # jax.numpy warns or raises, as the user asked.
        jax.eval_shape(lambda *xs: functools.reduce(jnp.logical_or, xs), *operands)
    rank = max(map(len, shapes))
    return [
        lax.reshape(jnp.asarray(x), (1,) * (rank - len(shape)) + shape)
        for x, shape in zip(operands, shapes, strict=True)
    ]


def align_at(name: str, x: Array, y: Array, axis: int | None) -> list[Array]:
    """Gives two operands one rank, laying the one of lower rank against the other from `axis`."""
    x, y = jnp.asarray(x), jnp.asarray(y)
    if x.shape == y.shape:
        return [x, y]
    low, high = (x, y) if x.ndim < y.ndim else (y, x)
    fitting = [k for k in range(high.ndim + 1) if _laid(low.shape, high.shape, k) is not None]
    hint = f" It would fit with {' or '.join(f'axis={k}' for k in fitting)}." if fitting else ""
    if axis is None or axis == -1:
        return align(name, [x, y], hint)

    shape = _laid(low.shape, high.shape, axis)
    if shape is None:
        raise ValueError(
            f"jaxops.{name}: shape {low.shape} does not fit shape {high.shape} from axis={axis}, "
            f"which must be -1 or from 0 to {high.ndim}.{hint or ' It fits at no axis.'}"
        )
    return [lax.reshape(x, shape), y] if x.ndim < y.ndim else [x, lax.reshape(y, shape)]
