"""pow's worst errors on the GPU, against XLA's float64. Run with -rP to see the figures."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops

pytestmark = pytest.mark.proof

DERIVATIVE_ULPS = 8


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


def ulps(actual, exact):
    """Infinity counts as the power of two after the largest number. NaN must meet NaN."""
    info = jnp.finfo(actual.dtype)
    beyond = 2.0**info.maxexp
    actual, exact = (jnp.clip(v.astype("float64"), -beyond, beyond) for v in (actual, exact))
    size = jnp.clip(jnp.abs(exact), float(info.smallest_normal), float(info.max))
    binade = lax.bitcast_convert_type(size.view("uint64") >> 52 << 52, "float64")
    error = jnp.abs(actual - exact) / (binade * float(info.eps))
    error = jnp.where(jnp.signbit(actual) == jnp.signbit(exact), error, jnp.inf)
    return jnp.where(jnp.isnan(exact) & jnp.isnan(actual), 0, jnp.nan_to_num(error, nan=jnp.inf))


@jax.jit
def worst_errors(x, y):
    """Of the value everywhere, and of both derivatives where no special case applies."""
    x, y = lax.optimization_barrier((x, y))
    value, pullback = jax.vjp(functools.partial(jaxops.pow, implementation="cuda"), x, y)
    a, b = x.astype("float64"), y.astype("float64")
    errors = [ulps(value, a**b)]
    ordinary = (a > 0) & jnp.isfinite(a) & (b != 0) & jnp.isfinite(b)
    exact = b * a ** (b - 1), jnp.log(a) * a**b
    for gradient, reference in zip(pullback(jnp.ones_like(value)), exact, strict=True):
        if gradient.dtype == value.dtype:
            errors.append(jnp.where(ordinary, ulps(gradient, reference), 0))
    return jnp.array([error.max() for error in errors])


def check(name, chunks, bound):
    worst = functools.reduce(jnp.maximum, (worst_errors(x, y) for x, y in chunks)).tolist()
    print(f"{name}: worst ulps of the value and the derivatives:", *(f"{e:.3f}" for e in worst))
    assert worst[0] <= bound
    assert max(worst[1:]) <= DERIVATIVE_ULPS


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_pair_of_16_bit_floats(dtype):
    @jax.jit
    def chunk(first):
        pair = first + lax.iota("uint32", 2**26)
        return (pair >> 16).astype("uint16").view(dtype), pair.astype("uint16").view(dtype)

    check(dtype, (chunk(jnp.uint32(first)) for first in range(0, 2**32, 2**26)), bound=1)


def any_bits(key, size):
    return jax.random.bits(key, (size,), "uint32").view("float32")


def aiming_at(low, high, base):
    """Pairs of a base and the exponent that makes log2 of the power uniform in [low, high]."""

    def pairs(key, size):
        first, second = jax.random.split(key)
        x = base(first, size)
        target = jax.random.uniform(second, (size,), "float64", low, high)
        return x, (target / jnp.log2(x.astype("float64"))).astype("float32")

    return pairs


def uniform(low, high):
    return lambda key, size: jax.random.uniform(key, (size,), "float32", low, high)


FLOAT32_PAIRS = {
    "any bits": lambda key, size: tuple(any_bits(k, size) for k in jax.random.split(key)),
    "any base": aiming_at(-155, 132, lambda key, size: jnp.abs(any_bits(key, size))),
    "subnormal bases": aiming_at(
        -155, 132, lambda key, size: (any_bits(key, size).view("uint32") >> 9).view("float32")
    ),
    "bases near 1": aiming_at(-155, 132, uniform(0.999, 1.001)),
    "near overflow": aiming_at(120, 129, uniform(0.5, 2)),
    "near underflow": aiming_at(-152, -118, uniform(0.5, 2)),
    # The logarithm's polynomial carries the most weight at the ends of its interval.
    "bases near the root of 2": aiming_at(-128, 128, uniform(1.38, 1.45)),
    "ordinary": lambda key, size: tuple(uniform(0.5, 2)(k, size) for k in jax.random.split(key)),
}


@pytest.mark.parametrize("kind", FLOAT32_PAIRS)
def test_a_billion_float32_pairs(kind):
    """2**27 of each of the eight kinds."""
    pairs = jax.jit(FLOAT32_PAIRS[kind], static_argnums=1)
    check(kind, (pairs(jax.random.key(seed), 2**25) for seed in range(4)), bound=2.5)


def test_every_bfloat16_base_with_float32_exponents():
    def every_base(key, size):
        return (lax.iota("uint32", size) % 2**15).astype("uint16").view("bfloat16")

    pairs = jax.jit(aiming_at(-155, 132, every_base), static_argnums=1)
    chunks = (pairs(jax.random.key(seed), 2**25) for seed in range(4))
    check("bfloat16 to float32", chunks, bound=2.5)


# What `fuse` does with a constant exponent, a logarithm or a division, and the bound on each.
SHORTCUTS = {
    **{f"x**{k}": (lambda x, k=k: x**k, 2.5) for k in (-1.0, -0.5, 0.5, 1.5, 2.0, 3.0, 4.0)},
    "log": (jnp.log, 1.5),
    "division": (lambda x: 1.75 / x, 1),
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_shortcuts_of_fused_regions_on_every_positive_float32(name):
    function, bound = SHORTCUTS[name]
    fused = jaxops.fuse(lambda x: function(jaxops.maximum(x, implementation="cuda")))

    @jax.jit
    def worst(first):
        x = lax.optimization_barrier((first + lax.iota("uint32", 2**26)).view("float32"))
        return ulps(fused(x), function(x.astype("float64"))).max()

    error = max(float(worst(jnp.uint32(first))) for first in range(0, 2**31, 2**26))
    print(f"{name}: worst ulps of the value: {error:.3f}")
    assert error <= bound
