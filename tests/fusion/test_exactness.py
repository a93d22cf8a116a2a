"""What reaches a step, a cast or a test is rounded to its type, and is exact where it can be.

The right values here are whole numbers that NumPy works out, or NumPy's own 16-bit roundings.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import hlo
from tests.fusion.checks import jit, uniform

pytestmark = pytest.mark.emulated

HALVES = ["bfloat16", "float16"]
PLUMBING = {"func.return", "stablehlo.constant", "stablehlo.broadcast_in_dim", "stablehlo.reshape"}
PLUMBING |= {"stablehlo.optimization_barrier"}


def fused(function):
    """An operator that changes nothing demands a kernel for the work on the first argument."""
    return jaxops.fuse(lambda x, *xs: function(jaxops.clip(x, -1e4, implementation="cuda"), *xs))


def in_kernels(program, *args):
    """Runs a program of which XLA is left no part."""
    lowered = jit(program).lower(*args)
    assert {op.name for op in hlo.operations(lowered) if "jaxops" not in op.name} <= PLUMBING
    return jax.device_get(lowered.compile()(*args))


def assert_equal(actual, expected):
    for name, value in expected.items():
        np.testing.assert_array_equal(np.float64(actual[name]), np.float64(value), name)


def test_a_quotient_of_equals_is_one():
    def tests(y):
        return {"floor": jnp.floor(y / y), "equal": y / y == 1, "byte": jnp.uint8(y / y * 255)}

    actual = in_kernels(fused(tests), np.arange(1, 256).astype(jnp.bfloat16))
    assert_equal(actual, {"floor": 1, "equal": True, "byte": 255})


def test_a_square_is_cast_to_the_whole_number_that_it_is():
    def squares(y, two):
        return {"of a constant": jnp.int32(y**2.0), "of an array": jnp.int32(y**two)}

    y = np.arange(1, 17)
    actual = in_kernels(fused(squares), y.astype(jnp.bfloat16), np.full(16, 2, jnp.bfloat16))
    assert_equal(actual, {"of a constant": y * y, "of an array": y * y})


def test_a_float16_that_overflows_is_not_finite():
    def tests(x):
        square = x**2.0
        return {"stored": square, "finite": jnp.isfinite(square), "capped": jnp.nan_to_num(square)}

    actual = in_kernels(fused(tests), np.float16([200, 256, 400]))
    assert_equal(
        actual,
        {"stored": [40000, np.inf, np.inf], "finite": [1, 0, 0], "capped": [40000, 65504, 65504]},
    )


def test_absmax_quantisation_takes_each_rows_largest_to_127():
    @jaxops.fuse
    def quantise(x):
        largest = abs(x).max(-1, keepdims=True)
        return jaxops.clip(x / largest * 127, -127, 127, implementation="cuda").astype("int8")

    x = uniform(4096, 16, low=-3, high=3, dtype="bfloat16")
    assert "jaxops_fused" in hlo.kernels(quantise, x)
    np.testing.assert_array_equal(abs(np.asarray(quantise(x))).max(-1), 127)


# Each gives back a whole number `n` from 1 to 15, with the help of another, `m`. Every value on
# the way is exact in 16 bits.
DETOURS = {
    "div": lambda n, m: n * m / m,
    "div by a constant": lambda n, m: n * 7 / 7,
    "pow": lambda n, m: n ** (m - m + 2) - n * (n - 1),
    "jaxops.pow": lambda n, m: jaxops.pow(n * n, 0.5),
    "sqrt": lambda n, m: jnp.sqrt(n * n),
    "rsqrt": lambda n, m: n * lax.rsqrt(jnp.where(n > m, n - n + 4, 16)) * (4 - 2 * (n > m)),
    "exp and log": lambda n, m: n * jnp.exp(jnp.log(n / n)),
    "sigmoid": lambda n, m: 2 * n * jax.nn.sigmoid(n - n),
}


def whole_numbers(dtype):
    return np.mgrid[1:16, 1:16].astype(jnp.dtype(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("detour", "dtype"),
    [
        *((detour, dtype) for detour in DETOURS for dtype in HALVES),
        *((detour, "float32") for detour in ("div", "pow", "sqrt")),
    ],
)
def test_a_whole_number_reaches_every_step_and_test_as_it_is(detour, dtype):
    def tests(n, m):
        value = DETOURS[detour](n, m)
        return {
            "floor": jnp.floor(value),
            "ceil": jnp.ceil(value),
            "round": jnp.round(value + 0.5),
            "sign": jnp.sign(value - n),
            "to int8": value.astype("int8"),
            "to bool": (value - n).astype(bool),
            "widened": jnp.floor(value.astype("float32") * 3),
            "equal": value == n,
            "less": value < n,
            "at most": value <= n,
        }

    n, m = whole_numbers(dtype)
    actual, n = in_kernels(fused(tests), n, m), np.float64(n)
    assert_equal(actual, dict.fromkeys(["floor", "ceil", "to int8"], n))
    assert_equal(actual, {"round": n + n % 2, "widened": 3 * n, "equal": True, "at most": True})
    assert_equal(actual, dict.fromkeys(["sign", "to bool", "less"], 0))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("detour", ["div", "jaxops.pow"])
def test_a_tie_is_a_tie_in_both_modes(detour, dtype):
    def ties(n, m, rival):
        value = DETOURS[detour](n, m)
        split, whole = jnp.maximum(value, rival), jaxops.minimum(value, rival, ties="all")
        return split + 2 * whole + 4 * jnp.where(value == n, rival, 0)

    def derivatives(n, m, ones):
        def of_rival(rival):
            return fused(ties)(n, m, rival)

        forward, (reverse,) = jax.jvp(of_rival, (n,), (ones,))[1], jax.vjp(of_rival, n)[1](ones)
        return {"forward": forward, "reverse": reverse}

    n, m = whole_numbers(dtype)
    assert_equal(in_kernels(derivatives, n, m, np.ones_like(n)), {"forward": 6.5, "reverse": 6.5})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
def test_a_step_or_a_test_sees_the_value_that_is_stored(dtype):
    def tests(xp, value):
        return {
            "floor": xp.floor(value),
            "ceil": xp.ceil(value),
            "round": xp.round(value),
            "to int16": value.astype("int16"),
            "whole": xp.floor(value) == value,
            "above": value > 96,
        }

    def function(x, y):
        value = x * y + x / y
        return value, tests(jnp, value)

    x, y = (uniform(2**15, low=8, high=12, dtype=dtype, seed=seed) for seed in range(2))
    stored, actual = in_kernels(fused(function), x, y)
    assert_equal(actual, tests(np, np.float64(stored)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
def test_the_backward_pass_takes_the_side_that_the_forward_pass_took(dtype):
    def step(x, y, ones):
        gate = fused(lambda x, y, z: jnp.where(jnp.sqrt(x) / y >= 1, z, 0))
        passed, pullback = jax.vjp(lambda z: gate(x, y, z), ones)
        return passed, *pullback(ones)

    y = np.asarray(uniform(4096, dtype=dtype))
    passed, gradient = in_kernels(step, y * y, y, np.ones_like(y))
    np.testing.assert_array_equal(np.float64(gradient), np.float64(passed))
    assert passed.any()


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_the_least_integer_wraps_before_it_is_widened(dtype):
    @jaxops.fuse
    def tests(x):
        y = jaxops.minimum(x, 1, implementation="cuda")
        return {"abs": jnp.int32(abs(y)), "neg": jnp.int32(-y), "negative": abs(y) < 0}

    least = np.iinfo(dtype).min
    actual = in_kernels(tests, np.full(64, least, dtype))
    assert_equal(actual, {"abs": least, "neg": least, "negative": True})


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_tanh_is_within_one_rounding(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    x = x[abs(np.float32(x)) >= 2.0**-126]
    info = jnp.finfo(dtype)
    actual, expected = np.float64(in_kernels(fused(jnp.tanh), x)), np.tanh(np.float64(x))
    spacing = np.maximum(2 ** np.floor(np.log2(abs(expected))), float(info.tiny)) * float(info.eps)
    assert (abs(actual - expected) <= 0.52 * spacing).all()


def test_float32_quotients_are_right_over_the_whole_range():
    """Dividing by a power of two is exact. A tiny dividend leaves no remainder to correct by."""
    sizes = np.float32([0, 2.0**-140, *(2.0**k for k in (-126, -60, 0, 60, 126, 127)), np.inf])
    x, y = np.meshgrid(np.float32([*sizes, 1.5 * 2.0**127, -0.0, -3]), [*sizes, *-sizes])
    actual = in_kernels(fused(jnp.divide), x, y)
    with np.errstate(all="ignore"):
        expected = x / y
    is_tiny = abs(x) < 2.0**-102
    np.testing.assert_array_equal(actual[~is_tiny], expected[~is_tiny], strict=True)
    np.testing.assert_allclose(actual[is_tiny], expected[is_tiny], rtol=2**-22)
    np.testing.assert_array_equal(*(np.signbit(each[expected == 0]) for each in (actual, expected)))


@pytest.mark.slow
def test_gradients_that_cancel_are_added_before_they_are_rounded():
    """The region could repeat the cast, which XLA keeps for its gather."""
    rows, labels = np.arange(2048), np.arange(2048) % 1024

    def loss(x):
        wide = x.astype("float32")
        return jax.nn.logsumexp(wide - wide[rows, labels][:, None], -1).sum()

    x = uniform(2048, 1024, low=-1, high=1, dtype="bfloat16").at[rows, labels].set(14)
    ours, theirs = (np.float64(jit(jax.grad(f))(x)) for f in (jaxops.fuse(loss), loss))
    assert np.linalg.norm(ours - theirs) < 2**-8 * np.linalg.norm(theirs)
