"""Gradients of loops whose sensitivities leave their type's range, though no cotangent does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import hlo
from tests.fusion.checks import assert_same, jit, uniform
from tests.fusion.looping import STEP

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("either_way")


def _repeat(steps, step, start):
    return lax.fori_loop(0, steps, lambda _, c: step(c), start)


def _log_sum(*xs):
    return sum(jnp.log(x).astype("float32").sum() for x in xs)


def _growth(x, r, steps=1700):
    return _log_sum(_repeat(steps, lambda c: c * (1 + r), x))


def _there_and_back(x, r, power, start):
    """The sensitivity to `x` changes by a factor of 1e60 on the way."""

    def step(i, c):
        return c * jnp.where(i < 2830, 1 + r, 1 / (1 + r)) ** power

    return _log_sum(lax.fori_loop(0, 5000, step, x * start))


def _apart(x, r):
    large, small = _repeat(1700, lambda c: (c[0] * (1 + r), c[1] / (1 + r)), (x, x))
    return _log_sum(large) - _log_sum(small)


def _stacked(x, r):
    return _log_sum(lax.scan(lambda c, _: (c * (1 + r), c), x, length=1700)[1][99::100])


def _by_operators(x, r):
    def step(c):
        return jaxops.maximum(c * jaxops.pow(1 + r + 0 * c, 1.0), 0.0, -c)

    return _log_sum(_repeat(1700, step, x))


def _annealed(x, r):
    """Chaos takes the sensitivities beyond float64, and then the map settles on a fixed point."""

    def step(i, c):
        return (jnp.where(i < 4000, 3.9, 2.1) + r) * c * (1 - c)

    return lax.fori_loop(0, 5000, step, x / 3).sum()


LOSSES = {
    "growth": _growth,
    "decay": lambda x, r: _log_sum(_repeat(2830, lambda c: c * (1 - r), x * 1e30)),
    "growth, then decay": lambda x, r: _there_and_back(x, r, 1, 1e-30),
    "decay, then growth": lambda x, r: _there_and_back(x, r, -1, 1e30),
    "one grows and one decays": _apart,
    "stacked": _stacked,
    "operators": _by_operators,
    "chaos, then a fixed point": _annealed,
}


def _gradients(fn):
    return jax.grad(fn, (0, 1))


@pytest.mark.parametrize(
    "name", [name if name == "growth" else pytest.param(name, marks=slow) for name in LOSSES]
)
def test_a_gradient_is_jaxs(name):
    args = uniform(3), jnp.full(3, 0.05)
    assert hlo.kernels(jax.value_and_grad(jaxops.fuse(LOSSES[name]), (0, 1)), *args) == STEP
    assert np.isfinite(jit(_gradients(LOSSES[name]))(*args)).all()
    assert_same(LOSSES[name], *args, under=_gradients, tolerance=1e-3)


@slow
@pytest.mark.parametrize(("dtype", "steps"), [("bfloat16", 124), ("float64", 1020)])
def test_doubling_to_the_end_of_another_type(dtype, steps):
    with jax.enable_x64(dtype == "float64"):
        fused, ones = jaxops.fuse(lambda x, r: _growth(x, r, steps)), jnp.ones(3, dtype)
        assert hlo.kernels(jax.value_and_grad(fused, 1), ones, ones) == STEP
        gradients = jit(_gradients(fused))(ones, ones)
        assert [each.tolist() for each in gradients] == [[1] * 3, [steps / 2] * 3]


@slow
def test_a_gradient_that_is_too_large_stays_infinite():
    fused = jaxops.fuse(lambda x: _repeat(3000, lambda c: 2 * jnp.sin(c), x).sum() * 1e-30)
    assert jit(jax.grad(fused))(jnp.zeros(3)).tolist() == [np.inf] * 3


@slow
def test_many_small_steps_gather_no_bias():
    """A step's whole derivative is 1 - 1e-5, which float32 would round alike at every step."""
    fused = jaxops.fuse(lambda x, k: _repeat(10**5, lambda c: c - k * c, x).sum())
    by_x, _ = jit(_gradients(fused))(uniform(3), jnp.full(3, 1e-5))
    np.testing.assert_allclose(by_x, (1 - 1e-5) ** 10**5, rtol=1e-6)


@slow
def test_a_while_loop_has_the_closed_forms_gradient():
    def growing(x, r):
        return lax.while_loop(lambda s: s[0] < 1e37, lambda s: (s[0] * (1 + r), s[1] + 1), (x, 0))

    fused, x, r = jaxops.fuse(jax.vmap(growing)), uniform(3), jnp.array([0.01, 0.05, 0.5])
    gradients = jit(_gradients(lambda x, r: _log_sum(fused(x, r)[0])))(x, r)
    np.testing.assert_allclose(gradients, [1 / x, fused(x, r)[1] / (1 + r)], rtol=1e-4)
