"""Argument checks that must run before `jit` hides Python values, and so on every eager call."""

import functools
import operator
import textwrap
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

IMPLEMENTATIONS = (None, "cuda", "xla")

# Types that `jit` takes as they are. Array types join on first sight: `isinstance` is slow on them.
_plain: set[type] = {float, bool, complex}


def check_option(name: str, option: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"jaxops.{name}: {option}={value!r} is not one of {choices}.")


def check_axis(name: str, axis: Any) -> int | None:
    try:
        return None if axis is None else operator.index(axis)
    except TypeError:
        is_traced = isinstance(axis, jax.core.Tracer)
        raise TypeError(
            f"jaxops.{name}: axis must be None or a concrete integer, not {axis!r}. "
            + ("Under jit, make it a static argument." if is_traced else "Name one dimension.")
        ) from None


def check_flag(name: str, option: str, value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"jaxops.{name}: {option} must be True or False, not a traced value. "
            "Under jit, make it a static argument."
        )
    return bool(value)


def as_operand(name: str, role: str, x: Any) -> Any:
    if isinstance(x, int):
        return x
    if isinstance(x, jax.Array | np.ndarray | np.generic | float | complex):
        if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "OSUMm":
            raise TypeError(
                f"jaxops.{name}: {role} must hold numbers, not {x.dtype}. Convert it with .astype."
            )
        if not isinstance(x, np.ndarray):
            _plain.add(type(x))
        return x
    if getattr(x, "__jax_array__", None):
        return x.__jax_array__()
    shown = textwrap.shorten(repr(x), 40, placeholder=" ...")
    raise TypeError(
        f"jaxops.{name}: {role} must be an array or a scalar, not {type(x).__name__} ({shown}). "
        f"{_remedy(name, role, x)}"
    )


def _remedy(name: str, role: str, x: Any) -> str:
    match x:
        case list() | tuple() if name in ("maximum", "minimum"):
            return f"Write {name}(*arrays) for a list of inputs, and jnp.asarray(numbers) for one."
        case (_, _) if role == "min":
            return "Write clip(x, *bounds) for two bounds, and jnp.asarray(numbers) for one."
        case dict():
            return "For a pytree, use jax.tree.map."
        case str():
            return "Write a number without quotes, and pass an option by keyword."
        case jax.ShapeDtypeStruct():
            return "To trace without values, use jax.eval_shape or jaxops.explain."
    return "Pass a number." if x is None else "Convert it with jnp.asarray."


def _as_operands(name: str, roles: Sequence[str], operands: Sequence[Any]) -> list[Any]:
    return [
        x if type(x) in _plain else as_operand(name, roles[i] if roles else f"operand {i + 1}", x)
        for i, x in enumerate(operands)
    ]


def screen_for_floats(
    name: str, operands: Sequence[Any], implementation: Any, roles: Sequence[str] = ()
) -> list[Any]:
    """Checks the operands of a result that is a float, so that any Python integer will do."""
    check_option(name, "implementation", implementation, IMPLEMENTATIONS)
    screened = _as_operands(name, roles, operands)
    return [as_float(x) if type(x) is int and x.bit_length() > 31 else x for x in screened]


def screen(
    name: str,
    operands: Sequence[Any],
    implementation: Any,
    roles: Sequence[str] = (),
    saturate_from: int | None = None,
) -> Sequence[Any]:
    """Checks the operands, and returns them in a form that `jit` takes without changing a value.

    `roles` are their names in the signature. A Python integer must fit an integer result. From
    position `saturate_from` on it saturates.
    """
    if implementation is not None:
        check_option(name, "implementation", implementation, IMPLEMENTATIONS)
    for x in operands:
        # Every type holds 0 to 127.
        if type(x) not in _plain and not (type(x) is int and 0 <= x < 128):
            break
    else:
        return operands

    screened = _as_operands(name, roles, operands)
    for i, x in enumerate(screened):
        if isinstance(x, int) and not 0 <= x < 128:
            kinds = tuple([_kind(each) for each in screened])
            saturates = saturate_from is not None and i >= saturate_from
            screened[i] = _fit(name, int(x), saturates, kinds, jax.enable_x64.value)
    return screened


def _kind(x: Any) -> Any:
    """A hashable stand-in that promotes as `x` does."""
    if not hasattr(x, "dtype"):
        return type(x) if type(x) in _plain else int
    if getattr(x, "weak_type", False):
        return {"i": int, "u": int, "c": complex}.get(x.dtype.kind, float)
    return x.dtype.type


@functools.lru_cache(maxsize=1024)
def _fit(name: str, x: int, saturates: bool, kinds: tuple[Any, ...], x64: bool) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*kinds)
    weak = np.iinfo(np.int64 if x64 else np.int32)
    if not jnp.issubdtype(dtype, jnp.integer):
        return x if weak.min <= x <= weak.max else as_float(x)

    limits = jnp.iinfo(dtype)
    fitted = min(max(x, limits.min), limits.max)
    if fitted != x and not saturates:
        raise OverflowError(
            f"jaxops.{name}: the Python integer {x} does not fit the result type {dtype}, which "
            f"holds {limits.min} to {limits.max}. Convert an operand to a wider type."
        )
    return fitted if fitted <= weak.max else dtype.type(fitted)


def as_float(x: int) -> float:
    """Rounds as a conversion does: to infinity, where Python would raise."""
    return float(x) if x.bit_length() < 1024 else float("inf") if x > 0 else -float("inf")
