"""JAX's elementwise primitives as scalar operations. Their derivatives are JAX's, and not here."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array, lax

from jaxops.core import power, scalar
from jaxops.cuda.dtypes import BOOL, F32, FLOATS, DType, spell
from jaxops.cuda.program import Op, Value


class NotElementwiseError(Exception):
    """The operation has no scalar form, and stays with XLA."""


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# By the name of the primitive: a C++ expression, in which T is the type whose accuracy is asked
# for, and its cost.
_OF_NUMBERS = {
    "add": ("plus({args})", 1),
    "sub": ("minus({args})", 1),
    "mul": ("times({args})", 1),
    "neg": ("negate({0})", 1),
    "abs": ("magnitude({0})", 1),
    "sign": ("sign({0})", 3),
    "max": ("maximum({args})", 1),
    "min": ("minimum({args})", 1),
    "square": ("times({0}, {0})", 1),
    "stop_gradient": ("{0}", 0),
}
_OF_FLOATS = {
    **_OF_NUMBERS,
    "div": ("divide<T, Hasty>({args}, haste)", 8),
    "log": ("logarithm<T, Hasty>({0}, haste)", 16),
    "exp": ("exponential<T>({0})", 9),
    "sqrt": ("square_root<T>({0})", 10),
    "logistic": ("logistic<T>({0})", 17),
    "is_finite": ("is_finite({0})", 1),
    **{name: (name + "({0})", 1) for name in ("floor", "ceil")},
    **{name: (name + "({0})", 10) for name in ("rsqrt", "exp2")},
    **{name: (name + "({0})", 25) for name in ("expm1", "log1p", "tanh", "erf")},
    **{name: (name + "({0})", 60) for name in ("erfc", "sin", "cos")},
}
# As in `Op`: a floor or an added epsilon is how a program keeps a power's base above 0.
_POSITIVE: dict[str, Any] = {"add": (0, 1), "max": (0, 1), "exp": True, "logistic": True}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}


def apply(name: str, params: Mapping[str, Any], args: Sequence[Value], accuracy: DType) -> Value:
    """Records the primitive. A float operation is as accurate as the type `accuracy` needs."""
    if params.get("out_dtype") is not None or not args:
        raise NotElementwiseError
    x, is_float = args[0], args[0].dtype in FLOATS

    def call(name: str, *args: Value) -> Value:
        return apply(name, {}, args, accuracy)

    if name in _COMPARISONS:
        return Op(name, f"{{0}} {_COMPARISONS[name]} {{1}}", getattr(lax, name))(*args, dtype=BOOL)
    if name in _BITWISE:
        cuda = "!{0}" if name == "not" and x.dtype == BOOL else _BITWISE[name]
        return Op(name, f"{spell(x.dtype)}({cuda})", getattr(lax, f"bitwise_{name}"))(*args)
    if name in (_OF_FLOATS if is_float else _OF_NUMBERS) and x.dtype != BOOL:
        cuda, cost = _OF_FLOATS[name]
        cuda, hasty = cuda.replace("<T", f"<{spell(accuracy)}"), "haste" in cuda and accuracy == F32
        op = Op(
            name, cuda, getattr(lax, name), cost=cost, hasty=hasty, positive=_POSITIVE.get(name, ())
        )
        return op(*args, dtype=BOOL if name == "is_finite" else x.dtype)

    match name:
        case "add_any":
            return call("add", *args)
        case "copy" | "copy_p":
            return x
        case "convert_element_type":
            return scalar.convert(x, params["new_dtype"])
        case "select_n" if x.dtype == BOOL and len(args) == 3:
            return scalar.WHERE(x, args[2], args[1], dtype=args[1].dtype)
        case "one_minus_square" if is_float:
            return call("mul", call("sub", x.constant(1), x), call("add", x.constant(1), x))
        case "polynomial":  # From JAX 0.12 on, this and the next are in the derivative of `erf`.
            return functools.reduce(lambda y, c: call("add", call("mul", y, x), c), args[:0:-1])
        case "bitcast_convert_type" if x.dtype.itemsize == params["new_dtype"].itemsize >= 4:
            dtype = params["new_dtype"]
            xla = functools.partial(lax.bitcast_convert_type, new_dtype=dtype)
            return Op("bitcast", f"bit_cast<{spell(dtype)}>({{0}})", xla, cost=0)(x, dtype=dtype)
        case "round":
            method = params["rounding_method"]
            cuda = "rint({0})" if method == lax.RoundingMethod.TO_NEAREST_EVEN else "round({0})"
            return Op(name, cuda, functools.partial(lax.round, rounding_method=method), cost=2)(x)
        case "pow" if is_float:
            return power.value(accuracy, _lax_pow)(x, scalar.widen(args[1], x.dtype))
        case "integer_pow" if params["y"] < 0:
            return call("div", x.constant(1), apply(name, {"y": -params["y"]}, args, accuracy))
        case "integer_pow" if params["y"] < 2:
            return x if params["y"] else x.constant(1)
        case "integer_pow":
            square = call("square", apply(name, {"y": params["y"] // 2}, args, accuracy))
            return call("mul", square, x) if params["y"] % 2 else square
    raise NotElementwiseError


def _lax_pow(accuracy: DType, operands: tuple[Array, Array]) -> Array:
    return lax.pow(*operands)
