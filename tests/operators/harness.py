"""Runs an operator under `jit`, with its gradients, and holds the outcome against the oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests import oracle


@dataclasses.dataclass(frozen=True)
class Weak:
    """A Python scalar that is an argument of the jitted function, and so a weak tracer."""

    value: int | float


def evaluate(function, operands, cotangent=None, wrt=()):
    """`function`'s value, and its gradients for the operands that `wrt` indexes, from one `jit`.

    Arrays and `Weak` scalars are traced. Python scalars and `None` reach `function` as they are.
    """
    traced = {i: _unwrap(operand) for i, operand in enumerate(operands) if _is_traced(operand)}

    @jax.jit
    def run(traced, cotangent):
        def of_wanted(*wanted):
            arguments = dict(enumerate(operands)) | traced | dict(zip(wrt, wanted, strict=True))
            return function(*arguments.values())

        if not wrt:
            return of_wanted(), ()
        value, pullback = jax.vjp(of_wanted, *(traced[i] for i in wrt))
        return value, pullback(cotangent)

    return jax.device_get(run(traced, cotangent))


def check(
    operator,
    *operands,
    implementation,
    keeps_subnormals,
    cotangent=None,
    wrt=None,
    x64=False,
    **options,
):
    """Assert that a call agrees with the oracle, and return its value and its gradients.

    `wrt` defaults to every traced float, and `cotangent` to small whole numbers, whose sums are
    exact. An operand or a `dtype` of 64 bits turns x64 on.
    """
    types = [operand.dtype for operand in operands if hasattr(operand, "dtype")]
    x64 = x64 or any(np.dtype(t).itemsize == 8 for t in [*types, options.get("dtype", bool)])
    values = [_unwrap(operand) for operand in operands]
    with jax.enable_x64(x64):
        dtype = np.dtype(options.get("dtype") or _promoted(values))
        expected = getattr(oracle, operator)(*values, **options | {"dtype": dtype})
        if wrt is None:
            floats = [i for i, value in enumerate(values) if _is_traced_float(operands[i], value)]
            wrt = floats if oracle.is_float(dtype) else ()
        if wrt:
            cotangent = _cotangent(cotangent, expected)
        function = functools.partial(
            getattr(jaxops, operator), implementation=implementation, **options
        )
        value, gradients = evaluate(function, operands, cotangent, wrt)
        inputs = [np.asarray(values[i], jnp.result_type(values[i])) for i in wrt]

    _assert_value(value, expected, keeps_subnormals)
    for index, gradient, like in zip(wrt, gradients, inputs, strict=True):
        assert (gradient.shape, gradient.dtype) == (like.shape, like.dtype)
        low, high = oracle.gradient_range(expected, index, cotangent, like, keeps_subnormals)
        actual = oracle.round_to(gradient, like.dtype)
        right = np.where(np.isnan(low), np.isnan(actual), (low <= actual) & (actual <= high))
        right |= np.isneginf(low) & np.isposinf(high)
        shown = _seen(expected) if like.shape == value.shape else {}
        _assert_all(right, f"gradient {index}", actual=gradient, low=low, high=high, **shown)
    return value, gradients


def assert_identical(actual, expected):
    """Equal element for element, where NaN equals NaN and -0 differs from +0."""
    actual = np.asarray(actual)
    expected = np.asarray(expected, actual.dtype)
    assert actual.shape == expected.shape
    if oracle.is_float(actual.dtype):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        signs = np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0])
        np.testing.assert_array_equal(*signs, err_msg="the signs of zeros")
    np.testing.assert_array_equal(actual, expected)


def _unwrap(operand):
    return operand.value if isinstance(operand, Weak) else operand


def _is_traced(operand):
    return isinstance(operand, Weak | np.ndarray | np.generic)


def _is_traced_float(operand, value):
    return _is_traced(operand) and oracle.is_float(np.asarray(value).dtype)


def _promoted(values):
    # Only a Python scalar's kind takes part in promotion, and JAX refuses the largest integers.
    kinds = [type(v)() if type(v) in (int, float) else v for v in values if v is not None]
    return jnp.result_type(*kinds)


def _cotangent(given, expected):
    shape = expected.value.shape
    if given is None:
        given = np.random.default_rng(0).choice([-3, -2, -1, 1, 2, 3], shape)
    return np.broadcast_to(given, shape).astype(expected.dtype)


def _seen(expected):
    return {f"operand{i}": p.operand for i, p in enumerate(expected.partials[:4]) if p}


def _assert_value(value, expected, keeps_subnormals):
    assert (value.shape, value.dtype) == (expected.value.shape, expected.dtype)
    if not oracle.is_float(expected.dtype):
        right = value.astype(object) == expected.value
    else:
        right = oracle.ulp_distance(value, expected.value, expected.dtype) <= expected.ulps
        zero = expected.signed_zeros & (expected.value == 0)
        right &= ~zero | (np.signbit(value) == np.signbit(expected.value))
        right &= np.isfinite(expected.value) | ~np.isfinite(value)
        if not keeps_subnormals:
            right |= oracle.unspecified_without_subnormals(expected)
    _assert_all(right, "value", actual=value, exact=expected.value, **_seen(expected))


def _assert_all(right, subject, **columns):
    right = np.asarray(right)
    wrong = np.argwhere(~right)
    rows = [
        f"at {index}: "
        + ", ".join(f"{k}={np.broadcast_to(v, right.shape)[index]!s}" for k, v in columns.items())
        for index in map(tuple, wrong[:8].tolist())
    ]
    if rows:
        raise AssertionError("\n".join([f"{subject}: {len(wrong)} of {right.size} wrong", *rows]))
