"""JAX's elementwise primitives as scalar operations. Their derivatives are JAX's, and not here."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array, lax

from jaxops.ir import power, scalar
from jaxops.ir.graph import Op, UnsupportedError, Value
from jaxops.ir.types import BF16, BOOL, F16, F32, F64, FLOAT8S, FLOATS, DType, spell


def _op(name: str, cuda: str, cost: int = 1, **traits: Any) -> Op:
    return Op(name, cuda, getattr(lax, name), cost=cost, **traits)


_STEPS: dict[str, Any] = {"decides": True, "inexact": False}

_OF_NUMBERS = {
    op.name: op
    for op in [
        scalar.ADD,
        scalar.SUB,
        scalar.MUL,
        scalar.NEG,
        _op("square", "times({0}, {0})", is_product=True),
        _op("abs", "magnitude({0})", **_STEPS),
        _op("sign", "sign({0})", 3, **_STEPS),
        _op("max", "maximum({args})", positive=(0, 1), **_STEPS),  # As a floor, for a power's base.
        _op("min", "minimum({args})", **_STEPS),
    ]
}
_OF_FLOATS = _OF_NUMBERS | {
    op.name: op
    for op in [
        *(_op(name, name + "({0})", **_STEPS) for name in ("floor", "ceil")),
        *(_op(name, name + "({0})", 10) for name in ("rsqrt", "exp2")),
        *(_op(name, name + "({0})", 25) for name in ("expm1", "log1p", "erf")),
        *(_op(name, name + "({0})", 60) for name in ("erfc", "sin", "cos")),
        _op("rem", "fmod({args})", 40, **_STEPS),
    ]
}
_OF_INTEGERS = _OF_NUMBERS | {
    op.name: op
    for op in [
        _op("div", "truncated_quotient({args})", 20, **_STEPS),
        _op("rem", "truncated_remainder({args})", 20, **_STEPS),
        *(
            _op(name, name + "({args})", 2, **_STEPS)
            for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")
        ),
    ]
}
_TESTS = {
    name: _op(name, f"{{0}} {sign} {{1}}", **_STEPS)
    for name, sign in {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
} | {"eq": scalar.EQUAL, "is_finite": _op("is_finite", "is_finite({0})", **_STEPS)}
_BITWISE = {
    name: Op(name, cuda, getattr(lax, f"bitwise_{name}"))
    for name, cuda in {
        "and": "decltype({0})({0} & {1})",
        "xor": "decltype({0})({0} ^ {1})",
        "not": "invert({0})",
    }.items()
} | {"or": scalar.OR}
_ROUNDINGS = {
    method: Op(
        "round", cuda, functools.partial(lax.round, rounding_method=method), cost=2, **_STEPS
    )
    for method, cuda in {
        lax.RoundingMethod.TO_NEAREST_EVEN: "rint({0})",
        lax.RoundingMethod.AWAY_FROM_ZERO: "round({0})",
    }.items()
}


@functools.cache
def _logistic(dtype: DType) -> Op:
    approximate = _logistic(BF16) if dtype == F32 else None
    return _op(
        "logistic", f"logistic<{spell(dtype)}>({{0}})", 17, positive=True, approximate=approximate
    )


@functools.cache
def _tanh(dtype: DType) -> Op:
    approximate = _tanh(BF16) if dtype == F32 else None
    return _op("tanh", f"hyperbolic_tangent<{spell(dtype)}>({{0}})", 25, approximate=approximate)


@functools.cache
def _logarithm(dtype: DType) -> Op:
    return _op(
        "log", f"logarithm<{spell(dtype)}, Fast>({{0}}, fast)", 16, has_fast_path=dtype == F32
    )


@functools.cache
def _square_root(dtype: DType) -> Op:
    return _op("sqrt", f"square_root<{spell(dtype)}>({{0}})", 10)


@functools.cache
def bit_cast(dtype: DType, decides: bool = True) -> Op:
    xla = functools.partial(lax.bitcast_convert_type, new_dtype=dtype)
    cuda = f"bit_cast<{spell(dtype)}>({{0}})"
    return Op("bitcast" * decides, cuda, xla, cost=0, decides=decides, inexact=False)


# These are only as accurate as their type needs.
_BY_TYPE = {
    "div": scalar.divide,
    "exp": scalar.exponential,
    "log": _logarithm,
    "logistic": _logistic,
    "sqrt": _square_root,
    "tanh": _tanh,
}
_EXACT = "convert_element_type", "select_n", "copy", "copy_p", "stop_gradient"


def apply(name: str, params: Mapping[str, Any], args: Sequence[Value]) -> Value:
    """Records the primitive."""
    # From JAX 0.12 on, the derivative of `erf` asks for this, which is CUDA's own function.
    accuracies = (None, lax.AccuracyMode.HIGHEST) if name == "exp" else (None,)
    if params.get("out_dtype") is not None or params.get("accuracy") not in accuracies or not args:
        raise UnsupportedError(f"no kernel has {name}")
    x, is_float = args[0], args[0].dtype in FLOATS

    if name not in _EXACT and any(arg.dtype in FLOAT8S for arg in args):
        raise UnsupportedError(f"no kernel has {name} of float8")

    def call(name: str, *args: Value) -> Value:
        return apply(name, {}, args)

    if name == "mul" and is_float and (masked := _masked(*args) or _masked(*args[::-1])):
        return masked
    if name in _TESTS:
        return _TESTS[name](*args, dtype=BOOL)
    if name in _BITWISE:
        return _BITWISE[name](*args)
    if name in (table := _OF_FLOATS if is_float else _OF_INTEGERS) and x.dtype != BOOL:
        return table[name](*args)
    if name in _BY_TYPE and is_float:
        return _BY_TYPE[name](x.dtype)(*args)

    match name:
        case "add_any":
            return call("add", *args)
        case "copy" | "copy_p" | "stop_gradient":
            return x
        case "convert_element_type":
            return _convert(x, params["new_dtype"])
        case "select_n" if x.dtype == BOOL and len(args) == 3:
            return scalar.WHERE(x, args[2], args[1], dtype=args[1].dtype)
        case "select_n" if x.dtype != BOOL:
            chosen = args[1]
            for k, case in enumerate(args[2:], start=1):
                chosen = scalar.WHERE(call("ge", x, x.constant(k)), case, chosen, dtype=case.dtype)
            return chosen
        case "one_minus_square" if is_float:
            return call("mul", call("sub", x.constant(1), x), call("add", x.constant(1), x))
        case "polynomial":  # From JAX 0.12 on, this and the next are in the derivative of `erf`.
            return functools.reduce(lambda y, c: call("add", call("mul", y, x), c), args[:0:-1])
        case "bitcast_convert_type" if x.dtype.itemsize == params["new_dtype"].itemsize >= 4:
            return bit_cast(params["new_dtype"])(x, dtype=params["new_dtype"])
        case "clamp":
            return call("min", call("max", x, args[1]), args[2])
        case "round":
            return _ROUNDINGS[params["rounding_method"]](x)
        case "pow" if is_float:
            return power.value(x.dtype, _lax_pow, x, scalar.widen(args[1], x.dtype))
        case "integer_pow" if params["y"] < 0:
            return call("div", x.constant(1), apply(name, {"y": -params["y"]}, args))
        case "integer_pow" if params["y"] < 2:
            return x if params["y"] else x.constant(1)
        case "integer_pow":
            square = call("square", apply(name, {"y": params["y"] // 2}, args))
            return call("mul", square, x) if params["y"] % 2 else square
    raise UnsupportedError(f"no kernel has {name}" + f" of {x.dtype}" * (not is_float))


def _masked(x: Value, factor: Value) -> Value | None:
    """XLA makes a `where` of a product with booleans that are not broadcast. So 0 * inf is 0."""
    is_cast = factor.node.op is scalar.conversion(factor.dtype)
    if not is_cast or factor.args[0].dtype != BOOL or x.dims & ~factor.dims:
        return None
    return scalar.WHERE(factor.args[0], x, x.constant(0), dtype=x.dtype)


def _convert(x: Value, dtype: DType) -> Value:
    """A float16 that has overflowed stays infinite in a wider type."""
    if dtype in FLOAT8S and x.dtype not in (BF16, F16, F32):  # They would be rounded twice.
        raise UnsupportedError(f"no kernel has a cast from {x.dtype} to float8")
    if x.dtype == F16 and dtype in (BF16, F32, F64):
        x = scalar.rounded(x)
    return scalar.convert(x, dtype)


def _lax_pow(accuracy: DType, operands: tuple[Array, Array]) -> Array:
    return lax.pow(*operands)
