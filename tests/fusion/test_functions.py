"""Special functions, and those of a number's bits, in a kernel against JAX's own on the CPU."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import hlo
from tests.fusion.checks import assert_same, jit, uniform
from tests.fusion.test_operations import on_the_cpu
from tests.operators.harness import assert_identical

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("every_region")]

ANY, UNIT, POSITIVE, ABOVE_ONE = (-12, 12), (-0.99, 0.99), (0.01, 40), (1.1, 12)
NEWER = {  # From JAX 0.11 or 0.12 on.
    **dict.fromkeys(["sinpi", "cospi", "atanpi", "exp2m1"], (ANY,)),
    **dict.fromkeys(["asinpi", "acospi"], (UNIT,)),
    **dict.fromkeys(["log2", "log2p1"], (POSITIVE,)),
    **dict.fromkeys(["fma", "fmuladd"], (ANY,) * 3),
    "tanpi": ((-0.45, 0.45),),
    "atan2pi": (ANY, ANY),
}
# Each with the ranges of its arguments.
FUNCTIONS = {
    **{getattr(lax, name): ranges for name, ranges in NEWER.items() if hasattr(lax, name)},
    **dict.fromkeys([lax.sinh, lax.cosh, lax.asinh], (ANY,)),
    **dict.fromkeys([lax.bessel_i0e, lax.bessel_i1e], ((-30, 30),)),
    **dict.fromkeys([lax.atanh, lax.erf_inv], (UNIT,)),
    **dict.fromkeys([lax.lgamma, lax.digamma], (POSITIVE,)),
    **dict.fromkeys([lax.igamma, lax.igammac], (POSITIVE, POSITIVE)),
    lax.acosh: (ABOVE_ONE,),
    lax.atan2: (ANY, ANY),
    lax.zeta: (ABOVE_ONE, (0.5, 40)),
    lax.polygamma: ((0, 4), (0.5, 40)),
    lax.betainc: (POSITIVE, POSITIVE, (0.001, 0.999)),
}
DIFFERENTIATED = {lax.zeta: (), lax.polygamma: (1,), lax.betainc: (2,)}  # JAX has no others.
WITH_LIMITS = lax.digamma, lax.polygamma, lax.zeta, lax.igamma, lax.igammac
SPECIAL = 0.0, 1.0, -1.0, 0.5, -2.25, 2.0, 3.0, 4.0, np.inf, -np.inf, np.nan


def named(function):
    return function.__name__


def with_gradients(function, of, *xs):
    moving = DIFFERENTIATED.get(of, range(len(xs)))
    y, pullback = jax.vjp(
        lambda chosen: function(*(chosen.get(i, x) for i, x in enumerate(xs))),
        {i: xs[i] for i in moving},
    )
    return [y, *pullback(jnp.ones_like(y))[0].values()]


def in_kernels(function, *xs):
    lowered = jit(functools.partial(with_gradients, jaxops.fuse(function), function)).lower(*xs)
    assert len(hlo.calls(lowered)) == 1 + (function is not lax.zeta)
    return jax.device_get(lowered.compile()(*xs))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("function", FUNCTIONS, ids=named)
def test_values_and_gradients_are_as_accurate_as_jaxs(function, dtype):
    with jax.enable_x64(True):
        xs = [
            uniform(512, low=low, high=high, dtype=dtype, seed=k)
            for k, (low, high) in enumerate(FUNCTIONS[function])
        ]
        xs[0] = jnp.floor(xs[0]) if function is lax.polygamma else xs[0]
        plain = functools.partial(with_gradients, function, function)
        exact, theirs = on_the_cpu(plain, *map(np.float64, xs)), jit(plain)(*xs)
        ours = in_kernels(function, *xs)
    for arrays in zip(ours, theirs, exact, strict=True):
        size = np.linalg.norm(arrays[2])
        errors = [np.linalg.norm(np.float64(x) - arrays[2]) / size for x in arrays[:2]]
        # In float64 JAX's own result is the only reference, and that is a few hundred ulp off.
        assert errors[0] <= (1e-13 if dtype == "float64" else 2 * errors[1] + jnp.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS, ids=named)
def test_poles_limits_and_what_lies_outside_the_domain_are_jaxs(function):
    xs = np.float32(list(itertools.product(SPECIAL, repeat=len(FUNCTIONS[function])))).T
    ours = jit(jaxops.fuse(function))(*xs)
    with jax.enable_x64(True), np.errstate(over="ignore"):
        exact = np.float32(on_the_cpu(function, *np.float64(xs)))
    # Where JAX has NaN for a limit at 0 or infinity, that depends on its version.
    is_limit = ((xs == 0) | np.isinf(xs)).any(0) & np.isnan(exact) | (xs == np.inf).all(0)
    exact = np.where(is_limit & (function in WITH_LIMITS) & ~np.isnan(xs).any(0), ours, exact)
    np.testing.assert_allclose(ours, exact, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_limits_at_zero_and_infinity():
    def limits(zero, one, infinity):
        poles = lax.digamma(zero), lax.zeta(2 * one, infinity)
        return *poles, lax.igamma(zero, one), lax.igamma(infinity, one), lax.igammac(infinity, one)

    ours = jit(jaxops.fuse(limits))(*np.float32([[0], [1], [np.inf]]).repeat(4, 1))
    assert [y[0] for y in ours] == [-np.inf, 0, 1, 0, 1]


def every_bit_pattern(dtype):
    size = jnp.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers(0, 256, 2**14 * size, np.uint8).view(jnp.dtype(dtype))
    with np.errstate(all="ignore"):  # XLA's CPU backend flushes subnormals.
        return np.where(abs(bits) < 4 * jnp.finfo(dtype).tiny, np.zeros_like(bits), bits)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_functions_of_the_bits_are_exact(dtype):
    def function(x, y):
        precisions = (lax.reduce_precision(x, *bits) for bits in [(5, 2), (4, 3), (8, 0), (8, 7)])
        return lax.nextafter(x, y), lax.nextafter(x, x), *precisions

    x = every_bit_pattern(dtype)
    assert hlo.kernels(jaxops.fuse(function), x, x[::-1])
    for pair in zip(
        jit(jaxops.fuse(function))(x, x[::-1]), on_the_cpu(function, x, x[::-1]), strict=True
    ):
        assert_identical(*pair)


def test_the_bits_of_a_bfloat16_are_read_as_they_are():
    x, fused = np.arange(2**16, dtype="uint16"), jaxops.fuse(lambda x: x.view("int16") + 1)
    assert not {"stablehlo.bitcast_convert"} & {
        op.name for op in hlo.operations(hlo.lower(fused, x.view(jnp.bfloat16)))
    }
    np.testing.assert_array_equal(jit(fused)(x.view(jnp.bfloat16)), x.view("int16") + 1)


def test_a_loop_holds_them_too():
    def loop(x, xs):
        return lax.scan(lambda h, x: (jnp.arctan2(lax.lgamma(1 + h * h), x), h), x, xs)

    assert_same(loop, uniform(16), uniform(5, 16))
